"""Streamed text equals the whole text, however characters and stop strings fall across tokens."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from afmesh.models.source import ModelSource
from afmesh.router.detokenizer import Detokenizer, StopStrings
from afmesh.router.text import Tokenizer
from support.checkpoints import VOCAB

seeded = settings(max_examples=300, deadline=None, derandomize=True)


@pytest.fixture(scope="module")
def tokenizer(model):
    return Tokenizer(ModelSource(model))


@seeded
@given(prompt=st.text("aé 混🙂", max_size=5), text=st.text("aeé ж混型🙂\n"), cut=st.integers(0, 200))
def test_only_whole_characters_come_out(tokenizer, prompt, text, cut):
    tokens = tokenizer.encode(text, False)[:cut]
    detokenizer = Detokenizer(tokenizer, tokenizer.encode(prompt, False))
    assert "".join(map(detokenizer.add, tokens)) == tokenizer.decode(tokens).rstrip("\ufffd")


def test_special_and_padding_ids_have_no_text(tokenizer):
    first, *rest = tokenizer.encode("€", False)
    assert "".join(map(Detokenizer(tokenizer, []).add, [first, VOCAB - 1, 0, *rest])) == "€"


@seeded
@given(pieces=st.lists(st.text("ab", max_size=4)), stops=st.lists(st.text("ab", min_size=1, max_size=5), max_size=3))
def test_nothing_of_a_stop_string_leaks(pieces, stops):
    matcher, sent = StopStrings(stops), ""
    for piece in pieces:
        sent += "" if matcher.hit else matcher.add(piece)
    text = expected = "".join(pieces)
    for end in range(len(text), 0, -1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end - max(lengths)]
    assert (sent + matcher.held, matcher.hit) == (expected, expected != text)
