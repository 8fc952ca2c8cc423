"""How long the pieces of a step take. They come from a data sheet or from a calibration, in the same form."""

from bisect import bisect_left
from dataclasses import dataclass
from itertools import pairwise


@dataclass(frozen=True)
class Curve:
    """Seconds by size: straight between its points, flat before the first, and in proportion past the last."""

    sizes: tuple[float, ...]
    seconds: tuple[float, ...]

    def __post_init__(self) -> None:
        rising = all(low < high for low, high in pairwise((0, *self.sizes)))
        if not (rising and len(self.sizes) == len(self.seconds) > 0 and min(self.seconds) >= 0):
            raise ValueError("a curve needs rising sizes, and a time for each")

    def __call__(self, size: float) -> float:
        sizes, seconds = self.sizes, self.seconds
        if not (above := bisect_left(sizes, size)):
            return seconds[0]
        if above == len(sizes):
            return seconds[-1] * size / sizes[-1]
        along = (size - sizes[above - 1]) / (sizes[above] - sizes[above - 1])
        return seconds[above - 1] + along * (seconds[above] - seconds[above - 1])


@dataclass(frozen=True)
class KernelTimes:
    """One model's kernels on one device.

    Gaps are the time in small kernels and between kernels. They come on top of the curves, and do not shrink
    when a layer is sliced.
    """

    layer: Curve  # attention's projections, norms and gating, by tokens
    cache: Curve  # attention over the KV cache, by the tokens in all contexts
    head: Curve  # logits and sampling, by tokens
    expert: Curve  # one expert, by its rows
    dense: Curve  # a dense MLP, by its rows
    layer_gaps: float
    batch_gaps: float
    # A calibration may be from before these were timed.
    prefill: Curve | None = None  # attention for one token of a prompt, by its position
    chunk: Curve | None = None  # what else a prompt's tokens add to `layer`. Without it, what as many more would


def experts_touched(held: int, rows: float, pairs: float) -> float:
    """When `rows` tokens make `pairs` choices among `held` experts. One that nobody chose is not read."""
    return float(held * (1 - max(1 - pairs / (rows * held), 0.0) ** rows))


@dataclass(frozen=True)
class Hop:
    """One path between an attention worker and an FFN worker, in seconds."""

    round_trip: float  # of one small frame, beyond its batch
    launch: float  # what a batch takes beyond its kernels, from the loop's decision until it sees the end
    frame: float  # what each further frame adds: a loop's time to take one message in and send one out
    byte: float  # what each byte adds, on one host


@dataclass(frozen=True)
class HostTimes:
    """What the workers' loops and engines take, in seconds."""

    ucx: Hop
    shortcut: Hop | None  # only GPUs have it
    policy: float  # for each link, in each decision of the merging policy
    sequence: float  # for each sequence, to plan a step and apply its result
