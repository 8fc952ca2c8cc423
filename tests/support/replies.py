"""Runs text through the reply's parser, and tokens through a grammar."""

import numpy as np

from afmesh.router.internal.events import Delta
from afmesh.router.text.formats import FORMATS
from afmesh.router.text.grammars.reply import build_grammar
from afmesh.router.text.markup import PLAIN_JSON
from afmesh.router.text.replies.parser import ReplyParser
from afmesh.spec.vocabulary import compile_grammar, grammar_error
from support.checkpoints import VOCAB

BY_NAME = {form.name: form for form in (*FORMATS.values(), PLAIN_JSON)}


def parse(markup, text, cuts=()):
    """The reasoning, the content, and each call's name and arguments."""
    parser, delta, named = ReplyParser(markup), Delta(0), []
    for start, end in zip([0, *sorted(cuts)], [*sorted(cuts), None], strict=True):
        parts = parser.feed(text[start:end], last=end is None)
        named += [call.index for call in parts.calls.values() if call.id or call.name]
        parts.add_to(delta)
    assert named == list(range(len(delta.calls)))
    return delta.reasoning, delta.text, [(call.name, call.arguments) for call in delta.calls.values()]


def matcher_of(markup, tokenizer, vocabulary, answer=None):
    markers = {text: token for text, token in tokenizer.markers.items() if token < VOCAB}
    matcher = compile_grammar(vocabulary, build_grammar(answer, markup, markers).expression)
    assert not grammar_error(matcher)
    return matcher


def accepts(matcher, tokens):
    matcher = matcher.deep_copy()
    return matcher.consume_tokens(tokens) and matcher.is_accepting()


def allowed_tokens(matcher):
    return np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little").nonzero()[0].tolist()
