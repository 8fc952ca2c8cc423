"""The step of one GPU beside a CPU. With one sender and one lane nothing merges or queues, so sums describe it."""

import math

from afmesh.planner.config import PlanConfig
from afmesh.planner.deployment.batch_times import LayerSlice, batch_seconds
from afmesh.planner.deployment.routing import Load
from afmesh.planner.deployment.shapes import BesideCpu, FfnLimit, SteadyState
from afmesh.planner.deployment.traffic import Mix
from afmesh.planner.hardware.cluster import Cluster
from afmesh.planner.hardware.cpu import (
    BATCH_GAPS,
    PINNED_SECONDS_PER_BYTE,
    cpu_seconds,
    cpu_value_bytes,
    streamed_seconds,
)
from afmesh.planner.hardware.timings import experts_touched
from afmesh.planner.workload import Workload


def beside_cpu_steady_state(
    work: Workload, cluster: Cluster, config: PlanConfig, shape: BesideCpu, sequences: int
) -> SteadyState:
    mix = Mix.of(work, cluster.attention, shape, sequences)
    return mix.steady_state(*(_step(work, cluster, config, shape, sequences, chunk) for chunk in (0.0, mix.chunk)))


def _step(
    work: Workload, cluster: Cluster, config: PlanConfig, shape: BesideCpu, sequences: int, chunk: float
) -> SteadyState:
    spec, device, on_gpu, tokens = work.spec, cluster.attention, shape.gpu_experts, sequences + chunk
    decode, attend = (device.attend(sequences, sequences * work.context, prompt) for prompt in (0.0, chunk))
    near, far = cluster.path(remote=False, same_gpu=True)[0], cluster.host.ucx
    step = attention = device.kernels.head(sequences) + spec.layers * (attend + device.layer_gaps(tokens))
    cpu_busy = gpu_busy = network = cpu_reading = cpu_arithmetic = 0.0
    for sparse, layers in work.layer_kinds:
        gpu = _gpu_seconds(work, cluster, on_gpu, sparse, tokens) + near.launch if on_gpu else 0.0
        gpu_trip = gpu and gpu + near.round_trip
        # The chance that a token has no work for the CPU, and that any of them has some.
        stays = math.comb(on_gpu, spec.top_k) / math.comb(spec.experts, spec.top_k) if sparse else float(on_gpu > 0)
        asked = 1 - stays**tokens
        size, products = _cpu_work(work, on_gpu, sparse, tokens)
        reading, arithmetic = cpu_seconds(config, size, products)
        streamed = streamed_seconds(config, size, tokens * work.row.reply_bytes)
        if shape.streams and streamed < math.hypot(reading, arithmetic):
            reading, arithmetic = streamed, 0.0
        batch = math.hypot(reading, arithmetic) + asked * (BATCH_GAPS + far.launch)  # they overlap, as on a GPU
        wire = asked * far.round_trip
        wire += tokens * (1 - stays) * (work.row.bytes + work.row.reply_bytes) * PINNED_SECONDS_PER_BYTE
        # `batch` and `wire` are means over all steps, those in which the CPU is not asked among them.
        step += layers * ((1 - asked) * gpu_trip + max(asked * gpu_trip, batch + wire))
        cpu_busy, gpu_busy, network = cpu_busy + layers * batch, gpu_busy + layers * gpu, network + layers * wire
        cpu_reading, cpu_arithmetic = cpu_reading + layers * reading, cpu_arithmetic + layers * arithmetic

    planning = sequences * cluster.host.sequence + spec.layers * cluster.launching(work, sequences, chunk)
    step, ffn = max(step, planning), max(cpu_busy, gpu_busy)
    of_cpu: FfnLimit = "cpu_bandwidth" if cpu_reading >= cpu_arithmetic else "cpu_arithmetic"
    return SteadyState(
        step,
        {
            "attention": attention / step,
            "ffn": ffn / step,
            "network": network / step,
            "host": planning / step,
        },
        ffn_limit=of_cpu if cpu_busy >= gpu_busy else "gpu",
        prefill=(spec.layers * (attend - decode) / step, ffn * chunk / tokens / step),
    )


def _gpu_seconds(work: Workload, cluster: Cluster, held: int, sparse: bool, tokens: float) -> float:
    """One layer's batch on the GPU's shard, which also has the dense MLPs and the shared experts."""
    spec, kernels = work.spec, cluster.attention.kernels
    load = Load(tokens, tokens * spec.top_k * held / spec.experts, tokens)
    return batch_seconds(kernels, LayerSlice(sparse * held, spec.shared_pieces, 1.0), load) + kernels.batch_gaps


def _cpu_work(work: Workload, on_gpu: int, sparse: bool, tokens: float) -> tuple[float, float]:
    """The bytes that the CPU reads in one layer, and its products. Without a shard on the GPU, it has the whole FFN."""
    spec, formats = work.spec, work.as_held(has_fp8=False).usual_formats
    width, own = (spec.shared_width, formats.shared) if sparse else (spec.dense_width, formats.dense)
    common = 0 if on_gpu else 3 * spec.hidden_size * width
    size, products = common * cpu_value_bytes(own, work.dtype), float(common * tokens)
    if sparse:
        held, expert = spec.experts - on_gpu, 3 * spec.hidden_size * spec.expert_width
        pairs = tokens * spec.top_k * held / spec.experts
        size += experts_touched(held, tokens, pairs) * expert * cpu_value_bytes(formats.experts, work.dtype)
        products += pairs * expert
    return size, products
