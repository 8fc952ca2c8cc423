"""What runs in each of vLLM's ranks besides the model: a subclass of its worker, and a logits processor."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.distributed import get_pp_group, get_tp_group
from vllm.platforms import current_platform
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.sample.logits_processor import LogitsProcessor
from vllm.v1.sample.logits_processor.builtin import process_dict_updates

from afmesh.attention.scheduler.scheduler import MAX_ATTEMPTS
from afmesh.attention.vllm.draws import Draws
from afmesh.attention.vllm.remote import RemoteFfn, sending
from afmesh.attention.vllm.scheduler import KEY, LostStep, MeshStep
from afmesh.attention.vllm.stage import Stage
from afmesh.attention.vllm.tether import Tether
from afmesh.kernels.choice import choose_kernels
from afmesh.kernels.reference import finite_rows
from afmesh.runtime.errors import StartupError

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as StockWorker
else:
    from vllm.v1.worker.gpu_worker import Worker as StockWorker


class Rank(StockWorker):
    """The tensor-parallel ranks of a stage hold equal hidden states. The first sends them, and shares the reply."""

    _stage: Stage | None = None
    _step: MeshStep | None = None  # while a real one runs
    _land: Callable[[], bool] | None = None  # its forward pass, if that is still in flight

    def init_device(self) -> None:
        self._tether = Tether(self.rank)
        with self._tether.vital():
            super().init_device()

    def load_model(self, **options: Any) -> None:
        with self._tether.vital():
            super().load_model(**options)
            model, pipeline = self.get_model(), get_pp_group()
            if not (layers := [module.layer for module in model.modules() if isinstance(module, RemoteFfn)]):
                raise StartupError("the plugin has replaced no FFN block")
            if get_tp_group().is_first_rank:
                capacity = self.scheduler_config.max_num_batched_tokens
                self._stage = self._tether.open_stage(pipeline.rank_in_group, pipeline.world_size, layers, capacity)
            # The runner means this method to be overridden, but its worker offers no way to name a subclass.
            self.model_runner._model_forward = partial(self._forward, self.model_runner._model_forward)

    def determine_available_memory(self) -> Any:
        with self._tether.vital(), sending(self._exchange):
            return super().determine_available_memory()

    def compile_or_warm_up_model(self) -> Any:
        with self._tether.vital(), sending(self._exchange):
            times = super().compile_or_warm_up_model()
            self.execute_dummy_batch()  # makes a later stage's input buffers; an eager CPU worker has run none yet
            self._tether.open_links()  # only now, as another thread's CUDA calls would break a capture
            return times

    def execute_model(self, scheduled: Any) -> Any:
        self._step = scheduled if isinstance(scheduled, MeshStep) else None
        with self._tether.vital(), sending(self._exchange):
            if self._step is not None and self._step.wiped:
                self._wipe(self._step.wiped)
            output = super().execute_model(scheduled)
        if self._stage is not None:
            # No call comes until the step before has landed. vLLM would spin meanwhile, and keep the GIL from that.
            self._stage.catch_up()
        return output

    def sample_tokens(self, draws: Draws | None) -> Any:
        if (state := self.model_runner.execute_model_state) is None:  # a pipeline stage before the last
            return super().sample_tokens(None)
        Chooser.draws, land, self._land = draws, self._land, None
        with self._tether.vital():
            # Before `Chooser` masks them. The copy is ahead of the tokens' own, so it has arrived once they have.
            finite = finite_rows(state.logits).to("cpu", non_blocking=True)
            return _Outcome(super().sample_tokens(None), finite, land)

    @torch.inference_mode()
    def _wipe(self, blocks: list[int]) -> None:
        for cache in self.model_runner.kv_caches:  # a kernel's blocks may be fractions of the scheduler's
            cache.unflatten(0, (self.model_runner.kv_cache_config.num_blocks, -1))[blocks] = 0

    def _forward(self, stock: Callable[..., Any], **inputs: Any) -> Any:
        if (step := self._step) is None:
            return stock(**inputs)
        if get_pp_group().world_size == 1:
            output, self._land = self._launch(step, partial(stock, **inputs))
            return output
        # A stage cannot tell the next one that its output is void. So it waits, and repeats a pass that lost a link.
        given = inputs["intermediate_tensors"]
        overwritten = [*(given.tensors.values() if given is not None else ()), inputs["inputs_embeds"]]
        kept = [(tensor, tensor.clone()) for tensor in overwritten if tensor is not None]
        for _ in range(MAX_ATTEMPTS):
            output, land = self._launch(step, partial(stock, **inputs))
            if get_tp_group().broadcast_object(land is not None and land()):
                return output
            for tensor, copy in kept:
                tensor.copy_(copy)
        raise RuntimeError(f"an FFN worker failed {MAX_ATTEMPTS} times in a row during one step")

    def _launch(self, step: MeshStep, forward: Callable[[], Any]) -> tuple[Any, Callable[[], bool] | None]:
        if self._stage is None:
            return forward(), None
        return self._stage.launch(forward, step.total_num_scheduled_tokens, step.contexts[get_pp_group().rank_in_group])

    def _exchange(self, layer: int, hidden: Tensor, out: Tensor) -> None:
        """A GPU counts the real tokens on the device, so its dummy runs record and compile what a real step needs."""
        tokens = len(hidden) if hidden.is_cuda else self._step.total_num_scheduled_tokens if self._step else 0
        own = tokens if self._stage is not None else 0
        if own < len(out):
            out[own:] = 0
        if self._stage is not None and tokens:
            out[:tokens] = self._stage.exchange(layer, hidden[:tokens])
        if tokens and get_tp_group().world_size > 1:  # unlike its broadcast, vLLM's sum can be captured
            out.copy_(get_tp_group().all_reduce(out))


class _Outcome(AsyncModelRunnerOutput):
    """A step that the device may still be at. vLLM asks for its output on another thread, and launches the next."""

    def __init__(self, output: Any, finite: Tensor, land: Callable[[], bool] | None) -> None:
        self._output = output
        self._finite = finite
        self._land = land

    def get_output(self) -> Any:
        """Names the requests whose logits are not all finite. vLLM's own count would miss infinities."""
        output = self._output.get_output() if isinstance(self._output, AsyncModelRunnerOutput) else self._output
        if self._land is not None and not self._land():
            return LostStep(req_ids=[], req_id_to_index={})
        rows = zip(output.req_ids, self._finite.tolist(), strict=True)
        output.num_nans_in_logits = {name: 1 for name, sound in rows if not sound}
        return output

    def get_kv_connector_output(self) -> None:
        return None


class Chooser(LogitsProcessor):
    """vLLM is asked for greedy text, and this leaves only the drawn token. Log-probabilities are taken before it."""

    draws: ClassVar[Draws | None] = None  # of the step that this rank sampled last

    def __init__(self, vllm_config: Any, device: torch.device, is_pin_memory: bool) -> None:
        self._kernels = choose_kernels(device, torch.float32)
        Draws.warm_up(vllm_config.model_config.get_vocab_size(), device, self._kernels)
        self._keys: dict[int, str] = {}  # by row

    def is_argmax_invariant(self) -> bool:
        return False

    def update_state(self, batch_update: Any) -> None:
        process_dict_updates(self._keys, batch_update, lambda params, *_: (params.extra_args or {}).get(KEY))

    def apply(self, logits: Tensor) -> Tensor:
        if self.draws is not None:
            row_of = {key: row for row, key in self._keys.items() if row < len(logits)}
            self.draws.force(logits, row_of, self._kernels)
        return logits
