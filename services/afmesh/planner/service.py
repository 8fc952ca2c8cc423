"""The planner's entry point: from a model's name and a question to a plan."""

import sys
from dataclasses import replace

from afmesh.planner.config import PlanConfig, PlanError
from afmesh.planner.hardware.calibration import Calibration
from afmesh.planner.hardware.cluster import Cluster, attention_gpu
from afmesh.planner.hardware.gpus import Gpu, read_hardware
from afmesh.planner.prediction.predictor import Predictor
from afmesh.planner.report.plan import Plan
from afmesh.planner.search.candidates import gpus_for
from afmesh.planner.search.demand import fewest_gpus
from afmesh.planner.workload import Workload
from afmesh.runtime.hardware import usable_gpus
from afmesh.spec.model import ModelSpec
from afmesh.spec.source import ModelSource


def make_plan(model: str, config: PlanConfig) -> Plan:
    """Raises StartupError if the question cannot be answered as it was put."""
    asked, current = build_predictors(model, config)
    today = _plan_for_rate(current or asked)
    return Plan(Predictor(asked.work, asked.cluster, config, today.predictor.gpus), today) if current else today


def _plan_for_rate(first: Predictor) -> Plan:
    """On the fewest GPUs that bear `--request-rate`, unless their number is given."""
    config, plans = first.config, {first.gpus: Plan(first)}
    if not config.request_rate or config.gpus or config.attention or config.cpu_is_asked_for:
        return plans[first.gpus]

    def capacity(gpus: int) -> float:
        if gpus not in plans:
            print(f"Trying {gpus:,} GPUs.", file=sys.stderr)
            try:
                plans[gpus] = Plan(Predictor(first.work, first.cluster, config, gpus))
            except PlanError:  # too few for the sizes that are fixed
                return 0.0
        return plans[gpus].requests_per_s

    return plans[fewest_gpus(capacity, config.request_rate, first.gpus, first.cluster.attention.per_host)]


def build_predictors(model: str, config: PlanConfig) -> tuple[Predictor, Predictor | None]:
    """The predictor that was asked for and, if that assumes tuned software, one for afmesh as it was measured."""
    spec = ModelSource.pin(model).spec()
    custom_gpus = read_hardware(config.hardware) if config.hardware else {}
    calibration = _calibration(spec, config, custom_gpus)
    work = Workload.of(spec, config, calibration is None or calibration.on_gpu)
    cluster = Cluster.of(work, config, custom_gpus, calibration)
    gpus = gpus_for(work, cluster, config, calibration.devices if calibration else None)
    current = None
    if calibration is None and config.software == "tuned":
        current = Predictor(work, Cluster.of(work, replace(config, software="current"), custom_gpus), config, gpus)
    return Predictor(work, cluster, config, gpus), current


def _calibration(spec: ModelSpec, config: PlanConfig, custom_gpus: dict[str, Gpu]) -> Calibration | None:
    if not config.calibrate:
        return Calibration.load(config.calibration) if config.calibration else None
    from afmesh.planner.probes.calibrate import calibrate

    if config.gpu or config.ffn_gpu:
        attention_gpu(config, custom_gpus)  # refuses a mistyped name before the probes take their half minute
    gpus = usable_gpus(config.device)
    calibration = calibrate(Workload.of(spec, config, bool(gpus)), gpus)
    if config.calibration:
        calibration.save(config.calibration)
    return calibration
