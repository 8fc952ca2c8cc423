"""A client that must not notice what others do."""

import contextlib
import functools
import threading
from concurrent.futures import ThreadPoolExecutor

from support.checkpoints import reference

_PROMPT, _COUNT = [11, 22, 33], 8


@functools.cache
def _expected(model):
    return reference(model).greedy(_PROMPT, _COUNT)


@contextlib.contextmanager
def bystander(client, model):
    """Streams all through the block. Afterwards a new request must succeed, and the KV pool must empty."""
    expected, begun, done = _expected(model), threading.Event(), threading.Event()

    def stream():
        while not done.is_set():
            tokens = []
            for event in client.events(_PROMPT, _COUNT):
                tokens += event["choices"][0]["token_ids"]
                begun.set()
            assert tokens == expected

    with ThreadPoolExecutor(1) as pool:
        streaming = pool.submit(stream)
        streaming.add_done_callback(lambda _: begun.set())
        begun.wait()
        try:
            yield
        finally:
            done.set()
        streaming.result()
    assert client.tokens(_PROMPT, 1) == expected[:1]
    client.wait_idle()
