"""Times GPU work as graph replays, so that launching it costs nothing, and measures memory bandwidth."""

import statistics
import timeit
from collections import Counter
from itertools import pairwise

import torch
from torch.profiler import ProfilerActivity, profile

from afmesh.kernels.cpu.slabs import Slabs


def microseconds(*calls):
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
    return launched_microseconds(graph.replay) / len(calls)


def launched_microseconds(launch, repeats=7):
    """The median time of work that is launched faster than it runs."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    launch()
    for mark in marks:
        launch()
        mark.record()
    torch.cuda.synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in pairwise(marks)) * 1000


def show_kernels(label, work, layers=1):
    """Prints where the GPU time of `work` goes, for each of its layers."""
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        work()
        torch.cuda.synchronize()
    events = [event for event in trace.events() if event.device_type.name == "CUDA"]
    times, counts = Counter(), Counter(event.name[:60] for event in events)
    for event in events:
        times[event.name[:60]] += event.device_time
    span = max(event.time_range.end for event in events) - min(event.time_range.start for event in events)
    print(f"\n{label}: {span / layers:.0f} us a layer, of which {times.total() / layers:.0f} in kernels")
    for name, total in times.most_common(14):
        print(f"  {total / layers:6.1f} us  {counts[name]:4} x {total / counts[name]:6.1f} us  {name}")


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


def host_bandwidth():
    """Bytes that all the cores read a second, from huge pages."""
    (slabs := Slabs()).room(2 << 30)
    memory = slabs.take(2 << 30).view(torch.float32).fill_(1)
    return memory.nbytes / min(timeit.repeat(memory.sum, number=1, repeat=20))


if __name__ == "__main__":
    print(copy_bandwidth())
