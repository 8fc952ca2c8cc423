"""Prints a plan for people."""

from typing import Any

from afmesh.cli.terminal import open_console, plain, table_of
from afmesh.planner.prediction.predictor import Predictor

_WIDE_COLUMNS = 118
_BETWEEN_TOKENS = "ms a\ntoken"
_LIMITS = {
    "attention": "attention",
    "ffn": "FFN",
    "network": "network",
    "host": "host CPU",
    "round_trip": "round trip",
    "kv_memory": "KV memory",
    "microbatch_size": "batch size",
    "cpu_bandwidth": "CPU bandwidth",
    "cpu_arithmetic": "CPU arithmetic",
    "gpu": "FFN on the GPU",
}
_SOFTWARE = {"tuned": "software that is tuned to what the design allows", "current": "afmesh as it was last measured"}
_COLOURS = {"split": "green", "colocated": "yellow", "nothing_fits": "red"}


def _rate(row: dict[str, Any]) -> str:
    return f"{row['tokens_per_s_per_gpu']:,.{0 if row['tokens_per_s_per_gpu'] >= 100 else 1}f}"


def _cells(row: dict[str, Any], wide: bool, tuned: bool) -> dict[str, object]:
    """By their headings."""
    cost, current = row["dollars_per_million_tokens"], row["current"]
    limit = row["beside_cpu"]["ffn_limit"] if row["limit"] == "ffn" and row.get("beside_cpu") else row["limit"]
    cells = {
        "layout": row["layout"] if wide else row["layout"].replace(" attention + ", "A+").replace(" FFN", "F"),
        "micro-\nbatches": row["microbatches"],
        "seqs a\nworker": row["max_num_seqs"],
        _BETWEEN_TOKENS: f"{row['step_ms']:,.1f}",
        "first\ntoken": row["ttft_ms"] and f"{row['ttft_ms']:,.0f}",
        "tokens/s\na GPU": _rate(row),
        "$/M\ntokens": "-" if cost is None else f"{cost:,.3f}",
        "prefill\nA / FFN": "{attention:.0%} / {ffn:.0%}".format(**row["prefill"]) if row["ttft_ms"] and wide else None,
        "limit": _LIMITS[limit],
    }
    if tuned:
        cells["afmesh\ntoday"] = f"{_rate(current)}{' at ' if wide else '/'}{current['step_ms']:,.{wide:d}f} ms"
    return {heading: cell for heading, cell in cells.items() if cell is not None}


def _question(predictor: Predictor) -> list[str]:
    work, cluster = predictor.work, predictor.cluster
    kinds = " and ".join(dict.fromkeys((cluster.attention.name, cluster.ffn.name)))
    basis = f"data sheets, with {_SOFTWARE[predictor.config.software]}"
    if cluster.calibrated:
        other = f", and for the FFN from {basis}" if cluster.mixed else ""
        basis = f"a calibration whose hop was by {cluster.calibrated}{other}"
    config, cached = predictor.config, f" after {work.cached_prefix:,} cached" * bool(work.cached_prefix)
    requests = f"{work.prompt:,} tokens in{cached} and {work.output:,} out" if work.prompt else "Decode alone"
    weights = work.spec.quantization.name or work.dtype
    first = f", and {config.ttft_ms:g} for the first" if config.ttft_ms else ""
    return [
        f"{predictor.gpus} x {kinds}; weights in {weights}, KV cache in {work.kv_dtype}",
        f"{requests}, mean context {work.context:,}; at most {config.tpot_ms:g} ms a token{first}",
        f"Predictions from {basis}.",
    ]


def show(report: dict[str, Any], predictor: Predictor) -> None:
    console, verdict, demand = open_console(), report["verdict"], report["demand"]
    console.print(plain(report["model"], "bold"), *map(plain, _question(predictor)), sep="\n", end="\n\n")
    wide, tuned = console.width >= _WIDE_COLUMNS, report["software"] == "tuned"
    if rows := [_cells(row, wide, tuned) for row in (*report["split"], *report["colocated"])]:
        if report["input_len"] and report["output_len"] == 1:
            rows = [row | {_BETWEEN_TOKENS: "-"} for row in rows]
        table = table_of(tuple(rows[0]), (tuple(row.values()) for row in rows), "right")
        for index, column in enumerate(table.columns):
            column.no_wrap = index > 0
        console.print(table, "")
    console.print(plain(verdict["text"], f"bold {_COLOURS[verdict['kind']]}"), soft_wrap=True)
    if demand:
        console.print(plain(demand["text"], f"bold {'green' if demand['met'] else 'red'}"), soft_wrap=True)
    for note in report["notes"]:
        console.print(plain(f"Note: {note}", "yellow"), soft_wrap=True)
    if report["commands"]:  # past the console, so that they are never wrapped and can be pasted
        print("\nThe best that afmesh runs:", *report["commands"], sep="\n")
