"""Sizes that the kernels and the workers fix, for processes that must not import torch."""

import math

PAGE = 16  # tokens in a page of the KV cache
TOP_LOGPROBS = 20  # the most alternatives that are reported with a token
FP8_BLOCK = 128  # an FP8 weight has one scale for each square of this side, and an activation for each such run
GROUPS = 128, 64, 32, 16  # how many columns of a 4-bit matrix may share a scale in memory
MAX_FRAMES = 128  # in one batch of an FFN worker
MAX_ROWS = 8192  # in one batch of an FFN worker, though a single frame may have more
MAX_GRAPH_SEQUENCES = 512  # in the largest microbatch that an attention worker runs as a CUDA graph
MAX_GRAPH_TOKENS = 2048  # likewise. More take a GPU longer than launching them takes
MAX_CAPACITY = 65536  # rows in a frame
INDEX_BYTES = 256 << 20  # the most that an indexer's scores take at once
STREAMED_BYTES = 256 << 20  # of a CPU's experts that a GPU has at a time, unless one is larger
STREAMED_ROWS = 2048  # that go through those at a time
EXPANDED_BYTES = 512 << 20  # about the most that latent attention's expanded keys and values take at once
LEAST_CHUNK = 64  # tokens that a prompt gets beside streams, however long its context


def chunk_within(budget: int, weight: float) -> int:
    """The most tokens of a prompt for what is left of a step's budget, where each counts `weight` times."""
    return min(max(math.ceil(budget / weight), LEAST_CHUNK), budget)
