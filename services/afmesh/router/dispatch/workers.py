"""The router's streams to the attention workers, and the choice among them."""

import asyncio
import itertools
import logging
from collections import OrderedDict
from collections.abc import Collection, Sequence
from typing import Protocol
from weakref import WeakKeyDictionary

import grpc

from afmesh.membership.client import Membership
from afmesh.runtime import rpc
from afmesh.runtime.errors import InvalidRequest, Overloaded, Unavailable
from afmesh.runtime.fair_queue import FairQueue
from afmesh.runtime.lifecycle import Changes, first_of
from afmesh.v1 import attention_pb2 as pb
from afmesh.v1.attention_pb2_grpc import AttentionStub
from afmesh.v1.registry_pb2 import Member

log = logging.getLogger(__name__)

_PREFIX_BLOCK = 32  # tokens
_PREFIX_BLOCKS = 64  # that are hashed, from the start of a prompt
_PREFIXES_KEPT = 16384  # hashes, for each worker
_CACHED_TOKENS_PER_REQUEST = 256  # a cached prefix of this length makes up for one more request of load
_MAX_PREFERENCE = 4  # requests of load that a cached prefix can make up for
_SUBMITS_PER_MESSAGE = 16
_MESSAGE_BYTES = 1 << 20  # of pictures, unless one request has more
_CONNECT_SECONDS = 3.0
_EXPAND_SECONDS = 60.0
_MAX_UNDELIVERED = 16  # times that a request may go to a dead worker before that counts as its failure
MAX_WORKER_FAILURES = 2  # workers that may go down under a request, with no token in between


class Listener(Protocol):
    def on_output(self, output: pb.Output) -> None: ...

    def on_lost(self, suspect: bool) -> None:
        """Its worker is gone. `suspect` is false if this request cannot be the cause."""


def prefix_hashes(prompt: Sequence[int], pictures: pb.Pictures | None = None, salt: bytes = b"") -> list[int]:
    root = hash((salt, pictures.files[0][-256:] if pictures else b""))  # all pictures have the same tokens
    ends = range(_PREFIX_BLOCK, min(len(prompt), _PREFIX_BLOCK * _PREFIX_BLOCKS) + 1, _PREFIX_BLOCK)
    blocks = (tuple(prompt[end - _PREFIX_BLOCK : end]) for end in ends)
    return list(itertools.accumulate(blocks, lambda parent, block: hash((parent, block)), initial=root))[1:]


class WorkerStream:
    def __init__(self, member: Member) -> None:
        self.member = member
        self.status: pb.Status | None = None
        self.listeners: dict[int, Listener] = {}
        self._ids = itertools.count(1)
        self._other_requests = 0  # requests of other routers
        self._prefixes: OrderedDict[int, None] = OrderedDict()
        self._submits: dict[int, pb.Submit] = {}  # those that have not gone out
        self._queue = FairQueue[int]()  # their ids
        self._cancels: list[int] = []
        self._unacknowledged: set[int] = set()  # ids that have gone out since the worker's latest report
        self._pending = asyncio.Event()

    @property
    def draining(self) -> bool:
        return self.member.state == "draining" or bool(self.status and self.status.draining)

    @property
    def _drained(self) -> bool:
        return self.draining and not self.listeners

    def cost(self, prefixes: Sequence[int]) -> float:
        """Its load in requests, less an discount for the part of the prompt that it has probably cached."""
        cached = _PREFIX_BLOCK * sum(1 for _ in itertools.takewhile(self._prefixes.__contains__, prefixes))
        return len(self.listeners) + self._other_requests - min(cached / _CACHED_TOKENS_PER_REQUEST, _MAX_PREFERENCE)

    def submit(self, submit: pb.Submit, prefixes: Sequence[int], listener: Listener) -> int:
        submit.id = next(self._ids)
        self.listeners[submit.id], self._submits[submit.id] = listener, submit
        self._queue.add(submit.id, submit.priority, submit.group)
        self._pending.set()
        for prefix in reversed(prefixes):
            self._prefixes[prefix] = None
            self._prefixes.move_to_end(prefix)
        while len(self._prefixes) > _PREFIXES_KEPT:
            self._prefixes.popitem(last=False)
        return submit.id

    def cancel(self, request_id: int) -> None:
        self._queue.discard(request_id)
        if self.listeners.pop(request_id, None) and self._submits.pop(request_id, None) is None:
            self._cancels.append(request_id)
            self._pending.set()

    def delivered(self, request_id: int) -> bool:
        """False if the request may never have arrived."""
        return request_id not in self._submits and request_id not in self._unacknowledged

    async def write(self, call: "grpc.aio.StreamStreamCall[pb.Commands, pb.Report]") -> None:
        """Returns once a draining worker has none of this router's requests."""
        while await self._pending.wait() and not self._drained:
            commands, size = pb.Commands(cancel=self._cancels), 0
            while self._queue and len(commands.submit) < _SUBMITS_PER_MESSAGE:
                size += self._submits[self._queue.peek()].pictures.ByteSize()
                if commands.submit and size > _MESSAGE_BYTES:
                    break
                self._unacknowledged.add(request_id := self._queue.pop())
                commands.submit.append(self._submits.pop(request_id))
            self._cancels = []
            if not self._submits:
                self._pending.clear()
            await call.write(commands)

    def receive(self, report: pb.Report) -> None:
        self._unacknowledged.clear()
        for output in report.outputs:
            if listener := (self.listeners.pop if output.end else self.listeners.get)(output.id, None):
                listener.on_output(output)
        self.status, self._other_requests = report.status, max(report.status.requests - len(self.listeners), 0)
        if self._drained:
            self._pending.set()


