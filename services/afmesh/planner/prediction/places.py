"""How often requests that come at random find every place taken, and how long they then wait."""

import math

import numpy as np

_MOST_WAITING = 1 / 40  # of the requests
_HALVINGS = 40


def chance_of_waiting(places: int, load: float) -> float:
    """Erlang's C formula. `load` is the mean number of places that are taken."""
    terms = np.log((places - np.arange(min(places, 20 * math.isqrt(places) + 50))) / load).cumsum()
    blocked = 1 / (1 + float(np.exp(terms.clip(max=500)).sum()))
    return blocked / (1 - load / places * (1 - blocked))


def mean_wait(places: int, load: float, seconds: float) -> float:
    """Over all requests, which each hold a place for `seconds`. As that does not vary, it is about half of Erlang's."""
    return chance_of_waiting(places, load) * seconds / (2 * (places - load))


def bearable_load(places: int, seconds: float, most_wait: float) -> float:
    """The largest at which few requests wait, and for no more than `most_wait` on average over all."""
    low, high = 0.0, float(places)
    for _ in range(_HALVINGS):
        load = (low + high) / 2
        fine = chance_of_waiting(places, load) <= _MOST_WAITING and mean_wait(places, load, seconds) <= most_wait
        low, high = (load, high) if fine else (low, load)
    return low
