"""A finished plan: the best deployments of each kind, and the JSON that reports them."""

from dataclasses import replace
from typing import Any

from afmesh.planner.deployment.memory import host_memory_bytes
from afmesh.planner.deployment.shapes import BesideCpu, Colocated, Prediction, Resource, Shape, Split, SteadyState
from afmesh.planner.deployment.traffic import with_budgets
from afmesh.planner.prediction.colocated import colocated_shapes, device_of
from afmesh.planner.prediction.predictor import Predictor
from afmesh.planner.report.commands import commands
from afmesh.planner.report.verdict import beside_cpu_notes, demand_text, notes, tuned_note, verdict
from afmesh.planner.search.best_first import Search, SearchResult
from afmesh.planner.search.candidates import split_shapes
from afmesh.planner.search.demand import AtRate, at_rate

_SHOWN = 5  # split deployments
_SWEEP_FACTORS = (0.125, 0.25, 0.5, 0.75, 1.5)  # of the chosen batch


class Plan:
    """Where `predictor` assumes better software than afmesh has, `today` is the plan that gives the commands."""

    def __init__(self, predictor: Predictor, today: "Plan | None" = None) -> None:
        self.predictor = predictor
        self.today = today or self
        work, cluster, config = predictor.work, predictor.cluster, predictor.config
        baselines = with_budgets(work, cluster.attention, list(colocated_shapes(work, cluster, predictor.gpus)))
        copies = [shape for shape in baselines if shape.runs_in_afmesh]
        asked, self._split, self._sharded = Search(predictor, config.max_num_seqs), SearchResult([]), SearchResult([])
        kinds = 1 + (cluster.mixed and bool(config.request_rate))  # the cheaper kind of GPU may not bear the rate
        if config.colocated:
            self._replicated = asked.best(
                [replace(shape, microbatches=config.microbatches or 1) for shape in copies], kinds
            )
        else:
            self._split = asked.best(split_shapes(work, cluster, config, predictor.gpus), _SHOWN)
            self._replicated = Search(predictor, None).best(copies, kinds)  # a baseline finds its own batch
            if sharded := [shape for shape in baselines if not shape.runs_in_afmesh]:
                self._sharded = Search(predictor, None).best(sharded, 1)
        self.split = self._split.best
        self.colocated = sorted(self._replicated.best + self._sharded.best, key=predictor.score, reverse=True)
        self.ranked = sorted(self.colocated + self.split, key=predictor.score, reverse=True)
        runs, rate = [found for found in self.ranked if found.shape.runs_in_afmesh], config.request_rate or 0
        self.started = max(runs, key=lambda found: min(self._bears(found), rate), default=None)  # the first of equals

    def _bears(self, prediction: Prediction) -> float:
        return self.predictor.requests_per_s(prediction) if self.predictor.meets_target(prediction) else 0.0

    @property
    def requests_per_s(self) -> float:
        """That the commands bear within the targets."""
        return self._bears(self.started) if self.started else 0.0

    def batch_sweep(self, chosen: Prediction) -> list[Prediction]:
        """The same deployment at smaller and larger batches, for a curve of throughput against latency."""
        predictor, lanes = self.predictor, chosen.shape.microbatches
        most = max(predictor.max_sequences(chosen.shape), chosen.sequences)
        sizes = {min(lanes * max(round(chosen.sequences * factor / lanes), 1), most) for factor in _SWEEP_FACTORS}
        return [predictor.predict(chosen.shape, size) for size in sorted(sizes | {chosen.sequences})]

    def describe(self, shape: Shape) -> str:
        if isinstance(shape, BesideCpu):
            experts = self.predictor.work.spec.experts
            held = f"{shape.gpu_experts} of {experts} experts on the GPU" if shape.gpu_experts else "FFN on the CPU"
            return f"GPU + CPU ({held})"
        if isinstance(shape, Split):
            sizes = {"ep": shape.ep, "tp": shape.tp, "pp": shape.pp, "replicas": shape.replicas}
            cut = ", ".join(f"{name} {size}" for name, size in sizes.items() if size > 1)
            one = f"{shape.attention} attention + {shape.ffn_workers} FFN" + (cut and f" ({cut})")
            return f"{shape.meshes} x [{one}]" if shape.meshes > 1 else one
        cluster = self.predictor.cluster
        kind = f" on {device_of(cluster, shape).name}" if cluster.mixed else ""
        if shape.runs_in_afmesh:
            return f"{shape.copies} colocated{kind}"
        one = f"{shape.gpus} colocated{kind}, {shape.parallel}-parallel"
        return f"{shape.copies} x [{one}]" if shape.copies > 1 else one

    def report(self, model: str) -> dict[str, Any]:
        predictor, cluster, today, started = self.predictor, self.predictor.cluster, self.today, self.today.started
        lines = [f"# {self.describe(started.shape)}", *commands(model, today.predictor, started)] if started else []
        said = notes(today.predictor, started, today._replicated)
        said += beside_cpu_notes(model, today.predictor, today._split, started)
        why_none = today._split.why_none or today._replicated.why_none
        if today is not self and self.ranked:
            said.insert(0, tuned_note(started, why_none))
        elif self.ranked and not started:
            said.insert(
                0, f"afmesh itself has no deployment that meets the targets, so there are no commands: {why_none}."
            )
        return {
            "model": model,
            "gpu": cluster.attention.name,
            "ffn_gpu": cluster.ffn.name,
            "gpus": predictor.gpus,
            "input_len": predictor.work.prompt,
            "output_len": predictor.work.output,
            "context": predictor.work.context,
            "tpot_ms": predictor.config.tpot_ms,
            "ttft_ms": predictor.config.ttft_ms,
            "software": "calibrated" if cluster.calibrated else predictor.config.software,
            "per_token": predictor.work.per_token(),
            "split": list(map(self._row, self.split)),
            "colocated": list(map(self._row, self.colocated)),
            "verdict": verdict(predictor, self._split, self._replicated, self._sharded),
            "demand": today._demand(),
            "commands": lines,
            "notes": said,
        }

    def _demand(self) -> dict[str, Any] | None:
        if not (rate := self.predictor.config.request_rate):
            return None
        predictor, started = self.predictor, self.started
        found = at_rate(predictor, started, rate) if started and rate <= self.requests_per_s else None
        return {
            "request_rate": rate,
            "met": found is not None and predictor.work.longest <= predictor.work.spec.max_positions,
            "requests_per_s": self.requests_per_s,
            "text": demand_text(predictor, started, self.requests_per_s, found),
        }

    def _at_rate(self, prediction: Prediction) -> AtRate | None:
        """Of the best deployment of each kind, since each takes several simulations."""
        rate, predictor = self.predictor.config.request_rate, self.predictor
        if not rate or rate > predictor.requests_per_s(prediction) or prediction in self.split[1:]:
            return None
        return at_rate(predictor, prediction, rate)

    def _beside_cpu(self, prediction: Prediction) -> dict[str, Any] | None:
        if not isinstance(shape := prediction.shape, BesideCpu):
            return None
        return {
            "ffn_gpu_share": shape.gpu_share(self.predictor.work.spec.experts),
            "host_memory_bytes": host_memory_bytes(self.predictor.work, shape),
            "ffn_limit": prediction.steady.ffn_limit,
        }

    def _row(self, prediction: Prediction) -> dict[str, Any]:
        shape, steady, predictor = prediction.shape, prediction.steady, self.predictor
        current = None if predictor.cluster.calibrated else self.today.predictor.predict(shape, prediction.sequences)
        sides: tuple[Resource, Resource] = "attention", "ffn"
        if isinstance(shape, Colocated):
            own: dict[str, Any] = {"copies": shape.copies, "parallel": shape.parallel}
        else:
            own = {
                "meshes": shape.meshes, "attention": shape.attention, "ffn_ep": shape.ep, "ffn_tp": shape.tp,
                "ffn_pp": shape.pp, "ffn_replicas": shape.replicas,
                "frames_per_batch": prediction.steady.frames_per_batch, "beside_cpu": self._beside_cpu(prediction),
            }  # fmt: skip
        return {
            "layout": self.describe(shape),
            **own,
            "microbatches": shape.microbatches,
            "max_num_seqs": prediction.sequences,
            "max_num_batched_tokens": predictor.step_tokens(prediction),
            **_speed(prediction),
            "requests_per_s": predictor.requests_per_s(prediction),
            "at_rate": (found := self._at_rate(prediction)) and {"sequences": found.sequences, **_times(found)},
            "dollars_per_million_tokens": prediction.dollars_per_million_tokens,
            "busy": steady.busy,
            "prefill": {side: own and own / steady.busy[side] for side, own in zip(sides, steady.prefill, strict=True)},
            "current": current and _speed(current),
        }


def _times(found: SteadyState | AtRate) -> dict[str, float | None]:
    return {"step_ms": found.step * 1000, "ttft_ms": found.first_token and found.first_token * 1000}


def _speed(prediction: Prediction) -> dict[str, Any]:
    return {
        **_times(prediction.steady),
        "tokens_per_s_per_gpu": prediction.tokens_per_s_per_gpu,
        "limit": prediction.limit,
    }
