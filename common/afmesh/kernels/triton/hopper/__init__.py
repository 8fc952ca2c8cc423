"""Kernels for Hopper, in Gluon, where a kernel orders its own copies and matrix instructions.

Each takes the arguments of a Triton kernel that serves all other shapes and GPUs.
"""

from torch import Tensor

from afmesh.kernels.triton import packed_tiles
from afmesh.kernels.triton.chaining import chained
from afmesh.kernels.triton.contexts import Context, Sizes
from afmesh.kernels.triton.gpu import GPU
from afmesh.kernels.triton.tiles import Tile


def for_attention(q: Tensor, context: Context, own: Sizes) -> tuple[chained, Tile] | None:
    """A tile's warps are those of one group: the kernel adds the others."""
    if GPU.generation != 9 or q.element_size() != 2:
        return None
    from afmesh.kernels.triton.hopper import prompts, wide

    widths, latent = (own.dim, own.more, own.value_dim), context.values is None
    if widths == (512, 64, 512) if latent else (own.decode and own.group == 64 and widths == (256, 0, 256)):
        return wide.attend, Tile(64, 64, 1, 4, 1)
    if own.decode or latent or context.keys.element_size() != 2:
        return None
    columns = {(64, 0, 64): 128, (128, 0, 128): 128, (128, 64, 128): 128, (256, 0, 256): 64}.get(widths)
    return (prompts.attend, Tile(128, columns, 0, 4, 1)) if columns else None


def for_packed(pairs: int, experts: int, x: Tensor) -> tuple[chained, Tile] | None:
    if GPU.generation != 9 or x.element_size() != 2:
        return None
    from afmesh.kernels.triton.hopper import packed

    return packed.project, packed_tiles.hopper_tile(pairs, experts)
