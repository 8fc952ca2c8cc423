"""The shell commands that start a deployment."""

import math
import os
import shlex
from collections import Counter

from afmesh.planner.deployment.memory import pool_bytes
from afmesh.planner.deployment.shapes import BesideCpu, Colocated, Prediction, Split, spread
from afmesh.planner.hardware.cluster import Cluster, Device
from afmesh.planner.prediction.colocated import device_of
from afmesh.planner.prediction.predictor import Predictor
from afmesh.runtime.config import DEFAULT_REGISTRY_PORT, EngineConfig, FrontConfig

_JOIN = f'--registry "$HEAD:{DEFAULT_REGISTRY_PORT}"'


def _shell_word(name: str) -> str:
    """A model's name as one argument, which a terminal shows as it is."""
    name = os.path.join(".", name) if name.startswith("-") else name
    if name.isprintable():
        return shlex.quote(name)
    return "$'" + "".join(chr(b) if chr(b).isalnum() and b < 128 else f"\\x{b:02x}" for b in os.fsencode(name)) + "'"


def _flags(**values: object) -> str:
    """Those that are set, each after a space."""
    given = {name.replace("_", "-"): value for name, value in values.items() if value not in (None, "auto")}
    return "".join(f" --{name} {value}" for name, value in given.items())


def needed_utilization(predictor: Predictor, prediction: Prediction) -> float:
    needed = math.ceil(100 * predictor.utilization(prediction.shape, prediction.sequences)) / 100
    return predictor.config.gpu_memory_utilization or max(needed, predictor.config.utilization)


def commands(model: str, predictor: Predictor, prediction: Prediction) -> list[str]:
    """Lines for bash, with comments that say where to run them."""
    config, cluster, shape, sequences = predictor.config, predictor.cluster, prediction.shape, prediction.sequences
    on_gpu, utilization = cluster.attention.on_gpu, needed_utilization(predictor, prediction)
    model = _shell_word(model) + _flags(
        dtype=config.dtype, quantization=config.quantization, frame_dtype=config.frame_dtype
    )
    worker = _flags(transport=config.transport)
    tokens = predictor.step_tokens(prediction)
    engine = _flags(
        microbatches=shape.microbatches,
        max_num_seqs=sequences,
        max_num_batched_tokens=tokens if tokens != EngineConfig().step_tokens(on_gpu) else None,
        kv_cache_dtype=config.kv_cache_dtype,
        gpu_memory_utilization=utilization if on_gpu and utilization != EngineConfig.gpu_memory_utilization else None,
        kv_cache_memory_bytes=None if on_gpu else pool_bytes(predictor.work, cluster.attention, shape, sequences),
    )

    def front(attention: int) -> str:
        held = attention * sequences
        return _flags(max_concurrent_requests=2 * held if held > FrontConfig.max_concurrent_requests else None)

    def serve(attention: int, layout: str) -> str:
        devices = "" if on_gpu else " --attention-device cpu --ffn-device cpu"
        return f"afmesh serve {model}{layout}{engine}{worker}{front(attention)}{devices}"

    if isinstance(shape, Colocated):
        device = device_of(cluster, shape)
        counts = Counter(spread(shape.copies, -(-shape.copies // device.per_host)))
        lines = ["# Behind a load balancer:"] * (counts.total() > 1)
        for count, hosts in counts.items():
            lines += [_where(hosts, device, cluster), serve(count, f" --colocated --attention {count}")]
        return lines
    layout, experts = _layout(shape), predictor.work.spec.experts
    if isinstance(shape, BesideCpu):
        layout += f" --ffn-gpu-share {shape.gpu_share(experts):g}"
    elif on_gpu and experts and shape.shares_gpus and shape.ffn_workers == 1:
        layout += " --ffn-gpu-share 1"  # or `afmesh serve` might move experts to the CPU, for a larger KV pool
    if len(placed := shape.hosts(cluster)) == 1:
        lines = ["# Behind a load balancer:"] * (shape.meshes > 1)
        return [*lines, _where(shape.meshes, cluster.attention, cluster), serve(shape.attention, layout)]

    lines = [f"# For each of {shape.meshes} meshes, behind a load balancer:"] * (shape.meshes > 1)
    if not cluster.mixed and cluster.attention.in_one_domain(shape.gpus, shape.meshes):
        lines.append("# A mesh's hosts must lie in one NVLink domain.")
    lines += [
        "# On every host, export AFMESH_MESH_TOKEN (one secret) and HEAD (the first host's address). On the first:",
        f'afmesh registry {model}{layout} --host "$HEAD" &',
        f"afmesh router {_JOIN}{front(shape.attention)} &",
    ]
    worker += "" if on_gpu else " --device cpu"
    for (attention, ffn), hosts in Counter(placed).items():
        lines.append(_where(hosts, cluster.attention if attention else cluster.ffn, cluster))
        for role, count, own in (("attention", attention, engine), ("ffn", ffn, "")):
            lines += [f"for _ in $(seq {count}); do afmesh {role} {_JOIN}{own}{worker} & done"] * bool(count)
    return lines


def _where(hosts: int, device: Device, cluster: Cluster) -> str:
    return f"# On {f'each of {hosts} hosts' if hosts > 1 else 'one host'}{f' with {device.name}' * cluster.mixed}:"


def _layout(shape: Split) -> str:
    sizes = {"ffn_ep": shape.ep, "ffn_tp": shape.tp, "ffn_pp": shape.pp, "ffn_replicas": shape.replicas}
    return _flags(attention=shape.attention, **{name: size for name, size in sizes.items() if size > 1})
