"""A client that must not notice what others do."""

import contextlib
import functools

from support.checkpoints import reference
from support.load import meanwhile

_PROMPT, _COUNT = [11, 22, 33], 8


@functools.cache
def _expected(model):
    return reference(model).greedy(_PROMPT, _COUNT)


@contextlib.contextmanager
def bystander(client, model):
    """Streams all through the block. Afterwards a new request must succeed, and the KV pool must empty."""
    expected = _expected(model)

    def stream(begun, _):
        tokens = []
        for event in client.events(_PROMPT, _COUNT):
            tokens += event["choices"][0]["token_ids"]
            begun.set()
        assert tokens == expected

    with meanwhile(stream):
        yield
    assert client.tokens(_PROMPT, 1) == expected[:1]
    client.wait_idle()
