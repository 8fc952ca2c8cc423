"""Finds the best of some shapes, each at its best batch: arithmetic ranks them all, and the finalists are simulated."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from afmesh.planner.deployment.shapes import BesideCpu, Colocated, Prediction, Shape, Split
from afmesh.planner.prediction.predictor import Predictor
from afmesh.planner.simulation.mesh import simulated_frames
from afmesh.spec.sizes import MAX_GRAPH_SEQUENCES

_MIN_SHAPES = 3  # that are simulated
_FRAME_BUDGET = 200_000  # summed over a search's simulations: a few seconds
# After so many shapes or budgets a search turns wary, and later, if any has met the target, starts no new shape.
_WARY, _CLOSED = (20, 1.5), (30, 2.5)
_ESTIMATE_SLACK = 0.04  # share of --tpot-ms by which the estimate of a simulated shape may be too slow
_MIN_RELATIVE_SCORE = 0.25  # a deployment that scores less, relative to the best, is not shown
_MARGIN = 0.005  # share of --tpot-ms by which each further simulation of a shape aims lower
_GIB = 2**30


class SearchResult(NamedTuple):
    best: list[Prediction]  # the best first
    why_none: str = ""  # why there is none
    too_slow: Prediction | None = None  # the fastest that fits, if even that misses the latency


def _layout(shape: Shape) -> Shape:
    """Whatever the microbatches and their budget."""
    return replace(shape, microbatches=1, least_tokens=0)


def _senders(shape: Shape) -> object:
    return (shape.attention, shape.replicas, shape.least_tokens) if isinstance(shape, Split) else shape


def _steps(shape: Shape) -> object:
    return (shape.microbatches, shape.least_tokens) if isinstance(shape, Split) else shape


def _past(limit: tuple[int, float], shapes: int, budgets: float) -> bool:
    return shapes >= limit[0] or (budgets > limit[1] and shapes >= _MIN_SHAPES)


class Search:
    """`fixed` is the batch, if that is not to be searched."""

    def __init__(self, predictor: Predictor, fixed: int | None) -> None:
        self._predictor = predictor
        self._fixed = fixed
        # A fixed batch may take more memory than the default, which the plan then says.
        self._utilization = predictor.config.gpu_memory_utilization or (1.0 if fixed else predictor.config.utilization)

    def best(self, shapes: Sequence[Shape], count: int) -> SearchResult:
        predictor = self._predictor
        if not (fitting := list(filter(self._fits, shapes))):
            return SearchResult([], self._why_no_room(shapes) if shapes else "no layout has exactly that many workers")
        best = self._simulate_finalists(fitting, count)
        # Large meshes can use up the simulations, and then miss the target or meet it with a poor batch.
        small = [shape for shape in fitting if self._frames(shape) <= _FRAME_BUDGET / 8]
        if len(best) < count and not any(found.shape in small for found in best):
            best += self._simulate_finalists(small, count)
        if best:
            return SearchResult(self._ranked(best, count))
        fastest = predictor.predict(min(fitting, key=lambda shape: predictor.latency(predictor.estimate(shape)(1))), 1)
        if predictor.meets_target(fastest):
            return SearchResult([fastest])
        flag, steady = predictor.missed(fastest), fastest.steady
        which, seconds = ("a", steady.step) if flag == "--tpot-ms" else ("the first", steady.first_token or 0.0)
        why = f"even with one sequence on each worker, {which} token takes {seconds * 1000:,.1f} ms; raise {flag}"
        return SearchResult([], why, fastest)

    def _simulate_finalists(self, shapes: list[Shape], count: int) -> list[Prediction]:
        """Always simulates the guess with the highest score, and lets the result correct that shape's next guess.

        The estimate errs mostly in how senders merge. So a result also corrects untried shapes with the same senders.
        Where it is far off for a whole kind of step, those shapes would take all the tries. So a search that has gone
        on for long turns wary: it also corrects a guess by the least error that was seen with that kind of step.
        """
        predictor, score = self._predictor, self._predictor.score
        guesses = list(filter(None, (self._guess(shape, [], []) for shape in shapes)))
        # Larger meshes gain little, and each would take the time of several others.
        guesses = [guess for guess in guesses if self._frames(guess.shape) <= _FRAME_BUDGET] or guesses
        tries: dict[Shape, list[Prediction]] = defaultdict(list)
        best: dict[Shape, Prediction] = {}  # by layout
        corrected: set[tuple[Shape, Shape]] = set()  # a shape, and the one whose results have corrected its guess
        start = predictor.frames
        # The budget is soft: it stretches fourfold, and sixfold while nothing has met the target.
        while (spent := (predictor.frames - start) / _FRAME_BUDGET) < (4 if best else 6):
            if best and _past(_CLOSED, len(tries), spent):
                guesses = [guess for guess in guesses if guess.shape in tries]
            if not guesses:
                break
            guesses.remove(guess := max(guesses, key=score))
            if len(best) >= count and sorted(map(score, best.values()))[-count] >= score(guess):
                break
            shape, layout = guess.shape, _layout(guess.shape)
            if layout in best and score(best[layout]) >= score(guess):
                continue
            alike = self._alike(shape, tries, wary=_past(_WARY, len(tries), spent))
            if alike and not self._fixed and shape not in tries and (shape, alike) not in corrected:
                corrected.add((shape, alike))
                guesses += filter(None, [self._guess(shape, [], tries[alike])])
                continue
            tries[shape].append(found := predictor.predict(shape, guess.sequences))
            if self._fixed or predictor.meets_target(found):
                best[layout] = max(found, best.get(layout, found), key=score)
            if not self._fixed and (again := self._guess(shape, tries[shape], tries[shape])):
                guesses.append(again)
        return list(best.values())

    def _ranked(self, results: list[Prediction], count: int) -> list[Prediction]:
        """The best of each layout, for the best layouts."""
        score, layouts = self._predictor.score, dict[Shape, Prediction]()
        for found in sorted(results, key=score, reverse=True):
            layouts.setdefault(_layout(found.shape), found)
        ranked = list(layouts.values())[:count]
        return [found for found in ranked if score(found)[1] >= _MIN_RELATIVE_SCORE * score(ranked[0])[1]]

    def _alike(self, shape: Shape, tries: dict[Shape, list[Prediction]], wary: bool) -> Shape | None:
        """The tried shape whose results should correct this one's guess."""
        if same := [other for other in tries if _senders(other) == _senders(shape)]:
            return same[0]
        similar = [other for other in tries if wary and _steps(other) == _steps(shape)]
        return min(similar, key=lambda other: self._error(tries[other][0]), default=None)

    def _error(self, found: Prediction) -> float:
        """Its latency over the estimate's. A reply of one token may have no target, and so neither."""
        predictor = self._predictor
        estimated = predictor.latency(predictor.estimate(found.shape)(found.sequences))
        return predictor.latency(found.steady) / estimated if estimated else 1.0

    def _frames(self, shape: Shape) -> int:
        return simulated_frames(self._predictor.work, shape) if isinstance(shape, Split) else 0

    def _fits(self, shape: Shape) -> bool:
        sequences = self._fixed or 1
        fits = self._predictor.utilization(shape, sequences) <= self._utilization
        return fits and sequences <= MAX_GRAPH_SEQUENCES * shape.microbatches

    def _guess(self, shape: Shape, tries: list[Prediction], like: list[Prediction]) -> Prediction | None:
        """The shape at the largest batch that should meet the latency. None once the tries leave nothing to gain.

        The estimate is taken to err as it did for `like`, and not at all for an empty batch.
        """
        predictor, lanes = self._predictor, shape.microbatches

        def estimate(sequences: int) -> float:
            return predictor.latency(predictor.estimate(shape)(sequences))

        errors = {0: 1.0 if like else 1 - _ESTIMATE_SLACK * (type(shape) is Split)}
        errors |= {found.sequences: self._error(found) for found in sorted(like, key=lambda found: found.sequences)}

        def error(sequences: int) -> float:
            return float(np.interp(sequences, list(errors), list(errors.values())))

        fewest = 1 if predictor.config.microbatches else lanes  # with fewer sequences, fewer lanes would run
        if self._fixed:
            return predictor.guess(shape, self._fixed) if self._fixed >= fewest else None
        met = [found for found in tries if predictor.meets_target(found)]
        if any(predictor.latency(found.steady) > predictor.tpot * (1 - 3 * _MARGIN) for found in met):
            return None
        above = max((found.sequences for found in met), default=fewest - 1)
        below = min([predictor.max_sequences(shape) + 1, *(found.sequences for found in tries if found not in met)])
        sizes = [size for size in (*range(1, lanes), *range(lanes, below, lanes)) if above < size < below]
        target = predictor.tpot * (1 - len(tries) * _MARGIN)
        if not (index := bisect_right(sizes, target, key=lambda size: estimate(size) * error(size))):
            return None
        guess = predictor.guess(shape, sizes[index - 1])
        steady, factor = guess.steady, error(guess.sequences)
        first_token = steady.first_token and factor * steady.first_token
        return replace(guess, steady=steady._replace(step=factor * steady.step, first_token=first_token))

    def _why_no_room(self, shapes: Sequence[Shape]) -> str:
        """Explains, for the shape that comes nearest to fitting."""
        predictor, work, sequences = self._predictor, self._predictor.work, self._fixed or 1
        if all(sequences > MAX_GRAPH_SEQUENCES * shape.microbatches for shape in shapes):
            return (
                f"a microbatch runs as a graph with up to {MAX_GRAPH_SEQUENCES} sequences, and no more are planned "
                "for; lower --max-num-seqs, or raise --microbatches"
            )
        shape = min(shapes, key=lambda shape: predictor.utilization(shape, sequences))
        memory = max(predictor.memory_of(shape), key=lambda memory: memory.utilization(sequences))
        usable, has_fp8 = memory.device.memory_bytes * self._utilization, memory.device.has_fp8
        declared = memory.declared(sequences)
        taken = f"{declared / _GIB:,.1f} GiB for weights and buffers"
        if memory.declared(0) > usable:
            fixed = shape.gpus == 1 if isinstance(shape, Colocated) else predictor.config.cpu_is_asked_for
            remedies = {
                "larger --ffn-* sizes" if predictor.config.ffn_sizes else "more --gpus": not fixed,
                "--quantization fp8": has_fp8 and not work.spec.quantization.formats,
                "--quantization int4": bool(work.spec.sparse_layers) and not work.spec.quantization.formats,
            }
        else:
            cache = memory.kv_bytes(sequences) / _GIB
            taken += f" and {cache:,.1f} for the KV cache of {sequences} x {work.context:,} tokens"
            remedies = {
                "a lower --context" if predictor.config.context else "shorter requests": True,
                "a lower --max-num-seqs": sequences > 1,
                "--kv-cache-dtype fp8": has_fp8 and work.kv_dtype != "fp8",
            }
        remedies["a lower --ffn-gpu-share"] = isinstance(shape, BesideCpu) and shape.gpu_experts > 0
        advice = " or ".join(remedy for remedy, helps in remedies.items() if helps)
        return f"one {memory.device.name} would need {taken}, and has {usable / _GIB:.1f}" + (
            advice and f"; try {advice}"
        )
