"""Which graph a step is padded to."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from afmesh.attention.runner.inputs import Shape
from afmesh.attention.runner.padding import graph_shapes, padded


@settings(derandomize=True, max_examples=300)
@given(st.integers(1, 2048), st.integers(1, 512), st.data())
def test_every_step_within_the_limits_has_a_graph(tokens, sequences, data):
    sequences = min(sequences, tokens)
    prefills = data.draw(st.integers(0, min(sequences, tokens // 2, 32)))
    decodes = data.draw(st.integers(not prefills, min(sequences - prefills, tokens - 2 * prefills)))
    size = data.draw(st.integers(decodes + 2 * prefills, tokens)) if prefills else decodes
    shapes, step = graph_shapes(tokens, sequences), Shape(size, decodes + prefills, decodes, prefills)
    graph = padded(step, shapes)
    assert all(own <= room for own, room in zip(step, graph, strict=True))
    assert graph.decodes <= graph.tokens <= min(tokens, max(32, 2.25 * size))
    assert Shape.of_decodes(graph.sequences) in shapes  # for the sampler's graph
    assert len(shapes) == len(set(shapes)) < 45


@pytest.mark.parametrize("step", [Shape(2049, 1, 0, 1), Shape(513, 513, 513, 0), Shape(66, 33, 0, 33)])
def test_a_step_past_them_has_none(step):
    assert padded(step, graph_shapes(8192, 4096)) is None


def test_decode_never_takes_a_graph_for_prompts():
    assert padded(Shape.of_decodes(5), graph_shapes(2048, 256)) == Shape.of_decodes(8)
