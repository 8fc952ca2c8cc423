"""Puts load on a mesh, and prints rows of results."""

import asyncio
import time

from afmesh.bench.config import BenchConfig
from afmesh.bench.load import run_load
from afmesh.bench.report import summarize


def bench(client, **settings):
    report = summarize(asyncio.run(run_load(BenchConfig(client.url, timeout=60, **settings))))
    assert not report["errors"], report["errors"]
    return report


def counters_during(client, running, first, last):
    """How the metrics change between the `first` and the `last` token that a load, just started, puts through."""
    start = client.metrics()["attention_tokens_total"]

    def at(tokens):
        while True:
            time.sleep(0.25)
            now = client.metrics()
            assert not running.done(), f"the load ended too soon: {running.result()}"
            if now["attention_tokens_total"] - start >= tokens:
                now["seconds"] = time.monotonic()
                return now

    before = at(first)
    return at(last) - before


def cpu_seconds(*processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)
