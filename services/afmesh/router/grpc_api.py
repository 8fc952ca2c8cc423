"""The public gRPC service, with standard health checking and reflection."""

from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from afmesh.router.frontend import Frontend, Prompt
from afmesh.router.openai_requests import ChatRequest
from afmesh.router.params import SamplingParams, naming_the_parameter
from afmesh.runtime import errors
from afmesh.v1 import inference_pb2 as pb
from afmesh.v1.inference_pb2_grpc import InferenceServicer, add_InferenceServicer_to_server

SERVICE = "afmesh.v1.Inference"

_STATUSES: dict[type[errors.RequestError], grpc.StatusCode] = {
    errors.InvalidRequest: grpc.StatusCode.INVALID_ARGUMENT,
    errors.UnknownModel: grpc.StatusCode.NOT_FOUND,
    errors.Overloaded: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.Unavailable: grpc.StatusCode.UNAVAILABLE,
}
_FINISH_REASONS = {None: pb.FINISH_REASON_UNSPECIFIED, "stop": pb.FINISH_REASON_STOP, "length": pb.FINISH_REASON_LENGTH}
_MAX_DETAIL = 1000  # characters: a status travels in a header, and clients refuse large ones


def _prompts(request: pb.GenerateRequest) -> list[Prompt]:
    match request.WhichOneof("prompt"):
        case "text":
            return [request.text]
        case "token_ids":
            return [list(request.token_ids.ids)]
        case "messages":
            messages = [{"role": item.role, "content": item.content} for item in request.messages.messages]
            return ChatRequest.model_validate({"messages": messages}).prompts()
    raise errors.InvalidRequest("one of text, token_ids and messages must be set")


def _params(given: pb.SamplingParams) -> SamplingParams:
    return SamplingParams.model_validate({f.name: list(x) if f.is_repeated else x for f, x in given.ListFields()})


class InferenceService(InferenceServicer):
    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend

    async def Generate(self, request: pb.GenerateRequest, context: Any) -> None:  # type: ignore[override]
        frontend = self._frontend
        try:
            frontend.check_model(request.model)
            with naming_the_parameter():
                prompts, params = _prompts(request), _params(request.sampling)
            jobs = await frontend.prepare(prompts, params, None)
            with frontend.generate(jobs, params.n) as generation:
                unfinished = len(jobs)
                async for delta in generation.deltas():
                    response = pb.GenerateResponse(
                        index=delta.choice,
                        text=delta.text,
                        token_ids=delta.tokens,
                        finish_reason=_FINISH_REASONS[delta.finish_reason],
                    )
                    if not (unfinished := unfinished - (delta.finish_reason is not None)):
                        response.usage.prompt_tokens = generation.prompt_tokens
                        response.usage.completion_tokens = generation.completion_tokens
                        response.usage.cached_tokens = generation.cached_tokens
                    await context.write(response)
        except errors.RequestError as error:
            await context.abort(_STATUSES[type(error)], str(error)[:_MAX_DETAIL])


async def serve_grpc(server: grpc.aio.Server, frontend: Frontend) -> None:
    """Starts the server, and keeps its health status true."""
    checks = health.aio.HealthServicer()
    add_InferenceServicer_to_server(InferenceService(frontend), server)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    reflection.enable_server_reflection([SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    statuses, reported = health_pb2.HealthCheckResponse, None
    while True:
        status = statuses.NOT_SERVING if frontend.problem() else statuses.SERVING
        if status == reported:
            await frontend.workers.changes.wait()
            continue
        for name in ("", SERVICE):
            await checks.set(name, status)
        if reported is None:
            await server.start()
        reported = status
