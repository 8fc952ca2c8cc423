"""Keeps a mesh at work."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

from support.checkpoints import random_prompts


@contextlib.contextmanager
def under_load(client, streams, tokens=400):
    """Streams decode all through the block, and none may fail."""
    begun, done = threading.Event(), threading.Event()

    def stream():
        while not done.is_set():
            for event in client.events(random_prompts(*[6] * streams), tokens, temperature=1):
                assert "error" not in event, event
                begun.set()
                if done.is_set():
                    break

    with ThreadPoolExecutor(1) as pool:
        streaming = pool.submit(stream)
        streaming.add_done_callback(lambda _: begun.set())
        begun.wait()
        try:
            yield
        finally:
            done.set()
        streaming.result()
    client.wait_idle()
