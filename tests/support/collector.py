"""An OTLP collector in the test's own process, and what every traced mesh must satisfy."""

import contextlib
import secrets
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from support.mesh import wait_until

ROUNDING = 1e-4  # seconds


def _value(value):
    kind = value.WhichOneof("value")
    return [_value(item) for item in value.array_value.values] if kind == "array_value" else getattr(value, kind)


def _mapping(pairs):
    return {pair.key: _value(pair.value) for pair in pairs}


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.requests = []
        self._spans, self._read = [], 0

    def Export(self, request, context):
        self.requests.append(request)
        return trace_service_pb2.ExportTraceServiceResponse()

    def spans(self, **wanted):
        fresh = self.requests[self._read :]
        self._read += len(fresh)
        for group in (group for request in fresh for group in request.resource_spans):
            resource = _mapping(group.resource.attributes)
            self._spans += [
                SimpleNamespace(
                    name=span.name,
                    service=resource["service.name"],
                    member=resource["service.instance.id"],
                    resource=resource,
                    trace=span.trace_id.hex(),
                    id=span.span_id.hex(),
                    parent=span.parent_span_id.hex(),
                    links=[link.span_id.hex() for link in span.links],
                    began=span.start_time_unix_nano / 1e9,
                    seconds=(span.end_time_unix_nano - span.start_time_unix_nano) / 1e9,
                    failed=span.status.code == span.status.STATUS_CODE_ERROR,
                    attributes=_mapping(span.attributes),
                )
                for scope in group.scope_spans
                for span in scope.spans
            ]
        return [span for span in self._spans if wanted.items() <= vars(span).items()]

    def wait(self, count, **wanted):
        """Exactly that many spans."""
        wait_until(lambda: len(self.spans(**wanted)) >= count, f"{count} spans with {wanted}")
        found = self.spans(**wanted)
        assert len(found) == count
        return sorted(found, key=lambda span: span.began)


@contextlib.contextmanager
def collecting(port=0):
    """A collector, whose `env` points a mesh at it."""
    collector, server = Collector(), grpc.server(ThreadPoolExecutor(2))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    port = server.add_insecure_port(f"127.0.0.1:{port}")
    collector.env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}"}
    server.start()
    try:
        yield collector
    finally:
        server.stop(0)


def new_caller(sampled=True):
    trace, span = secrets.token_hex(16), secrets.token_hex(8)
    return SimpleNamespace(trace=trace, id=span, headers={"traceparent": f"00-{trace}-{span}-{sampled:02x}"})


def traced_request(client, prompt, count, **more):
    caller = new_caller()
    response = client.http.post("/v1/completions", json=client.body(prompt, count, **more), headers=caller.headers)
    assert response.status_code == 200, response.text
    caller.tokens = response.json()["choices"][0]["token_ids"]
    return caller


def check_microbatches(collector, caller, steps, workers, layers):
    """For a request that ran alone, on `workers` FFN workers that each get every token. Returns its microbatches."""
    [request] = collector.wait(1, parent=caller.id)
    microbatches = collector.wait(steps, trace=caller.trace, name="microbatch")
    collector.wait(steps * workers, trace=caller.trace, name="ffn")
    for microbatch in microbatches:
        own = microbatch.attributes
        assert microbatch.links == [request.id]
        assert min(own["afmesh.attention_seconds"], own["afmesh.ffn_seconds"]) > 0
        assert abs(own["afmesh.attention_seconds"] + own["afmesh.ffn_seconds"] - microbatch.seconds) < ROUNDING
        children = collector.spans(parent=microbatch.id, name="ffn")
        assert len({child.member for child in children}) == len(children) == workers
        for child in children:
            assert child.attributes["afmesh.frames"] == layers
            assert child.attributes["afmesh.tokens"] == layers * own["afmesh.tokens"]
            assert child.attributes["afmesh.kernel_seconds"] > 0
            assert min(child.attributes["afmesh.queue_seconds"], child.attributes["afmesh.wire_seconds"]) >= 0
    return microbatches


def check_layers(collector, microbatches, layers):
    for microbatch in microbatches:
        found = collector.wait(layers, parent=microbatch.id, name="layer")
        assert [span.attributes["afmesh.layer"] for span in found] == list(range(layers))
        assert all(span.attributes["afmesh.attention_seconds"] > 0 for span in found)
        at_ffn = sum(span.attributes["afmesh.ffn_seconds"] for span in found)
        assert abs(at_ffn - microbatch.attributes["afmesh.ffn_seconds"]) < ROUNDING
        assert sum(span.seconds for span in found) < microbatch.seconds + ROUNDING
