"""The Triton kernels for 4-bit matrices against their twins: on the GPU if there is one, or else interpreted."""

from dataclasses import replace
from itertools import product

import pytest
import torch

from afmesh.kernels.triton import hopper, packed_tiles, strips
from afmesh.kernels.triton.kernels import TritonKernels
from afmesh.kernels.types import PLAIN, ExpertForm, Routed
from afmesh.spec.model import Activation
from support.packed import KINDS, random_packed
from support.twins import DEVICE, ON_GPU, REFERENCE, assert_close, randn

# The interpreter has no products of bfloat16, but float32 takes the same bits apart.
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
_INTERPRETED = [("mxfp4", torch.float32), ("nvfp4", torch.float16), ("int4", torch.float16), ("gptq", torch.float32)]
_TALL = [("mxfp4", torch.bfloat16), ("nvfp4", torch.bfloat16), ("awq", torch.float16)]
_EVERY_HEIGHT = 5, 10, 16, 30, 55, 80, 140, 210, 250, 500
EXPERT_CASES = [
    pytest.param(*case, marks=() if case in _INTERPRETED else pytest.mark.gpu)
    for case in product(KINDS, (torch.float32, torch.float16, torch.bfloat16))
]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_linear(kind, dtype, monkeypatch):
    if dtype == torch.float16:  # as older GPUs have it, which is right on any
        monkeypatch.setattr(strips, "_has_warp_groups", lambda: False)
    kernels = TritonKernels(dtype=dtype)
    weight, bias = random_packed(kind, 70, 272, DEVICE), randn(70, dtype=dtype)
    for rows in (3, 200) if ON_GPU or kind == "mxfp4" else (3,):
        x = randn(rows, 288, dtype=dtype)[:, :272]
        expected = REFERENCE.linear(x.float(), weight, bias.float())
        assert_close(kernels.linear(x, kernels.prepare(weight), bias), expected)


@pytest.mark.parametrize(("kind", "dtype"), EXPERT_CASES, ids=str)
def test_experts(kind, dtype, monkeypatch):
    kernels, form = TritonKernels(dtype=dtype), PLAIN
    if kind == "nvfp4" and dtype == torch.float16:  # the kernel of other GPUs, with its least tile
        fewest = packed_tiles.tile_for(0, torch.empty(0, dtype=dtype))
        monkeypatch.setattr(packed_tiles, "tile_for", lambda *_: fewest)
        monkeypatch.setattr(hopper, "for_packed", lambda *_: None)
    if kind == "mxfp4":
        form = ExpertForm(Activation(1.7, limit=1.0, shift=1.0), randn(3, 160), randn(3, 256))
    gate_up = [random_packed(kind, 160, 256, DEVICE) for _ in range(3)]
    down = [replace(random_packed(kind, 256, 80, DEVICE), order=None) for _ in range(3)]
    for tokens in _EVERY_HEIGHT if ON_GPU and (kind, dtype) in _TALL else (30 if kind == "int4" else 5,):
        chosen = randn(tokens, 3).topk(2).indices.int()
        chosen[1::4, 0] = -1
        routed = Routed(randn(tokens, 256, dtype=dtype), chosen, randn(tokens, 2))
        load, expected_load = torch.zeros((2, 2, 3), dtype=torch.int64, device=DEVICE)
        expected = REFERENCE.experts(routed._replace(hidden=routed.hidden.float()), gate_up, down, expected_load, form)
        actual = kernels.experts(routed, kernels.stack(gate_up), kernels.stack(down), load, form)
        assert_close(actual[chosen >= 0], expected[chosen >= 0])
        assert load.equal(expected_load)
