"""Captures CUDA graphs."""

from collections.abc import Callable, Iterable

import torch


class GraphPool:
    """Graphs that never run at the same time, and so share their working memory."""

    def __init__(self) -> None:
        self._memory = torch.cuda.graph_pool_handle()
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}

    def capture(self, work: Callable[[], None]) -> int:
        """Records what `work` puts on the current stream. The handle is good until it is released."""
        # Not `torch.cuda.graph`, which collects garbage and empties the allocator's cache each time.
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._memory, capture_error_mode="thread_local")
        try:
            work()
        finally:
            graph.capture_end()
        self._graphs[handle := int(graph.raw_cuda_graph_exec())] = graph
        return handle

    def release(self, handles: Iterable[int]) -> None:
        for handle in handles:
            del self._graphs[handle]
