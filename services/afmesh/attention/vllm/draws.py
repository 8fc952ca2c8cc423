"""How a step's tokens are chosen: as the native engine does, so that either can continue the other."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from afmesh.attention.sampling.logits_processors import LogitsProcessors
from afmesh.attention.sampling.masks import make_masks
from afmesh.attention.scheduler.scheduler import Request, SamplingSettings
from afmesh.kernels.reference import Kernels
from afmesh.kernels.types import Adjustments, Sampling


class Draws(NamedTuple):
    """All that a rank needs, so it keeps no state. Requests that take the likeliest token as it is are left out."""

    keys: list[str]
    settings: list[SamplingSettings]
    positions: list[int]
    adjustments: list[NDArray[np.int32] | NDArray[np.float32]]  # the fields of `Adjustments`, if any request has some

    @classmethod
    def of(cls, requests: Mapping[str, tuple[Request, list[int]]], width: int) -> "Draws | None":
        """Takes each request with all its tokens so far. One that cannot go on gets the error in its processors."""
        keys: list[str] = []
        settings, positions, processed = [], [], {}
        for key, (request, tokens) in requests.items():
            if request.processors:
                request.processors.follow(tokens)
                processed[len(keys)] = request.processors
            if request.processors or request.sampling.temperature:
                keys.append(key)
                settings.append(request.sampling)
                positions.append(len(tokens))
        adjustments = _adjustments(processed, len(keys), width) if processed else []
        return cls(keys, settings, positions, adjustments) if keys else None

    @classmethod
    def warm_up(cls, width: int, device: torch.device, kernels: Kernels) -> None:
        """Or the first request that samples would hold up the others while its kernels compile."""
        for adjustments in ([], _adjustments({}, 1, width)):
            draws = cls([""], [SamplingSettings(temperature=1.0)], [0], adjustments)
            draws.force(torch.zeros((1, width), device=device), {"": 0}, kernels)

    def force(self, logits: Tensor, row_of: Mapping[str, int], kernels: Kernels) -> None:
        """Leaves only the drawn token in each of its rows. Nothing here waits for the device."""

        def upload(values: object, dtype: torch.dtype | None = None) -> Tensor:
            tensor = torch.tensor(values, dtype=dtype)
            return tensor.pin_memory().to(logits.device, non_blocking=True) if logits.is_cuda else tensor

        *reals, top_k, seed = zip(*self.settings, strict=True)
        sampling = Sampling(
            *(upload(column, torch.float32) for column in reals),
            *(upload(column, torch.int32) for column in (top_k, seed, self.positions)),
        )
        rows = upload([row_of[key] for key in self.keys], torch.int64)
        own = logits.index_select(0, rows)
        adjusted = kernels.adjust(own, Adjustments(*map(upload, self.adjustments))) if self.adjustments else None
        tokens = torch.empty(len(own), dtype=torch.int32, device=own.device)
        kernels.sample(own, sampling, tokens, adjusted)
        tokens.clamp_(min=0)  # vLLM needs one even from logits that are not finite. The rank reports those
        logits.index_copy_(0, rows, own.fill_(-torch.inf).scatter_(1, tokens.long()[:, None], 0.0))


def _adjustments(
    processed: Mapping[int, LogitsProcessors], rows: int, width: int
) -> list[NDArray[np.int32] | NDArray[np.float32]]:
    sizes = np.zeros(rows + 1, np.int32)
    for row, processors in processed.items():
        sizes[row + 1] = len(processors.tokens)
    mask_rows, masks = make_masks(processed, rows, width)
    edits = [
        np.concatenate([*(getattr(own, name) for own in processed.values()), np.zeros(1, dtype)])  # never empty
        for name, dtype in (("tokens", np.int32), ("penalties", np.float32), ("shifts", np.float32))
    ]
    return [mask_rows, sizes.cumsum(dtype=np.int32), masks, *edits]