class Workers:
    """The registry says where workers are. Only a stream's end says that one is gone."""

    def __init__(self, mesh: Membership) -> None:
        self._mesh = mesh
        self._streams: dict[str, WorkerStream] = {}
        self._let_go: set[str] = set()  # drained workers that the view, which may be old, still has
        self._undelivered: WeakKeyDictionary[Listener, int] = WeakKeyDictionary()
        self._tasks: set[asyncio.Task[None]] = set()
        self.changes = Changes()  # in who can serve
        self.max_model_len = 0  # zero until a worker has been ready
        self.engines: set[str] = set()  # of every worker that ever joined, since one that is gone may be replaced

    async def run(self) -> None:
        while True:
            self.engines |= {member.engine for member in self._mesh.members("attention")}
            self._let_go &= {member.id for member in self._mesh.members("attention")}
            for member in self._mesh.members("attention", "ready", "draining"):
                if member.id in self._streams:
                    self._streams[member.id].member = member
                elif member.state == "ready" and member.id not in self._let_go:
                    self._streams[member.id] = WorkerStream(member)
                    task = asyncio.create_task(self._run_stream(self._streams[member.id]))
                    self._tasks.add(task)
                    task.add_done_callback(self._tasks.discard)
            self.changes.notify()
            await self._mesh.changes.wait(1.0)

    async def _run_stream(self, stream: WorkerStream) -> None:
        reason = "it closed the stream"

        async def read(call: "grpc.aio.StreamStreamCall[pb.Commands, pb.Report]") -> None:
            async for report in call:
                before = stream.status
                stream.receive(report)
                if before is None or before.blocked != report.status.blocked:
                    self.max_model_len = min(s.status.max_model_len for s in self._streams.values() if s.status)
                    self.changes.notify()

        try:
            async with rpc.mesh_channel(stream.member.address, self._mesh.access) as channel:
                call = AttentionStub(channel).Serve(metadata=rpc.mesh_metadata(self._mesh.access))
                await asyncio.wait_for(call.wait_for_connection(), _CONNECT_SECONDS)
                await first_of(read(call), stream.write(call))
        except (grpc.aio.AioRpcError, asyncio.InvalidStateError, TimeoutError) as error:
            reason = str(error.details()) if isinstance(error, grpc.aio.AioRpcError) else "it does not answer"
        finally:
            del self._streams[stream.member.id]
            if orderly := stream.draining:
                self._let_go.add(stream.member.id)
            else:
                log.warning("lost %s, with %d requests: %s", stream.member.id, len(stream.listeners), reason)
            listeners, stream.listeners = stream.listeners, {}
            for request_id, listener in listeners.items():
                delivered = stream.delivered(request_id)
                listener.on_lost(suspect=not orderly and (delivered or not self._may_resend(listener)))
            self.changes.notify()

    def _may_resend(self, listener: Listener) -> bool:
        """A request is not at fault if its worker was dead already, as when a host takes several down at once."""
        self._undelivered[listener] = self._undelivered.get(listener, 0) + 1
        return self._undelivered[listener] <= _MAX_UNDELIVERED

    def choose(self, prefixes: Sequence[int], engine: str = "") -> WorkerStream | None:
        return min(self._serving(engine), key=lambda stream: stream.cost(prefixes), default=None)

    def _serving(self, engine: str, excluded: Collection[str] = ()) -> list[WorkerStream]:
        streams = (s for s in self._streams.values() if engine in ("", s.member.engine) and s.member.id not in excluded)
        return [s for s in streams if s.status and not s.status.blocked and not s.draining]

    async def expand(self, pictures: pb.Pictures, recovery_timeout: float) -> list[int]:
        """Only a worker has the model's processor, which knows how many tokens a picture takes."""
        failed: set[str] = set()

        def missing() -> str:
            return "" if self._serving("vllm", failed) else self.missing("vllm") or "another worker that runs vLLM"

        while len(failed) < MAX_WORKER_FAILURES:
            try:
                await self.changes.until(missing, recovery_timeout)
                member = min(self._serving("vllm", failed), key=lambda stream: stream.cost(())).member
                async with rpc.mesh_channel(member.address, self._mesh.access) as channel:
                    ask, metadata = AttentionStub(channel).Expand, rpc.mesh_metadata(self._mesh.access)
                    return list((await ask(pictures, metadata=metadata, timeout=_EXPAND_SECONDS)).prompt)
            except TimeoutError as error:
                raise Unavailable(str(error)) from None
            except grpc.aio.AioRpcError as error:
                if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
                    raise InvalidRequest(str(error.details()), param="messages") from None
                if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                    message = f"waited {_EXPAND_SECONDS:.0f} s for a worker to read the pictures; try again"
                    raise Overloaded(message, code="queue_full") from None
                failed.add(member.id)
        raise Unavailable(f"{MAX_WORKER_FAILURES} attention workers in a row failed on this request's pictures")

    def missing(self, engine: str = "") -> str:
        """What the mesh lacks before a request can succeed; empty if nothing."""
        if self._serving(engine):
            return ""
        if self._serving(""):
            return f"an attention worker with --engine {engine}"
        if blocked := [stream.status.blocked for stream in self._streams.values() if stream.status]:
            return max(blocked, key=len) or "an attention worker"
        held = {member.shard for member in self._mesh.members("ffn", "ready")}
        absent = [str(shard) for shard in self._mesh.placement.shards if shard.index not in held]
        if absent and not self._mesh.config.colocated:
            return f"an attention worker, and an FFN worker for {', '.join(absent)}"
        return "an attention worker"
