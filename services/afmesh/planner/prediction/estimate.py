"""A split mesh's step time by arithmetic, with every sender in step. It only picks what is worth simulating."""

import math
from itertools import zip_longest
from typing import NamedTuple

from afmesh.planner.deployment.batch_times import LayerSlice, expected_max, longest_context, mean_batch_seconds
from afmesh.planner.deployment.memory import layout_of
from afmesh.planner.deployment.routing import Load, mean_load
from afmesh.planner.deployment.shapes import Split, SteadyState
from afmesh.planner.deployment.traffic import Mix
from afmesh.planner.hardware.cluster import Cluster
from afmesh.planner.simulation.mesh import JITTER
from afmesh.planner.workload import Workload
from afmesh.spec.sizes import MAX_FRAMES, MAX_ROWS

_SHARPNESS = 12  # the exponent of the p-norm that stands in for a maximum
_BULK_ROWS, _BULK_COST = 1024, 1.5  # about where the merging policy sets a frame apart


class _Part(NamedTuple):
    """Of one layer, for the lanes in one kind of step: a lane's round trip, and the seconds that they all ask for."""

    trip: float
    asked: tuple[float, ...]  # of each resource


class Estimate:
    def __init__(self, work: Workload, cluster: Cluster, shape: Split) -> None:
        self._work, self._cluster, self._shape = work, cluster, shape
        spec, hosts = work.spec, shape.hosts(cluster)
        largest = layout_of(spec, shape.ep, shape.tp, 1).shards[-1]
        self._kinds = [
            (layers, LayerSlice.of(spec, largest, sparse), mean_load(spec, shape.ep, sparse))
            for sparse, layers in work.layer_kinds
        ]
        # The share of a worker's links that stay on its host.
        self._local_share = sum(attention * ffn for attention, ffn in hosts) / (shape.attention * shape.ffn_workers)

    def steady_state(self, sequences: int) -> SteadyState:
        """A layer takes as long as its busiest resource needs for all lanes, or as one lane's round trip."""
        device, mix = self._cluster.attention, Mix.of(self._work, self._cluster.attention, self._shape, sequences)
        lanes, share, planning = mix.lanes, mix.share, sequences * self._cluster.host.sequence
        # A lane's output head blocks the other lanes. On a CPU, so does planning its next step.
        step, longer = lanes * device.kernels.head(mix.places) + (not device.on_gpu) * planning, 0.0
        for layers, held, load in self._kinds:
            merges = not share or self._merges(mix, held, load)
            plain = self._layer(mix, held, load, 0.0, 1 - share, merges)
            mixed = self._layer(mix, held, load, mix.chunk, share, merges) if share else plain._replace(asked=())
            # Those that share a batch wait for the one among them that has a chunk.
            held_up = 1 - (1 - share) ** (self._shape.attention if merges else 1)
            trip = plain.trip + held_up * (mixed.trip - plain.trip)
            busiest = max(map(sum, zip_longest(plain.asked, mixed.asked, fillvalue=0.0)))
            # Where the two bounds are close, lanes sometimes queue, so a layer takes longer than either.
            step += layers * (trip if lanes == 1 and trip > busiest else _smooth_max(trip, busiest))
            longer += layers * max(mixed.trip - trip, 0.0) / max(1 - share, 1e-9)
        plain_step = max(step, planning) - share * longer
        return mix.steady_state(SteadyState(plain_step, {}), SteadyState(plain_step + longer, {}))

    def _layer(self, mix: Mix, held: LayerSlice, load: Load, chunk: float, share: float, merges: bool) -> _Part:
        """For that share of the lanes, whose steps have such a chunk."""
        work, cluster, shape, local_share = self._work, self._cluster, self._shape, self._local_share
        tokens, shards, lanes = mix.places + chunk, shape.ep * shape.tp, share * mix.lanes
        attend = cluster.attention.attend(mix.places, longest_context(work, mix.places, shape.attention), chunk)
        attend = (attend + cluster.attention.layer_gaps(tokens)) * (1 + JITTER * expected_max(shape.attention))
        local_hop, local_byte = cluster.path(remote=False, same_gpu=shape.gpus == 1)
        remote_hop, remote_byte = cluster.path(remote=True, same_gpu=False)
        hop, by_ucx = local_hop if local_share == 1 else remote_hop, 1 - local_share * cluster.shortcut
        all_links = shape.attention * mix.lanes / shape.replicas  # of an FFN worker
        links, launch = share * all_links, hop.launch + cluster.host.policy * all_links

        batches, senders, merged = self._batches(mix, load, chunk, share, merges)
        kernels = mean_batch_seconds(cluster.ffn.kernels, held, load, senders * merged, shards)
        size = merged * load.rows * work.row.reply_bytes
        kernels += (1 - by_ucx) * 2 * senders * size * local_byte
        kernels = (kernels + cluster.ffn.kernels.batch_gaps) * (1 + JITTER * expected_max(shards))
        # A link without a frame has a bell, but no reply.
        active_share = 1 - (1 - min(load.rows, 1.0)) ** tokens
        frame = (1 + active_share) / 2 * ((1 - local_share) * remote_hop.frame + local_share * local_hop.frame)
        wire = size * max((1 - local_share) * remote_byte, (local_share - 1 + by_ucx) * local_byte)
        batch, fan_out, frames = kernels + launch, max(shards, senders), max(lanes * shards, links)
        trip = attend + hop.round_trip + batch + max((fan_out - 1) * frame, 2 * fan_out * wire)
        per_gpu = (shape.attention * lanes * attend + shape.replicas * shards * batches * kernels) / shape.gpus
        eager = cluster.launching(work, mix.places, chunk)
        asked = lanes * attend, batches * batch, frames * frame, frames * wire, per_gpu, lanes * eager
        return _Part(max(trip, eager), asked)

    def _merges(self, mix: Mix, held: LayerSlice, load: Load) -> bool:
        """Whether a frame with a chunk is light enough to join the others' batch."""
        shape, alone = self._shape, mix.places + mix.chunk
        crowd = mix.places * shape.attention * min(mix.lanes / shape.replicas, 1)
        own, usual = (mean_batch_seconds(self._cluster.ffn.kernels, held, load, size, 1) for size in (alone, crowd))
        return alone * load.rows < _BULK_ROWS and own < _BULK_COST * usual

    def _batches(self, mix: Mix, load: Load, chunk: float, share: float, merges: bool) -> tuple[float, float, float]:
        """Those lanes' part of an FFN worker's batches in a layer, the frames in each, and a frame's mean tokens."""
        shape = self._shape
        links, groups = shape.attention * mix.lanes / shape.replicas, math.ceil(mix.lanes / shape.replicas)

        def count(frames: float, tokens: float) -> float:
            """The lanes of one number share their batches."""
            return groups * math.ceil(max(frames * tokens * load.rows / MAX_ROWS, frames / MAX_FRAMES) / groups)

        if merges:
            batches = count(links, tokens := mix.places + mix.share * mix.chunk)
            return share * batches, links / batches, tokens
        # Frames with a chunk then run together only where most have one.
        frames, tokens = share * links, mix.places + chunk
        batches = min(max(count(frames, tokens), bool(chunk) * frames * (1 - share)), frames)
        return batches, frames / batches if frames else 1.0, tokens


def _smooth_max(one: float, other: float) -> float:
    return float((one**_SHARPNESS + other**_SHARPNESS) ** (1 / _SHARPNESS))
