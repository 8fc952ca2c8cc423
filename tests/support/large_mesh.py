"""Made-up measurements of a mesh too large to start, for the router's own code to report on."""

import time

import numpy as np

from afmesh.membership.client import Membership
from afmesh.router.observe.load import WINDOW_SECONDS, Window
from afmesh.router.observe.status import Status
from afmesh.router.observe.timeline import timeline
from afmesh.runtime.config import AccessConfig
from afmesh.spec.families import read_spec
from afmesh.transport.merging import library
from afmesh.v1.monitor_pb2 import LinkInUse, Measurements, PastFrames, PastStep
from afmesh.v1.registry_pb2 import Member, MeshConfig, MeshView
from support.placements import CONFIG

ATTENTION, SHARDS, EXPERTS, LAYERS, LANES = 64, 16, 256, 60, 2
LAYER_SECONDS, TOKENS = 0.0008, 64
SLOW = "attention-00002a"  # computes for twice as long as the others
_STEP_SECONDS = LAYERS * LAYER_SECONDS
_SPEC = read_spec(CONFIG | {"num_hidden_layers": LAYERS, "num_experts": EXPERTS, "mlp_only_layers": []})
HOT = 41, 200  # a layer, and its expert
SENDERS = [f"attention-{index:06x}" for index in range(ATTENTION)]
HOLDERS = [f"ffn-{index:06x}" for index in range(SHARDS)]


def membership():
    config = MeshConfig(
        served_model_name="large", attention=ATTENTION, ffn_replicas=1, ffn_ep=SHARDS, ffn_tp=1, ffn_pp=1
    )
    own = [{"id": "registry-0", "role": "registry"}, {"id": "router-0", "role": "router"}]
    own += [{"id": id, "role": "attention", "microbatches": LANES} for id in SENDERS]
    own += [{"id": id, "role": "ffn", "shard": shard} for shard, id in enumerate(HOLDERS)]
    members = [
        Member(state="ready", placement=1, host=f"node{n // 8}", pid=100 + n, **fields) for n, fields in enumerate(own)
    ]
    mesh = Membership("", AccessConfig(), config, _SPEC)
    mesh.view = MeshView(config=config, members=members)
    return mesh


def _attention(id, now):
    steps = now / _STEP_SECONDS * LANES
    totals = {"steps": steps, "tokens": TOKENS * steps, "prompt_tokens": 0, "output_tokens": TOKENS * steps}
    totals |= {"busy_seconds": now * (0.9 if id == SLOW else 0.45), "step_seconds": LANES * now}
    gauges = {"requests_running": LANES * TOKENS, "requests_waiting": 0, "kv_pages": 100, "kv_pages_used": 60}
    values = {f"attention_{name}_total": value for name, value in totals.items()}
    last = int(now / _STEP_SECONDS)
    return Measurements(
        values=values | {f"attention_{name}": value for name, value in gauges.items()},
        links=[
            LinkInUse(microbatch=lane, shard=shard, peer=peer, transport="UCX (rc_mlx5)")
            for lane in range(LANES)
            for shard, peer in enumerate(HOLDERS)
        ],
        steps=[
            PastStep(microbatch=lane, step=n, tokens=TOKENS, began=n * _STEP_SECONDS, ended=(n + 1) * _STEP_SECONDS)
            for lane in range(LANES)
            for n in range(last - 8, last)
        ],
    )


def _ffn(shard, now):
    """Each batch merges one lane of every sender."""
    apart, frames = LAYER_SECONDS / LANES, PastFrames()
    batches = int(now / apart)
    for batch in range(batches - library.FRAMES_KEPT // ATTENTION, batches):
        step, layer = divmod(batch // LANES, LAYERS)
        began = batch * apart
        alike = {"microbatch": batch % LANES, "step": step, "layer": layer, "rows": 26}
        alike |= {"arrived": began - 0.2 * apart, "began": began, "ended": began + 0.75 * apart}
        frames.MergeFrom(PastFrames(sender=SENDERS, **{name: [value] * ATTENTION for name, value in alike.items()}))
    totals = {"batches": batches, "frames": ATTENTION * batches, "tokens": 26 * ATTENTION * batches}
    totals |= {"busy_seconds": 0.75 * now, "queue_seconds": 0.2 * ATTENTION * now, "wire_seconds": 5 * now}
    held = range(shard * EXPERTS // SHARDS, (shard + 1) * EXPERTS // SHARDS)
    load = np.zeros((LAYERS, EXPERTS), np.int64)
    load[:, held] = 100 + (37 * np.array(held) + 11 * np.arange(LAYERS)[:, None]) % 70
    load[HOT] *= 5
    return Measurements(
        values={f"ffn_{name}_total": value for name, value in totals.items()},
        frames=frames,
        expert_load=(batches * load).tobytes(),
    )


def survey(now):
    """After `now` seconds of steady decode."""
    found = {id: _attention(id, now) for id in SENDERS} | {id: _ffn(n, now) for n, id in enumerate(HOLDERS)}
    epoch = time.time() - now
    for own in found.values():
        own.now, own.epoch = now, epoch
    return found


def reporter():
    """A function that gives what /ui/state would, from surveys that were made beforehand."""
    status, window = Status(membership(), lambda: ""), Window()
    for now in (100.03, 100.03 + WINDOW_SECONDS):
        window.add(now, found := survey(now))
    return lambda first=0: status.summarize(window, found) | {"timeline": timeline(found, False, SENDERS, first)}
