"""Compiles the kernels that hold tiles in shared memory for a GPU that is not here, on published models' shapes.

`python -m support.offline GPU` prints the bytes that each needs, as JSON. It takes a process of its own.
"""

import json
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from afmesh.kernels import fp8
from afmesh.kernels.triton import gpu
from afmesh.kernels.types import PagedBatch, Routed
from support.packed import random_packed
from support.paging import paged_batch

# The compute capability, and the KiB of shared memory that a block may have, from CUDA's programming guide.
GPUS = {"A100": (80, 163), "L40S": (89, 99), "H100": (90, 227), "B200": (100, 227), "RTX5090": (120, 99)}
# Query heads, KV heads, a key's width, and a value's.
HEADS = {"Qwen3": (32, 4, 128, 128), "gpt-oss": (64, 8, 64, 64), "Step-3": (64, 1, 256, 256)}
HEADS |= {"Gemma 4": (16, 2, 512, 512), "DeepSeek": (128, 1, 576, 512)}

empty = partial(torch.empty, dtype=torch.bfloat16)


def pretend(name):
    """Call it before any kernel is imported. Returns a list that gains each kernel in place of its launch."""
    (capability, shared), compiled, run = GPUS[name], [], triton.JITFunction.run
    gpu.GPU = gpu.Gpu(capability // 10, 132, shared << 10)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
        )
    )
    triton.JITFunction.run = lambda self, *args, warmup, **more: compiled.append(run(self, *args, warmup=True, **more))
    return compiled


def attend(kernels, heads, kv_heads, width, value, dtype):
    batch, slots = paged_batch([(40, 1)] * 140 + [(40, 30)])
    cache = empty((1 + (width == value), kv_heads, slots, width), dtype=dtype)
    kernels.attend(empty(len(batch.slots), heads, width), cache, batch, 1.0, value)


def expanded(kernels, dim, value):
    keys, batch = (empty(16, 40, dim + value), empty(40, 576)[:, 512:]), PagedBatch.of_prompt(30, 40, "cpu")
    kernels.attend_expanded(empty(30, 16, dim + 64), *keys, batch, 1.0, empty(30, 16, value))


def experts(kernels, rows, narrow):
    routed = Routed(empty(rows, 2048), empty(rows, 8, dtype=torch.int32), empty(rows, 8, dtype=torch.float32))
    matrices = [torch.zeros(shape, dtype=torch.bfloat16) for shape in ((1536, 2048), (2048, 768))]
    stacks = [kernels.stack([fp8.quantize(own) if narrow else own] * 8) for own in matrices]
    kernels.experts(routed, *stacks, empty(2, 8, dtype=torch.int64))


def packed_experts(kernels, rows, kind):
    routed = Routed(empty(rows, 256), empty(rows, 8, dtype=torch.int32), empty(rows, 8, dtype=torch.float32))
    stacks = [kernels.stack([random_packed(kind, *shape)] * 8) for shape in ((512, 256), (256, 256))]
    kernels.experts(routed, *stacks, empty(2, 8, dtype=torch.int64))


def linear(kernels, rows):
    kernels.linear(empty(rows, 2048), fp8.quantize(torch.zeros(1024, 2048)))


def delta(kernels):
    batch = replace(paged_batch([(40, 30)])[0], states=empty(1, 2, dtype=torch.int32))
    floats = partial(empty, dtype=torch.float32)
    kernels.delta_rule(empty(30, 8192), empty(30, 64), floats(2, 32), floats(2, 32, 128, 128), batch)


def indexer(kernels):
    batch, slots = paged_batch([(40, 1)])
    kernels.pick_tokens(empty(1, 64, 128), empty(1, 64), empty(1, 1, slots, 128), batch, 2048, 4096)


def cases(has_fp8):
    for narrow in range(1 + has_fp8):
        for name, shape in HEADS.items():
            yield f"attention, {name}" + ", FP8" * narrow, attend, *shape, fp8.DTYPE if narrow else torch.bfloat16
        for rows in (2, 16, 40, 64, 256, 1024):
            yield f"experts, {rows} rows" + ", FP8" * narrow, experts, rows, narrow
    for rows in (16, 128, 512) * has_fp8:
        yield f"projection, {rows} rows, FP8", linear, rows
    for rows, kind in ((1, "mxfp4"), (4, "awq"), (16, "nvfp4"), (32, "int4"), (256, "fine")):
        yield f"experts, {rows} rows, 4 bits", packed_experts, rows, kind
    yield "attention, DeepSeek, expanded", expanded, 128, 128
    yield "attention, GLM, expanded", expanded, 192, 256
    yield "delta rule", delta
    yield "indexer", indexer


def main(name, only=""):
    compiled, needs = pretend(name), {}
    from afmesh.kernels.triton.kernels import TritonKernels

    for case, run, *arguments in cases(has_fp8=GPUS[name][0] >= 89):
        if only in case:
            run(TritonKernels(), *arguments)
            needs[case] = max(kernel.metadata.shared for kernel in compiled)
            compiled.clear()
    print(json.dumps(needs))


if __name__ == "__main__":
    main(*sys.argv[1:])
