"""`afmesh scale`: resizes a running mesh, and shows how far it has come."""

import asyncio
import sys
import time

from afmesh.cli.terminal import plain
from afmesh.client.config import ScaleConfig
from afmesh.client.http import ServerError
from afmesh.client.scaling import arrived, scale
from afmesh.membership.sizes import spell
from afmesh.v1.registry_pb2 import Scaling

_LINE_SECONDS = 1.0  # between two counts of layers


def _line(state: Scaling) -> str:
    flags = spell(state.sizes)
    if arrived(state):
        return f"The mesh runs with {flags}." + f" You can stop {', '.join(state.surplus)}." * bool(state.surplus)
    moved = f"{state.layers - state.layers_left} of {state.layers} layers are divided anew" * bool(state.layers_left)
    waiting = f"waiting for {state.waiting_for}" * bool(state.waiting_for)
    return f"Toward {flags}: {'; '.join(filter(None, [moved, waiting]))}"


async def _follow(config: ScaleConfig) -> None:
    shown, shown_at = "", -_LINE_SECONDS
    async for state in scale(config):
        if (line := _line(state)) != shown and (
            arrived(state) or state.waiting_for or time.monotonic() > shown_at + _LINE_SECONDS
        ):
            print(plain(line), flush=True)
            shown, shown_at = line, time.monotonic()


def main(config: ScaleConfig) -> int:
    try:
        asyncio.run(_follow(config))
    except ServerError as error:
        print(plain(f"error: {error}"), file=sys.stderr)
        return 1
    return 0
