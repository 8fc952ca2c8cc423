"""Times GPU work as graph replays, so that launching it costs nothing."""

import statistics
from itertools import pairwise

import torch


def microseconds(*calls, repeats=7):
    """The median time of one call. Give several over different data, so that nothing stays in the L2 cache."""
    for call in calls:
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        graph.capture_begin()
        for call in calls:
            call()
        graph.capture_end()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    graph.replay()
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in pairwise(marks)) * 1000 / len(calls)


def copy_bandwidth():
    """Bytes read and written a second."""
    source = torch.randn(1 << 29, device="cuda")
    target = torch.empty_like(source)
    # Outside a graph, where the copy would go to the slower copy engine.
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(12)]
    for mark in marks:
        target.copy_(source)
        mark.record()
    torch.cuda.synchronize()
    return 2 * source.nbytes * 10 / (marks[1].elapsed_time(marks[-1]) / 1000)


if __name__ == "__main__":
    print(copy_bandwidth())
