"""What software makes of a data sheet: the shares of its peaks that kernels reach, and the hosts' times."""

from dataclasses import dataclass, replace

from afmesh.planner.hardware.timings import Hop, HostTimes

ROUTER_TOKENS_PER_S = 19_000  # as benchmarks.router measures it
# A request's way in and its first token's way out: what a short prompt took beyond its step, on idle H200s.
REQUEST_SECONDS = 6e-3


@dataclass(frozen=True)
class Software:
    # Of the tensor cores' peak, by the bytes of a weight.
    linear: dict[int, float]
    experts: dict[int, float]
    # Of the 16-bit peak, by the bytes of a value in the cache.
    attention: dict[int, float]
    latent_attention: dict[int, float]
    host: HostTimes
    eager_layer: float  # seconds of a GPU worker's engine thread for each layer of a step that has no graph


# The mean of two H200 hosts, as `make benchmark ARGS="plan constants"` prints them. UCX ran over CUDA IPC there, where
# a loop calls the driver for every frame that it pulls. RDMA is taken to cost the same, which is probably too much.
_UCX = Hop(round_trip=44.6e-6, launch=8.2e-6, frame=24.4e-6, byte=2.1e-12)
_SHORTCUT = Hop(round_trip=10.5e-6, launch=7.4e-6, frame=1.0e-6, byte=4.0e-12)
_HOST = HostTimes(_UCX, _SHORTCUT, policy=0.015e-6, sequence=9.8e-6)
# Read off timings on an H100 or H200, whose tensor cores are alike:
# of Qwen3-30B-A3B's shape in bfloat16 and of Step-3's and DeepSeek-V3's in FP8.
_CURRENT = Software(
    linear={1: 0.36, 2: 0.75},
    experts={1: 0.33, 2: 0.53},
    attention={1: 0.38, 2: 0.55},
    latent_attention={1: 0.5, 2: 0.67},
    host=_HOST,
    eager_layer=0.6e-3,  # an eager step of 32 tokens took 31 ms on 48 layers, whose kernels need 20
)

# What the design allows, by assumption: FP8 kernels reach the shares of the peak that 16-bit ones do. Grouped-query
# attention does not, as Step-3's published throughput would then be overshot by 15%. No host spends time on a frame, so
# any hop costs what the shortcut's does, plus the time of its bytes on the network. Every step is a graph.
_NO_FRAME_COST = replace(_SHORTCUT, frame=0.0)
_TUNED = replace(
    _CURRENT,
    linear=dict.fromkeys((1, 2), _CURRENT.linear[2]),
    experts=dict.fromkeys((1, 2), _CURRENT.experts[2]),
    latent_attention=dict.fromkeys((1, 2), _CURRENT.latent_attention[2]),
    host=replace(_HOST, ucx=_NO_FRAME_COST, shortcut=_NO_FRAME_COST),
    eager_layer=0.0,
)

SOFTWARE = {"current": _CURRENT, "tuned": _TUNED}
