"""`afmesh status`: a running mesh's members, links and load, and what holds it back."""

import asyncio
import json
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from rich.table import Table

from afmesh.cli.terminal import open_console, plain, table_of
from afmesh.client.config import StatusConfig
from afmesh.client.http import ServerError, Unreachable, fetch_status

Json = dict[str, Any]

_COLOURS = {
    "unavailable": "red", "unreachable": "red", "degraded": "yellow", "straggler": "yellow", "measuring": "cyan",
    "bottleneck": "cyan", "idle": "green",
}  # fmt: skip
_MOST_LINKS = 32  # pairs of workers that are listed one by one
_LOAD_COLUMNS = {
    "attention": {
        "busy": "{busy:.0%}",
        "prompt tokens/s": "{prompt_tokens_per_s:,.0f}",
        "output tokens/s": "{output_tokens_per_s:,.0f}",
        "step ms": "{step_ms:.1f}",
        "running": "{running}",
        "waiting": "{waiting}",
        "KV used": "{kv_used:.0%}",
    },
    "ffn": {
        "busy": "{busy:.0%}",
        "frames/batch": "{frames_per_batch:.2f}",
        "tokens/batch": "{tokens_per_batch:.0f}",
        "batch ms": "{batch_ms:.2f}",
        "queue ms": "{queue_ms:.2f}",
        "wire ms": "{wire_ms:.2f}",
    },
}


def _moment(epoch: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(epoch))


def _state(member: Json) -> str:
    return f"unreachable since {_moment(since)}" if (since := member["unreachable_since"]) else str(member["state"])


def _links(links: list[Json]) -> Table:
    lanes = defaultdict(list)
    for link in links:
        lanes[link["attention"], link["ffn"], link["transport"]].append(str(link["microbatch"]))
    if len(lanes) > _MOST_LINKS:
        counts = Counter((link["ffn"], link["transport"]) for link in links)
        return table_of(("links to", "transport", "links"), ((*key, count) for key, count in counts.items()))
    return table_of(("link from", "to", "transport", "microbatches"), ((*k, ", ".join(v)) for k, v in lanes.items()))


def _shards(report: Json) -> Table:
    shares = report["balance"]["shares"] if report["balance"] else []
    sets = (
        {own["shard"]: own["set"] for own in report["placement"]["shards"]} if len(shares) > 1 and any(shares) else {}
    )
    rows = (
        (
            own["shard"],
            own["holds"],
            ", ".join(own["workers"]) or "none",
            *([f"{shares[sets[own['shard']]]:.0%}"] if sets else []),
        )
        for own in report["shards"]
    )
    return table_of(("shard", "holds", "workers", *["share of rows"] * bool(sets)), rows)


def _experts(report: Json) -> Iterable[str]:
    placement, balance = report["placement"], report["balance"]
    if placement and placement["layers_left"]:
        waiting = f", waiting for {placement['waiting_for']}" * bool(placement["waiting_for"])
        ep, left = placement["sizes"]["ffn_ep"], placement["layers_left"]
        yield f"Resizing to --ffn-ep {ep}: {left} layers are left{waiting}."
    if balance and balance["hottest"]:
        if len(balance["shares"]) > 1:
            number, imbalance = placement["number"], balance["imbalance"]
            yield f"Placement {number}: a layer's busiest shard has {imbalance:.2f} times the mean."
        yield "Hottest: layer {layer}, expert {expert}, with {times_mean:.1f} times its layer's mean.".format(
            **balance["hottest"][0]
        )


def _tables(report: Json) -> Iterable[Table]:
    members = report["members"]
    yield table_of(
        ("member", "state", "host", "pid", "address", "device"),
        ((m["id"], _state(m), m["host"], m["pid"], m["address"], m.get("device", "")[:12]) for m in members),
    )
    yield _shards(report)
    yield _links(report["links"])
    for role, columns in _LOAD_COLUMNS.items():
        loads = {member["id"]: member["load"] for member in members if member["role"] == role and member["load"]}
        rows = ((worker, *(cell.format(**load) for cell in columns.values())) for worker, load in loads.items())
        yield table_of((f"last {report['window_s']} s", *columns), rows, "right")


def main(config: StatusConfig, as_json: bool) -> int:
    """Returns 0 if the mesh can serve."""
    try:
        report = asyncio.run(fetch_status(config))
    except ServerError as error:
        print(plain(f"error: {error}"), file=sys.stderr)
        if isinstance(error, Unreachable):
            print(f"The router is unreachable, since {_moment(error.since)} or earlier.", file=sys.stderr)
        return 1
    verdict = report["verdict"]
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        console = open_console()
        console.print(plain(report["model"], "bold"), end="\n\n")
        for table in _tables(report):
            if table.row_count:
                console.print(table, "")
        for line in _experts(report):
            console.print(plain(line), soft_wrap=True)
        for what in report["missing"]:
            console.print(plain(f"Missing: {what}", "yellow"))
        for own in (*reversed(report["also"]), verdict):
            since = f"Since {_moment(own['since'])}." if own["since"] else ""
            line = " ".join(filter(None, (own["text"], since, own["evidence"])))
            console.print(plain(line, f"bold {_COLOURS[own['kind']]}" if own is verdict else ""), soft_wrap=True)
    return int(verdict["kind"] == "unavailable")
