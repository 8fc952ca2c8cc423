"""Random 4-bit matrices of every kind that kernels take."""

import torch

from afmesh.kernels.packed import Packed

# A group, the type of its scale, and what else the matrix has.
KINDS = {
    "mxfp4": (32, torch.uint8, "fp4"),
    "nvfp4": (16, torch.bfloat16, "fp4 factors"),
    "int4": (32, torch.bfloat16, ""),
    "awq": (128, torch.float16, "zeros"),
    "gptq": (64, torch.float32, "zeros order"),
    "fine": (16, torch.float16, "zeros"),
}


def random_packed(kind, n, k, device="cpu"):
    """Its values are near k ** -0.5. Its scales lie far apart, so that one taken from the wrong group shows."""
    group, dtype, has = KINDS[kind]
    with torch.device(device):
        scales = (0.2 + 2 * torch.rand(n, -(-k // group))) * k**-0.5 / 5
        if dtype == torch.uint8:
            scales = scales.log2().round() + 127
        elif "factors" in has:
            scales = (scales * 1000).to(torch.float8_e4m3fn)
        else:
            scales *= 1 - 2 * torch.randint(2, scales.shape)
        return Packed(
            torch.randint(256, (n, k // 2), dtype=torch.uint8),
            scales.to(dtype),
            group,
            "fp4" in has,
            torch.randint(16, scales.shape, dtype=torch.uint8) if "zeros" in has else None,
            (0.5 + torch.rand(n)) / 1000 if "factors" in has else None,
            torch.randperm(k).int() if "order" in has else None,
        )
