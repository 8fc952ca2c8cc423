"""A long text has the same tokens piece by piece as whole, and one that cannot fit is not read to its end."""

import math
import random
from pydoc_data.topics import topics

import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from afmesh.router.text.pieces import PIECE, encode_in_pieces

PROSE = topics["specialnames"][:12000]
LLAMA = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
SPLITTERS = {
    "GPT-2": pre_tokenizers.ByteLevel(add_prefix_space=False),
    "Llama 3": pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(LLAMA), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    ),
    "SentencePiece": pre_tokenizers.Metaspace(prepend_scheme="first", split=False),
}
RUNS = ["x", " ", "\n", " \n", "7", "123456789 ", "=", "混合", "🙂", "e\u0301", "<|end|>"]
LENGTH = 2 * PIECE + 1001


@pytest.fixture(scope="module", params=SPLITTERS)
def encode(request):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.NFC(), SPLITTERS[request.param]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=1500, special_tokens=["<|end|>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([*PROSE.splitlines(), *(run * 32 for run in RUNS * 20)], trainer)
    return lambda text: tokenizer.encode_batch_fast([text])[0].ids


def test_the_tokens_are_those_of_the_whole(encode):
    chance = random.Random(0)
    mixed = "".join(chance.choice(RUNS) * chance.choice([1, 3, 50, 3000]) + PROSE[:at] for at in range(100))
    for text in (PROSE * 6, mixed, "a\n" + " " * LENGTH + "\nb", *("a" + run * (LENGTH // len(run)) for run in RUNS)):
        assert list(encode_in_pieces(encode, text, math.inf)) == encode(text), repr(text[:20])


@pytest.mark.parametrize("unit", [PROSE, "x", "7", "混合"], ids=lambda unit: ascii(unit[:5]))
def test_a_text_that_cannot_fit_costs_about_as_much_as_one_that_just_does(encode, unit):
    def lengths_read(text):
        pieces = []
        tokens = encode_in_pieces(lambda piece: pieces.append(piece) or encode(piece), text, context)
        return tokens, [len(piece.removesuffix("\n")) for piece in pieces]  # one that ends in blanks may be given that

    fitting = unit * (3 * PIECE // len(unit))
    context = len(encode(fitting))
    (tokens, needed), (refused, read) = lengths_read(fitting), lengths_read(fitting * 100)
    assert (len(tokens), refused) == (context, None)
    assert sum(read) < 2 * sum(needed)
    assert max(read) == PIECE
