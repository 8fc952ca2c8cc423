"""The baselines: deployments in which every GPU runs both attention and the FFN, on the same kernels.

They have no batching policy to simulate. GPUs that share a copy of the model move in lockstep, so sums describe them.
"""

from collections.abc import Iterator

from afmesh.planner.deployment.batch_times import LayerSlice, longest_context, mean_batch_seconds
from afmesh.planner.deployment.memory import layout_of
from afmesh.planner.deployment.routing import mean_load
from afmesh.planner.deployment.shapes import Colocated, SteadyState, group_sizes
from afmesh.planner.hardware.cluster import Cluster, Device
from afmesh.planner.workload import Workload
from afmesh.spec.shards import layout_limits

# What a collective takes beside its bytes, by whether it leaves the host. These are assumptions.
_COLLECTIVE_SECONDS = {False: 10e-6, True: 30e-6}


def device_of(cluster: Cluster, shape: Colocated) -> Device:
    return cluster.ffn if shape.on_ffn_gpus else cluster.attention


def colocated_shapes(work: Workload, cluster: Cluster, gpus: int) -> Iterator[Colocated]:
    max_ep, max_tp, _ = layout_limits(work.spec)
    for other in range(1 + cluster.mixed):
        device = cluster.ffn if other else cluster.attention
        yield Colocated(1, gpus, on_ffn_gpus=bool(other))
        within = [size for size in range(2, device.per_host) if not (device.per_host % size or gpus % size)]
        for size in sorted({*within, *group_sizes(gpus, device.per_host)} - {1}) if device.on_gpu else ():
            if not work.spec.attention.heads % size and size <= min(2 * device.per_host, max_tp):
                yield Colocated(size, gpus // size, "tensor", 1, bool(other))
            for lanes in (1, 2) if size <= max_ep else ():
                yield Colocated(size, gpus // size, "expert", lanes, bool(other))


def colocated_steady_state(work: Workload, cluster: Cluster, shape: Colocated, sequences: int) -> SteadyState:
    spec, row, device = work.spec, work.row, device_of(cluster, shape)
    kernels, lanes, ep, tp = device.kernels, min(shape.microbatches, sequences), shape.attention, shape.slices
    tokens, largest = sequences / lanes, layout_of(spec, ep, tp, 1).shards[-1]
    cache = kernels.cache(longest_context(work, tokens, ep)) / work.cache_ways(tp)
    attend = kernels.layer(tokens) / tp + cache + kernels.layer_gaps
    remote = max(1 - device.per_host / shape.gpus, 0.0)
    byte = max(
        device.peer_seconds_per_byte * (1 - 1 / shape.gpus - remote),
        device.network_seconds_per_byte * remote / min(tp, device.per_host),
    )

    ends = lanes * kernels.head(tokens) / tp + (not device.on_gpu) * sequences * cluster.host.sequence
    step, attention, ffn, network = ends, ends + spec.layers * lanes * attend, 0.0, 0.0
    for sparse, layers in work.layer_kinds:
        # Beside experts in parallel, each GPU has the dense MLPs whole, as it has the shared expert.
        ways = ep if sparse else 1
        load, held = mean_load(spec, ways, sparse), LayerSlice.of(spec, largest, sparse)
        batch = mean_batch_seconds(kernels, held, load, ways * tokens, ways) + kernels.batch_gaps
        # Tokens go to their experts and back; or two all-reduces each send every row twice.
        size = ways * load.rows * (row.bytes + row.reply_bytes) if ways > 1 else 4 * row.reply_bytes
        moved = 2 * _COLLECTIVE_SECONDS[remote > 0] + tokens * size * byte if ways * tp > 1 else 0.0
        step += layers * max(attend + batch + moved, lanes * (attend + batch), lanes * moved)
        ffn, network = ffn + layers * lanes * batch, network + layers * lanes * moved
    return SteadyState(step, {"attention": attention / step, "ffn": ffn / step, "network": network / step, "host": 0.0})
