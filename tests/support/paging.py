"""Batches over a paged KV cache, for the tests of kernels."""

from functools import partial
from itertools import accumulate

import torch

from afmesh.kernels.types import PAGE, PagedBatch


def paged_batch(sequences, padding=0, device="cpu"):
    """For (context, new tokens) pairs, with pages in random order. Also returns the number of slots."""
    ints = partial(torch.tensor, dtype=torch.int32, device=device)
    page_counts = [-(-length // PAGE) for length, _ in sequences]
    pages = torch.randperm(sum(page_counts) + 2).tolist()
    page_starts = [0, *accumulate(page_counts)][:-1]
    positions, slots = [], []
    for (length, new), first in zip(sequences, page_starts, strict=True):
        positions += range(length - new, length)
        slots += [pages[first + at // PAGE] * PAGE + at % PAGE for at in range(length - new, length)]
    decodes = sum(new == 1 for _, new in sequences)
    batch = PagedBatch(
        count=ints([len(slots)]),
        positions=ints(positions + [0] * padding),
        slots=ints(slots + [-1] * padding),
        owners=ints([index for index, (_, new) in enumerate(sequences) for _ in range(new)] + [0] * padding),
        starts=ints([0, *accumulate(new for _, new in sequences)] + [len(slots)] * padding),
        lengths=ints([length for length, _ in sequences] + [0] * padding),
        page_starts=ints(page_starts + [0] * padding),
        pages=ints(pages),
        decodes=decodes + padding,
        prefills=len(sequences) - decodes and len(sequences) - decodes + padding,
    )
    return batch, len(pages) * PAGE


def poison_unwritten(cache, batch):
    """Fills the rest of each sequence's last page, and what its window has left, with NaN. No result may show it."""
    sequences = zip(batch.starts.diff().tolist(), batch.lengths.tolist(), batch.page_starts.tolist(), strict=True)
    for new, length, first in sequences if batch.window else ():
        behind = torch.arange(max(length - new - batch.window + 1, 0), device=cache.device)
        cache[:, :, batch.pages[first + behind // PAGE] * PAGE + behind % PAGE] = torch.nan
    for length, first in zip(batch.lengths.tolist(), batch.page_starts.tolist(), strict=True):
        if length:
            last_page = int(batch.pages[first + (length - 1) // PAGE])
            cache[:, :, last_page * PAGE + (length - 1) % PAGE + 1 : (last_page + 1) * PAGE] = torch.nan
