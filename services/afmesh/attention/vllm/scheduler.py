"""vLLM's scheduler, which also gives each step its draws and its trace contexts, and takes back what went wrong."""

from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Literal, NamedTuple

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import RequestStatus

from afmesh.attention.recorder import Recorder, Trace
from afmesh.attention.scheduler.scheduler import Chunk, Plan, Request
from afmesh.attention.vllm.draws import Draws
from afmesh.attention.vllm.turns import Turns

KEY = "afmesh"  # among a request's `extra_args`: its name in `MeshScheduler.served`

# "lost": a step of its lost a link. "exposed": its logits are not finite, but it shared a block with another such.
Cause = Literal["lost", "exposed", "corrupted", "invalid"]


@dataclass
class MeshStep(SchedulerOutput):
    """A step that has tokens of real requests. No other sends frames."""

    contexts: list[bytes] = field(default_factory=list)  # for each pipeline stage
    wiped: list[int] = field(default_factory=list)  # blocks to fill with zeros first


class LostStep(ModelRunnerOutput):
    """Takes the place of the output of a step that lost a link."""


class _Part(NamedTuple):
    """A request's part in a step. It may be cancelled or preempted before that step has ended."""

    blocks: Any
    start: int


class MeshScheduler(Scheduler):
    _recorder: Recorder | None = None

    def attach(self, recorder: Recorder, stages: int, width: int) -> None:
        """Until then, steps only warm the engine up."""
        self.served: dict[str, Request] = {}
        self.unlanded: list[deque[tuple[Plan, Trace]]] = [deque() for _ in range(stages)]
        self.interrupted: list[tuple[Request, Cause]] = []  # for the engine to end, or to begin again
        self.preemptions = 0
        self.waiting = Turns(lambda theirs: self.served[_key(theirs)])
        self._recorder = recorder
        self._width = width
        self._in_flight: deque[dict[str, _Part]] = deque()
        self._tainted: set[int] = set()  # blocks that may hold NaN

    def schedule(self, *arguments: Any) -> Any:
        if self._recorder is None:
            return super().schedule(*arguments)
        # vLLM's attention may read past a sequence's end within its last block, and a weight of zero keeps a NaN.
        wiped = {block for block in self._tainted if not self.kv_cache_manager.block_pool.blocks[block].ref_cnt}
        self.kv_cache_manager.evict_blocks(wiped)
        scheduled = super().schedule(*arguments)
        self.preemptions += len(scheduled.preempted_req_ids or ())
        plan, parts = [], {}
        for name, size in scheduled.num_scheduled_tokens.items():
            theirs = self.requests[name]
            start = theirs.num_computed_tokens - size
            plan.append(Chunk(self.served[_key(theirs)], start, size, not theirs.is_prefill_chunk, 0))
            parts[name] = _Part(self.kv_cache_manager.get_blocks(name), start)
        if not plan:
            return scheduled
        self._tainted -= wiped
        # Has vLLM launch the layers at once, and ask for the draws only when the step before has given its tokens.
        scheduled.pending_structured_output_tokens = isinstance(self, AsyncScheduler) and bool(self._in_flight)
        self._in_flight.append(parts)
        traces = [self._recorder.begin(plan) for _ in self.unlanded]
        for unlanded, trace in zip(self.unlanded, traces, strict=True):
            unlanded.append((plan, trace))
        return MeshStep(**vars(scheduled), contexts=[trace.context for trace in traces], wiped=list(wiped))

    def get_grammar_bitmask(self, scheduled: Any) -> Draws | None:
        """vLLM hands the result to the ranks' `sample_tokens`, and does not look at it."""
        if not isinstance(scheduled, MeshStep):
            return None
        sampled = {}
        for name in scheduled.num_scheduled_tokens:
            if (theirs := self.requests.get(name)) is not None and not theirs.is_prefill_chunk:
                key = _key(theirs)
                sampled[key] = self.served[key], theirs.all_token_ids  # ours do not have the last token yet
        draws = Draws.of(sampled, self._width)
        self.interrupted += [(own, "invalid") for own, _ in sampled.values() if own.processors and own.processors.error]
        return draws

    def update_from_output(self, scheduled: Any, output: Any) -> Any:
        if isinstance(scheduled, MeshStep) and (parts := self._in_flight.popleft()):
            scored = (name for name, own in output.prompt_logprobs_dict.items() if own and own.logprobs.isnan().any())
            if isinstance(output, LostStep):
                self._discard([parts, *self._in_flight])
            elif names := parts.keys() & {*output.num_nans_in_logits, *scored}:
                self._end_corrupted({name: set(chain(*parts[name].blocks.get_block_ids())) for name in names})
        return super().update_from_output(scheduled, output)

    def _discard(self, steps: list[dict[str, _Part]]) -> None:
        """Takes back a lost step, and those that ran ahead on its output. They are left empty, and so ignored."""
        sizes = [group.kv_cache_spec.block_size for group in self.kv_cache_config.kv_cache_groups]
        for parts in steps:
            for blocks, start in parts.values():
                for ids, size in zip(blocks.get_block_ids(), sizes, strict=True):
                    self._tainted.update(ids[start // size :])
            for theirs in self.finish_requests(parts, RequestStatus.FINISHED_ABORTED):
                self.interrupted.append((self.served[_key(theirs)], "lost"))
            parts.clear()
        self.kv_cache_manager.evict_blocks(self._tainted)

    def _end_corrupted(self, held: dict[str, set[int]]) -> None:
        """vLLM caches a block when it plans the step that fills it, so other requests may have found these already."""
        holders = Counter(chain(self._tainted, *held.values()))
        self._tainted = set(holders)
        self.kv_cache_manager.evict_blocks(self._tainted)
        for theirs in self.finish_requests(held, RequestStatus.FINISHED_ERROR):
            shared = any(holders[block] > 1 for block in held[theirs.request_id])
            self.interrupted.append((self.served[_key(theirs)], "exposed" if shared else "corrupted"))
            for parts in self._in_flight:  # or its blocks would be tainted again, when others may have them
                parts.pop(theirs.request_id, None)


class AsyncMeshScheduler(MeshScheduler, AsyncScheduler):
    """Plans a step while the one before it runs."""


def _key(theirs: Any) -> str:
    return str(theirs.sampling_params.extra_args[KEY])
