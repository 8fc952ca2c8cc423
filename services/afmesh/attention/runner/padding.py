"""The shapes that a lane has graphs for, and which of them a step is padded to."""

from afmesh.attention.runner.inputs import Shape
from afmesh.spec.sizes import MAX_GRAPH_SEQUENCES, MAX_GRAPH_TOKENS

_SEQUENCES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 128, 160, 192, 256, 384, MAX_GRAPH_SEQUENCES)
# With prompts. Padding reaches no expert, so these can be further apart.
_MIXED_SEQUENCES = (8, 80)
_TOKENS = (32, 64, 128, 288, 512, 768, 1152, 1536, MAX_GRAPH_TOKENS)
_MOST_PREFILLS = 32


def _up_to(sizes: tuple[int, ...], most: int) -> list[int]:
    return sorted({min(size, most) for size in sizes})


def graph_shapes(tokens: int, sequences: int) -> list[Shape]:
    """The smallest first. Each number of sequences has a shape of decodes alone, which the sampler's graphs rely on."""
    shapes = [Shape.of_decodes(size) for size in _up_to(_SEQUENCES, sequences)]
    seats = _up_to((*_MIXED_SEQUENCES, MAX_GRAPH_SEQUENCES), sequences)
    for size in _up_to(_TOKENS, tokens) if tokens > 1 else ():
        for own in seats[: 1 + sum(fewer < size - 1 for fewer in seats)]:
            shapes.append(Shape(size, own, min(own - 1, size - 2), min(own, size // 2, _MOST_PREFILLS)))
    return shapes


def padded(step: Shape, shapes: list[Shape]) -> Shape | None:
    """The first that has room for the step."""
    alike = (shape for shape in shapes if bool(shape.prefills) == bool(step.prefills))
    return next((shape for shape in alike if all(map(int.__le__, step, shape))), None)
