"""The baselines: deployments in which every GPU runs both attention and the FFN, on the same kernels.

They have no batching policy to simulate. GPUs that share a copy of the model move in lockstep, so sums describe them.
"""

from collections.abc import Iterator

from afmesh.planner.deployment.batch_times import LayerSlice, longest_context, mean_batch_seconds
from afmesh.planner.deployment.memory import layout_of
from afmesh.planner.deployment.routing import mean_load
from afmesh.planner.deployment.shapes import Colocated, Resource, SteadyState, group_sizes
from afmesh.planner.deployment.traffic import Mix, blend
from afmesh.planner.hardware.cluster import Cluster, Device
from afmesh.planner.workload import Workload
from afmesh.spec.shards import layout_limits

# What a collective takes beside its bytes, by whether it leaves the NVLink domain. These are assumptions.
_COLLECTIVE_SECONDS = {False: 10e-6, True: 30e-6}


def device_of(cluster: Cluster, shape: Colocated) -> Device:
    return cluster.ffn if shape.on_ffn_gpus else cluster.attention


def colocated_shapes(work: Workload, cluster: Cluster, gpus: int) -> Iterator[Colocated]:
    max_ep, max_tp, _ = layout_limits(work.spec)
    for other in range(1 + cluster.mixed):
        device = cluster.ffn if other else cluster.attention
        yield Colocated(1, gpus, on_ffn_gpus=bool(other))
        within = [size for size in range(2, device.per_host) if not (device.per_host % size or gpus % size)]
        for size in sorted({*within, *group_sizes(gpus, device)} - {1}) if device.on_gpu else ():
            if not work.spec.attention.heads % size and size <= min(2 * device.per_host, max_tp):
                yield Colocated(size, gpus // size, "tensor", 1, bool(other))
            for lanes in (1, 2) if size <= max_ep else ():
                yield Colocated(size, gpus // size, "expert", lanes, bool(other))


def colocated_steady_state(work: Workload, cluster: Cluster, shape: Colocated, sequences: int) -> SteadyState:
    """With experts in parallel, one GPU's prompt holds up the steps of all the others."""
    mix, others = Mix.of(work, device_of(cluster, shape), shape, sequences), shape.attention - 1
    plain = _step(work, cluster, shape, mix, 0.0)
    if not mix.share:
        return plain
    if held_up := 1 - (1 - mix.share) ** others:
        by_others = _step(work, cluster, shape, mix, others * mix.share / held_up, own=False)
        plain = blend(plain, by_others, held_up)
    return mix.steady_state(plain, _step(work, cluster, shape, mix, 1 + others * mix.share))


def _step(work: Workload, cluster: Cluster, shape: Colocated, mix: Mix, chunks: float, own: bool = True) -> SteadyState:
    """In which so many GPUs of a copy have a chunk of a prompt. The shares are of one with its `own`, or without."""
    spec, row, device = work.spec, work.row, device_of(cluster, shape)
    kernels, lanes, ep, tp = device.kernels, mix.lanes, shape.attention, shape.slices
    largest, chunk = layout_of(spec, ep, tp, 1).shards[-1], bool(chunks) * mix.chunk
    tokens, all_tokens = mix.places + chunk, ep * mix.places + chunks * mix.chunk
    cache = kernels.cache(longest_context(work, mix.places, ep)) / work.cache_ways(tp)
    decode = kernels.layer(mix.places) / tp + cache + device.layer_gaps(tokens)
    attend = decode + (device.attend(mix.places, 0, chunk) - device.attend(mix.places, 0)) / tp
    near = device.per_domain if device.in_one_domain(shape.gpus, shape.copies) else device.per_host
    remote = max(1 - near / shape.gpus, 0.0)
    byte = max(
        device.peer_seconds_per_byte * (1 - 1 / shape.gpus - remote),
        device.network_seconds_per_byte * remote / min(tp, device.per_host),
    )

    ends = lanes * (kernels.head(mix.places) / tp + (not device.on_gpu) * mix.places * cluster.host.sequence)
    step, ffn, network = ends, 0.0, 0.0
    for sparse, layers in work.layer_kinds:
        # Beside experts in parallel, each GPU has the dense MLPs whole, as it has the shared expert.
        ways = ep if sparse else 1
        load, held = mean_load(spec, ways, sparse), LayerSlice.of(spec, largest, sparse)
        batch = mean_batch_seconds(kernels, held, load, all_tokens if sparse else tokens, ways) + kernels.batch_gaps
        # Tokens go to their experts and back; or two all-reduces each send every row twice.
        size = ways * load.rows * (row.bytes + row.reply_bytes) if ways > 1 else 4 * row.reply_bytes
        moved = 2 * _COLLECTIVE_SECONDS[remote > 0] + tokens * size * byte if ways * tp > 1 else 0.0
        step += layers * max(attend + batch + moved, lanes * (attend + batch), lanes * moved)
        ffn, network = ffn + layers * lanes * batch, network + layers * lanes * moved
    attention, prompts = (spec.layers * lanes * part for part in (decode, own * (attend - decode)))
    host = lanes * spec.layers * cluster.launching(work, mix.places, chunk)
    step = max(step, host)
    busy: dict[Resource, float] = {
        "attention": ends + attention + prompts,
        "ffn": ffn,
        "network": network,
        "host": host,
    }
    return SteadyState(
        step,
        {name: seconds / step for name, seconds in busy.items()},
        prefill=(prompts / step, ffn * chunks * mix.chunk / all_tokens / step),
    )
