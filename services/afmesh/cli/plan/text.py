"""Prints a plan for people."""

from typing import Any

from afmesh.cli.terminal import open_console, plain, table_of
from afmesh.planner.prediction.predictor import Predictor

_HEADINGS = ("layout", "micro-\nbatches", "seqs a\nworker", "ms a\ntoken", "tokens/s\na GPU", "$/M\ntokens", "limit")
_WIDE_COLUMNS = 110  # columns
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


def _cells(row: dict[str, Any], wide: bool) -> tuple[object, ...]:
    cost, current = row["dollars_per_million_tokens"], row["current"]
    limit = row["beside_cpu"]["ffn_limit"] if row["limit"] == "ffn" and row.get("beside_cpu") else row["limit"]
    return (
        row["layout"] if wide else row["layout"].replace(" attention + ", "A+").replace(" FFN", "F"),
        row["microbatches"],
        row["max_num_seqs"],
        f"{row['step_ms']:,.1f}",
        _rate(row),
        "-" if cost is None else f"{cost:,.3f}",
        _LIMITS[limit],
        *([f"{_rate(current)}{' at ' if wide else '/'}{current['step_ms']:,.{wide:d}f} ms"] if current else []),
    )


def _question(predictor: Predictor) -> list[str]:
    work, cluster = predictor.work, predictor.cluster
    kinds = " and ".join(dict.fromkeys((cluster.attention.name, cluster.ffn.name)))
    basis = f"data sheets, with {_SOFTWARE[predictor.config.software]}"
    if cluster.calibrated:
        other = f", and for the FFN from {basis}" if cluster.mixed else ""
        basis = f"a calibration whose hop was by {cluster.calibrated}{other}"
    return [
        f"{predictor.gpus} x {kinds}, context {work.context:,}, at most {predictor.config.tpot_ms:g} ms a token; "
        f"weights in {work.spec.quantization.name or work.dtype}, KV cache in {work.kv_dtype}",
        f"Predictions for decode alone, from {basis}.",
    ]


def show(report: dict[str, Any], predictor: Predictor) -> None:
    console, verdict = open_console(), report["verdict"]
    console.print(plain(report["model"], "bold"), *map(plain, _question(predictor)), sep="\n", end="\n\n")
    if rows := [*report["split"], *report["colocated"]]:
        headings = (*_HEADINGS, "afmesh\ntoday") if rows[0]["current"] else _HEADINGS
        table = table_of(headings, (_cells(row, console.width >= _WIDE_COLUMNS) for row in rows), "right")
        for index, column in enumerate(table.columns):
            column.no_wrap = index > 0
        console.print(table, "")
    console.print(plain(verdict["text"], f"bold {_COLOURS[verdict['kind']]}"), soft_wrap=True)
    for note in report["notes"]:
        console.print(plain(f"Note: {note}", "yellow"), soft_wrap=True)
    if report["commands"]:  # past the console, so that they are never wrapped and can be pasted
        print("\nThe best that afmesh runs:", *report["commands"], sep="\n")
