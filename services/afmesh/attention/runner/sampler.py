"""The end of a step in which some request has logits processors: adjusts the logits, samples, and takes logprobs.

After the layers' graph it is a graph too, captured at start-up. So it loads no kernel and allocates nothing, either
of which would hold the CUDA driver while a graph waits for a reply that the loop needs the driver for.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from afmesh.attention.runner.inputs import StepInputs
from afmesh.attention.sampling.masks import make_masks
from afmesh.attention.scheduler.scheduler import Plan, Request, Scores, StepScores
from afmesh.kernels.reference import finite_rows
from afmesh.kernels.types import Adjustments, Sampling
from afmesh.models.decoder import Decoder
from afmesh.spec.footprint import LOGIT_ROWS
from afmesh.spec.sizes import TOP_LOGPROBS
from afmesh.transport import cuda
from afmesh.worker.graphs import GraphPool

_EDITS_PER_SEQUENCE = 8192  # on average, in a graph's buffers. A step with more runs eagerly
_MIN_LOGPROB = -9999.0  # JSON has no infinity

Rows = dict[Request, slice]


class Sampler:
    """Reads a lane's final hidden states, and writes its sampled tokens. Serves one step at a time."""

    def __init__(self, decoder: Decoder, hidden: Tensor, sampled: Tensor, graphs: bool) -> None:
        self._decoder = decoder
        self._hidden = hidden
        self._sampled = sampled
        self._device = device = hidden.device
        self._on_gpu = on_gpu = device.type == "cuda"
        sequences, width = len(sampled), decoder.spec.vocab_size
        self._mask_words = -(-width // 32)
        # A row for each sequence, then one for each token of a prompt. The chosen token's score comes first.
        self._top = min(TOP_LOGPROBS, width)
        self._logprobs = torch.zeros((sequences + len(hidden), 1 + self._top), device=device)
        self._top_tokens = torch.zeros((sequences + len(hidden), self._top), dtype=torch.int64, device=device)
        self._results = [
            torch.zeros(x.shape, dtype=x.dtype, pin_memory=on_gpu) for x in (self._logprobs, self._top_tokens)
        ]
        self._ranks = torch.zeros(len(self._logprobs), dtype=torch.int32, pin_memory=on_gpu)  # in prompts' rows
        self._graphs: dict[int, int] = {}
        self._pool = GraphPool() if graphs else None
        self._max_edits = sequences * min(width, _EDITS_PER_SEQUENCE)
        if graphs:
            shapes = [(sequences,), (sequences + 1,), (sequences, self._mask_words), *[(self._max_edits + 1,)] * 3]
            kinds = list(zip(shapes, [torch.int32] * 4 + [torch.float32] * 2, strict=True))
            self._staged = [torch.zeros(shape, dtype=dtype, pin_memory=True) for shape, dtype in kinds]
            self._graph_inputs = Adjustments(
                *(torch.zeros(shape, dtype=dtype, device=device) for shape, dtype in kinds)
            )

    def fits(self, plan: Plan) -> bool:
        """Whether a graph can end this step."""
        edits = 0
        for chunk in plan:
            if processors := chunk.request.processors:
                if chunk.scored:
                    return False
                edits += processors.max_edits(chunk.start + chunk.size)
        return edits <= self._max_edits

    def prepare(self, plan: Plan, sequences: int) -> Adjustments:
        """Gathers the masks and edits, on the host. Every earlier step of these requests must have been applied."""
        processed = {
            row: processors
            for row, chunk in enumerate(plan)
            if (processors := chunk.request.processors) and chunk.samples and chunk.request.running
        }
        sizes = np.zeros(sequences + 1, np.int32)
        for row, processors in processed.items():
            processors.follow(plan[row].request.tokens)
            sizes[row + 1] = len(processors.tokens)
        mask_rows, masks = make_masks(processed, sequences, self._decoder.spec.vocab_size)

        def joined(name: str, dtype: torch.dtype) -> Tensor:
            parts = [getattr(processors, name) for processors in processed.values()]
            return torch.frombuffer(bytearray().join([*parts, bytes(4)]), dtype=dtype)  # never empty

        return Adjustments(
            torch.from_numpy(mask_rows), torch.from_numpy(sizes.cumsum(dtype=np.int32)), torch.from_numpy(masks),
            joined("tokens", torch.int32), joined("penalties", torch.float32), joined("shifts", torch.float32),
        )  # fmt: skip

    def launch(
        self, plan: Plan, inputs: StepInputs, adjustments: Adjustments, replay: bool
    ) -> Callable[[], StepScores]:
        """Returns what reads the scores, once the device has finished."""
        sampled = {
            request: slice(row, row + 1)
            for row, (request, _, _, samples, *_) in enumerate(plan)
            if samples and request.processors and request.processors.logprobs is not None
        }
        prompts: Rows = {}
        if replay:
            self._stage(adjustments)
            cuda.launch(self._graphs[len(inputs.last_rows)], torch.cuda.current_stream().cuda_stream)
        else:
            self._sample(inputs, Adjustments(*map(self._upload, adjustments)), bool(sampled))
            prompts = self._score_prompts(plan)
        if used := max((rows.stop for rows in (*sampled.values(), *prompts.values())), default=0):
            for result, source in zip(self._results, (self._logprobs, self._top_tokens), strict=True):
                result[:used].copy_(source[:used], non_blocking=True)
        return lambda: StepScores(self._read(prompts, ranked=True), self._read(sampled))

    def warm_up(self, inputs: StepInputs) -> None:
        """Compiles the kernels for a step of decodes, and captures its graph."""
        size = len(inputs.last_rows)
        nothing = self.prepare([], size)
        self._sample(inputs, Adjustments(*map(self._upload, nothing)), score=True)
        if self._pool is not None:
            self._graphs[size] = self._pool.capture(partial(self._sample, inputs, self._graph_inputs, score=True))
            self.launch([], inputs, nothing, replay=True)

    def _stage(self, adjustments: Adjustments) -> None:
        for given, staged, fixed in zip(adjustments, self._staged, self._graph_inputs, strict=True):
            staged.numpy()[: len(given)] = given.numpy()  # torch would wake its threads for this
            fixed[: len(given)].copy_(staged[: len(given)], non_blocking=True)

    def _upload(self, tensor: Tensor) -> Tensor:
        return tensor.pin_memory().to(self._device, non_blocking=True) if self._on_gpu else tensor

    def _sample(self, inputs: StepInputs, adjustments: Adjustments, score: bool) -> None:
        kernels = self._decoder.kernels
        logits = self._decoder.logits(self._hidden.index_select(0, inputs.last_rows))
        for start in range(0, len(logits), LOGIT_ROWS):
            rows = slice(start, min(start + LOGIT_ROWS, len(logits)))
            own = adjustments._replace(
                mask_rows=adjustments.mask_rows[rows], starts=adjustments.starts[start : rows.stop + 1]
            )
            sampling = Sampling(*(column[rows] for column in inputs.sampling))
            kernels.sample(logits[rows], sampling, self._sampled[rows], kernels.adjust(logits[rows], own))
            if score:
                self._score(logits[rows], self._sampled[rows].clamp(min=0), start)  # NO_TOKEN is no index

    def _score_prompts(self, plan: Plan) -> Rows:
        rows_of: Rows = {}
        rows: list[int] = []
        targets: list[int] = []
        first, base = 0, len(self._sampled)
        for chunk in plan:
            if scored := chunk.scored:
                rows_of[chunk.request] = slice(base + len(rows), base + len(rows) + len(scored))
                rows += range(first + scored.start - 1 - chunk.start, first + scored.stop - 1 - chunk.start)
                targets += chunk.request.tokens[scored.start : scored.stop]
            first += chunk.size
        if rows:
            pairs = self._upload(torch.tensor([rows, targets]))
            for start in range(0, len(rows), LOGIT_ROWS):
                own_rows, own_targets = pairs[:, start : start + LOGIT_ROWS]
                logits = self._decoder.logits(self._hidden.index_select(0, own_rows))
                self._score(logits, own_targets, base + start)
                ranks = (logits > logits.gather(1, own_targets[:, None])).sum(1, dtype=torch.int32) + 1
                ranks *= finite_rows(logits)
                self._ranks[base + start : base + start + len(ranks)].copy_(ranks, non_blocking=True)
        return rows_of

    def _score(self, logits: Tensor, chosen: Tensor, start: int) -> None:
        rows = slice(start, start + len(logits))
        logprobs = logits.float().log_softmax(-1)
        top = logprobs.topk(self._top)
        together = torch.cat([logprobs.gather(1, chosen.long()[:, None]), top.values], 1)
        self._logprobs[rows] = together.nan_to_num_(_MIN_LOGPROB).clamp_(_MIN_LOGPROB, 0)
        self._top_tokens[rows] = top.indices

    def _read(self, rows_of: Rows, ranked: bool = False) -> dict[Request, Scores]:
        logprobs, tokens = (result.numpy() for result in self._results)
        scores = {}
        for request, rows in rows_of.items():
            top = (request.processors and request.processors.logprobs) or 0
            scores[request] = Scores(
                logprobs[rows, 0].tolist(),
                tokens[rows, :top].ravel().tolist(),
                logprobs[rows, 1 : 1 + top].ravel().tolist(),
                self._ranks[rows].tolist() if ranked else (),
            )
        return scores
