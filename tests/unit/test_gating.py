"""A layer's router."""

import torch

from afmesh.kernels.reference import Kernels
from afmesh.kernels.rows import routed_buffers
from afmesh.models.gating import Router
from afmesh.models.weights import Checkpoint
from afmesh.spec.rows import RowFormat
from afmesh.spec.source import ModelSource


def test_a_router_that_is_stored_in_float32_chooses_alike_in_bfloat16(checkpoint):
    source, cpu, chosen = ModelSource(checkpoint("minimax-m2")), torch.device("cpu"), []
    spec, hidden = source.spec(), torch.randn(2000, 96, generator=torch.Generator().manual_seed(0)).bfloat16()
    for dtype in ("float32", "bfloat16"):
        router = Router(spec, 0, Checkpoint(source, getattr(torch, dtype), cpu), Kernels())
        routed = routed_buffers(RowFormat.of(spec, dtype), len(hidden), cpu)
        routed.hidden.copy_(hidden)
        router.choose(routed, torch.tensor([len(hidden)]))
        chosen.append(routed.experts.tolist())
    assert chosen[0] == chosen[1]
