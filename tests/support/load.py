"""Keeps a mesh at work."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

from support.checkpoints import random_prompts


@contextlib.contextmanager
def meanwhile(stream):
    """Calls `stream(begun, done)` over and over. The block starts once that sets `begun`, and fails if it does."""
    begun, done = threading.Event(), threading.Event()

    def repeat():
        while not done.is_set():
            stream(begun, done)

    with ThreadPoolExecutor(1) as pool:
        streaming = pool.submit(repeat)
        streaming.add_done_callback(lambda _: begun.set())
        begun.wait()
        try:
            yield
        finally:
            done.set()
        streaming.result()


@contextlib.contextmanager
def under_load(client, streams, tokens=400):
    """Streams decode all through the block, and none may fail."""

    def stream(begun, done):
        for event in client.events(random_prompts(*[6] * streams), tokens, temperature=1):
            assert "error" not in event, event
            begun.set()
            if done.is_set():
                break

    with meanwhile(stream):
        yield
    client.wait_idle()
