"""Drives vLLM's engine, and turns its outputs into the results that the attention service delivers."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from vllm import LLMEngine, SamplingParams
from vllm.exceptions import VLLMClientError
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind

from afmesh.attention.recorder import Recorder
from afmesh.attention.runner.stopwatch import Timing
from afmesh.attention.scheduler.scheduler import MAX_ATTEMPTS, Plan, Request, Result, Scores
from afmesh.attention.vllm.scheduler import KEY, Cause, MeshScheduler
from afmesh.spec.sizes import PAGE
from afmesh.v1.monitor_pb2 import PastStep
from afmesh.worker.thread import EngineThread

REFUSALS = (ValueError, NotImplementedError, VLLMClientError)
_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Engine:
    """Runs on the engine thread, but for `land` and `measure`. The model runs in the ranks' processes."""

    deliver: Callable[[list[Result]], None]
    refuse: Callable[[Request, str], None]

    def __init__(self, thread: EngineThread, config: Any, trace_layers: bool) -> None:
        self._thread = thread
        self.vllm = LLMEngine.from_vllm_config(config, disable_log_stats=True)
        self._core = self.vllm.engine_core.engine_core
        stages = config.parallel_config.pipeline_parallel_size
        self.recorder = Recorder(stages, False, trace_layers)
        self._scheduler: MeshScheduler = self._core.scheduler
        self._warm_up()
        self._scheduler.attach(self.recorder, stages, config.model_config.get_vocab_size())
        self.max_length: int = config.model_config.max_model_len
        cache = config.cache_config  # one block is vLLM's placeholder
        self._pages: int = (cache.num_gpu_blocks - 1) * cache.block_size // PAGE
        self.inputs: WeakKeyDictionary[Request, dict[str, Any]] = WeakKeyDictionary()  # of those with pictures
        self._keys: dict[Request, str] = {}
        self._isolated: WeakSet[Request] = WeakSet()  # those that run again without the prefix cache
        self._numbers = itertools.count()
        self._steps = self._graph_steps = self._tokens = self._corrupted = 0

    def _warm_up(self) -> None:
        """Whatever vLLM compiles or refuses only at its first request, it does now. No frame is sent."""
        params = SamplingParams(temperature=0, max_tokens=2, ignore_eos=True, logprobs=1, detokenize=False)
        self.vllm.add_request("warm-up", tokens_input([0]), params)  # too short to leave a page in the prefix cache
        while self._busy():
            self.vllm.step()

    def _busy(self) -> bool:
        return bool(self._scheduler.has_requests() or self._core.batch_queue)

    def add(self, *requests: Request) -> None:
        """What was generated elsewhere is a part of the prompt to vLLM. Only the logits processors tell them apart."""
        for request in requests:
            key, top = str(next(self._numbers)), request.processors.logprobs if request.processors else None
            prompt = (self.inputs.get(request) or tokens_input([])) | {"prompt_token_ids": request.tokens.copy()}
            if request.cache_salt:
                prompt["cache_salt"] = request.cache_salt.hex()
            self._keys[request], self._scheduler.served[key] = key, request
            try:
                params = SamplingParams(
                    temperature=0, max_tokens=request.max_length - len(request.tokens),
                    stop_token_ids=list(request.stop_tokens), ignore_eos=True,
                    logprobs=top, prompt_logprobs=top if request.unscored else None,
                    skip_reading_prefix_cache=request in self._isolated or None,  # None leaves it to vLLM
                    detokenize=False, output_kind=RequestOutputKind.DELTA, extra_args={KEY: key},
                )  # fmt: skip
                self.vllm.add_request(key, prompt, params, request.phases.queued, priority=request.priority)
            except REFUSALS as error:
                self.remove(request)
                self._thread.to_loop(self.refuse, request, f"vLLM refused the request: {error}")

    def remove(self, request: Request) -> None:
        if (key := self._keys.pop(request, None)) is not None:
            del self._scheduler.served[key]
            self.vllm.abort_request([key])

    def turn(self) -> None:
        if not self._busy():
            self._thread.sleep(None)
            return
        results = [result for output in self.vllm.step() for result in self._results(output)]
        while self._scheduler.interrupted:
            results += self._end_or_repeat(*self._scheduler.interrupted.pop())
        if results:
            self._thread.to_loop(self.deliver, results)

    def _end_or_repeat(self, request: Request, cause: Cause) -> list[Result]:
        """vLLM cannot take a step back. So a request begins again, and finds its sound blocks in the prefix cache."""
        if request not in self._keys:
            return []
        self.remove(request)
        if cause == "invalid":
            return [Result(request, None, "invalid")]
        if cause == "lost":
            request.attempts += 1
            if request.attempts == MAX_ATTEMPTS:
                return [Result(request, None, "failed")]
        elif cause == "exposed" and request not in self._isolated:
            self._isolated.add(request)
        else:
            self._corrupted += 1
            return [Result(request, None, "corrupted")]
        self.add(request)
        return []

    def _results(self, output: Any) -> list[Result]:
        request, [own] = self._scheduler.served[output.request_id], output.outputs
        processors, results = request.processors, []
        top = processors.logprobs if processors else None
        request.attempts = 0
        if request.cached is None:
            request.cached = output.num_cached_tokens
        if own.finish_reason not in (None, "stop", "length"):
            raise RuntimeError(f"vLLM ended a request with {own.finish_reason!r}")
        if request.unscored:
            request.unscored = range(0)
            results.append(Result(request, None, None, _scores(request.tokens[1:], output.prompt_logprobs[1:], top)))
        [token] = own.token_ids
        request.tokens.append(token)
        if own.finish_reason:
            del self._scheduler.served[self._keys.pop(request)]
        return [*results, Result(request, token, own.finish_reason, _scores([token], own.logprobs, top))]

    def plans_in_flight(self) -> list[Plan]:
        """Safe from any thread."""
        return [plan for plan, _ in self._scheduler.unlanded[-1].copy()]

    def land(self, stage: int, step: PastStep) -> None:
        """A pass that lost a link has no end. A pipeline stage runs that again, so its plan stays."""
        unlanded = self._scheduler.unlanded
        if not step.ended:
            if len(unlanded) == 1:
                self.recorder.discard(stage, *unlanded[stage].popleft())
            return
        plan, trace = unlanded[stage].popleft()
        timing = Timing(step.began, step.ended - step.began, list(step.marks))
        self.recorder.land(stage, step.step, plan, trace, step.graph, timing, step.waited)
        if not stage:
            self._steps += 1
            self._graph_steps += step.graph
            self._tokens += sum(chunk.size for chunk in plan)
            self.recorder.count(plan)

    def measure(self) -> dict[str, float]:
        running, waiting = self._scheduler.get_request_counts()
        return {
            "attention_steps_total": self._steps,
            "attention_graph_steps_total": self._graph_steps,
            "attention_tokens_total": self._tokens,
            **self.recorder.tokens(),
            "attention_busy_seconds_total": self.recorder.busy_seconds,
            "attention_step_seconds_total": self.recorder.step_seconds,
            "attention_preemptions_total": self._scheduler.preemptions,
            "attention_corrupted_requests_total": self._corrupted,
            "attention_requests_running": running,
            "attention_requests_waiting": waiting,
            "attention_kv_pages": self._pages,
            "attention_kv_pages_used": round(self._scheduler.get_kv_cache_usage() * self._pages),
        }


def _scores(tokens: Sequence[int], given: Sequence[Mapping[int, Any]], top: int | None) -> Scores | None:
    """vLLM gives the likeliest tokens and the actual one together."""
    if top is None:
        return None
    scores = Scores([], [], [], [entries[token].rank for token, entries in zip(tokens, given, strict=True)])
    for token, entries in zip(tokens, given, strict=True):
        logprobs = {other: max(_LEAST_LOGPROB, entry.logprob) for other, entry in entries.items()}
        likeliest = sorted(logprobs, key=logprobs.__getitem__, reverse=True)[:top]
        scores.logprobs.append(logprobs[token])
        scores.top_tokens.extend(likeliest)
        scores.top_logprobs.extend(logprobs[other] for other in likeliest)
    return scores
