"""What moving experts gains and costs: the balance of four shards, and the pauses of a resizing.

make benchmark ARGS="placement [real] [skew] [resizing] [--device cpu]"

`real` is the default model's own routing. Balance is taken on other prompts than those that it was balanced on.
"""

import argparse
import asyncio
import itertools
import json
import re
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch

from afmesh.membership.survey import imbalance, survey
from afmesh.runtime.config import AccessConfig
from afmesh.v1.monitor_pb2 import MeasureRequest
from afmesh.v1.registry_pb2 import Member
from benchmarks.cpu import GRANITE
from benchmarks.load import row
from benchmarks.witnesses import Witnesses
from support.checkpoints import alter_weights, random_prompts, save_checkpoint
from support.faults import SMALL
from support.mesh import Process, serve, wait_until

TEXTS = {
    "prose": " ".join(word for text in topics.values() for word in text.split() if word.strip(".,;").isalpha()),
    "code": "".join(path.read_text() for path in sorted(Path(asyncio.__file__).parent.glob("*.py"))),
}
STREAMS, PROMPT, OUTPUT = 16, 64, 64
STEPS = 250  # between two decisions: a little under four rounds of those streams
BALANCED = "--ffn-ep", 4, "--no-enable-prefix-caching", "--enable-eplb", "--eplb-config", json.dumps(
    {"window_size": STEPS, "step_interval": STEPS, "log_balancedness": True}
)  # fmt: skip
DECISION = r"(?:moving or copying (\d+) experts|no expert moves)"


def run(client, prompts):
    with ThreadPoolExecutor(STREAMS) as pool:
        list(pool.map(lambda prompt: client.tokens(prompt, OUTPUT, temperature=0.8, seed=prompt[-1]), prompts))


def placement(client):
    return client.http.get("/mesh").json()["placement"]


def measure(client, prompts):
    """The imbalance, a step's time, and the busiest FFN worker's part of that."""
    table, experts = placement(client), len(client.http.get("/mesh?experts=true").json()["experts"]["tokens"][0])
    members = [Member(id=own["id"], role="ffn", address=own["address"]) for own in client.members("ffn")]

    def counters():
        answers = asyncio.run(survey(members, AccessConfig(), MeasureRequest(experts=True))).values()
        rows = [np.frombuffer(own.expert_load, "<i8").reshape(-1, experts).sum(1) for own in answers]
        return np.array(rows), np.array([own.values["ffn_busy_seconds_total"] for own in answers]), client.metrics()

    before = counters()
    run(client, prompts)
    rows, busy, metrics = (now - then for now, then in zip(counters(), before, strict=True))
    assert placement(client)["number"] == table["number"], "experts moved meanwhile"
    seconds = metrics["attention_step_seconds_total"], busy.max()
    return f"{imbalance(rows):.2f}", *(f"{1000 * own / metrics['attention_steps_total']:.1f}" for own in seconds)


def until_decided(client, rounds):
    """Goes on to the registry's next decision, and waits for its moves. Returns how many there were."""
    earlier = len(re.findall(DECISION, client.process.log))
    while len(decisions := re.findall(DECISION, client.process.log)) == earlier:
        run(client, next(rounds))
        time.sleep(1)
    moves = sum(map(bool, decisions))
    wait_until(lambda: client.process.log.count("every worker is on placement") == moves, "the experts to move", 600)
    return int(decisions[-1] or 0)


def balance(client, name, prompts):
    """The first prompts are kept for measuring."""
    kept, rounds = prompts[:STREAMS], (prompts[at : at + STREAMS] for at in itertools.count(STREAMS, STREAMS))
    run(client, kept[:1])
    before = measure(client, kept)
    moved = [until_decided(client, rounds) for _ in range(2)]
    row(name, *(f"{old} to {new}" for old, new in zip(before, measure(client, kept), strict=True)), str(moved))


def real(device):
    for name, text in TEXTS.items():
        with serve(GRANITE, *BALANCED, device=device) as client:
            starts = np.random.default_rng(0).integers(len(text) - 999, size=12 * STREAMS)
            tokens = (client.http.post("/tokenize", json={"prompt": text[at : at + 999]}).json() for at in starts)
            balance(client, name, [own["tokens"][1 : 1 + PROMPT] for own in tokens])


def skew(device):
    """The first shard's 8 of 32 experts are chosen far more often than the others."""
    sizes = {"hidden_size": 512, "moe_intermediate_size": 1024, "n_routed_experts": 32, "n_group": 1, "topk_group": 1}
    with tempfile.TemporaryDirectory() as folder:
        model = save_checkpoint("glm4.5", folder, **sizes, first_k_dense_replace=0, initializer_range=0.03)
        for layer in range(3):
            name = f"model.layers.{layer}.mlp.gate.e_score_correction_bias"
            alter_weights(model, name, lambda bias: bias.copy_(0.3 * (torch.arange(32) < 8)))
        with serve(model, *BALANCED, device=device) as client:
            balance(client, "skew", random_prompts(*[PROMPT] * 12 * STREAMS))


def resizing(device):
    with (
        tempfile.TemporaryDirectory() as folder,
        serve(
            model := save_checkpoint("qwen", folder), "--ffn-ep", 2, "--dtype", "float32", *SMALL, device=device
        ) as client,
    ):
        witnesses, periods = Witnesses(client, model, seed=0), []
        with witnesses.at_work():
            for ep in (None, 3, 1, 2) * 3:
                began = time.monotonic()
                if ep is None:
                    time.sleep(5)
                else:
                    with Process("scale", "--url", client.url, "--ffn-ep", ep) as command:
                        assert command.wait(600) == 0, command.log
                periods.append((f"to --ffn-ep {ep}" if ep else "nothing happens", began, time.monotonic()))
        print(f"\n{witnesses}; steps run again: {client.metrics()['attention_retried_steps_total']:.0f}")
    row("While", "Took, s", "Longest pause, s")
    for name, began, ended in periods:
        row(name, f"{ended - began:.1f}", f"{witnesses.longest_pause(began, ended):.2f}")
    assert not witnesses.wrong


def main():
    parts = {part.__name__: part for part in (real, skew, resizing)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="|".join(parts))
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    row("Load", "Busiest shard's rows over the mean", "Step, ms", "Busiest FFN worker, ms a step", "Experts moved")
    for name in arguments.parts or parts:
        parts[name](arguments.device)


if __name__ == "__main__":
    main()
