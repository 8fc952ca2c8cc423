"""Sets a mesh's sizes and follows it there: through a router with the mesh token, or at the registry's own socket."""

import asyncio
import contextlib
import json
import re
import time
from collections.abc import AsyncIterator

import aiohttp
from google.protobuf import json_format
from google.protobuf.message import DecodeError

from afmesh.client.config import ScaleConfig
from afmesh.client.http import ServerError, error_message, url_of
from afmesh.runtime import network
from afmesh.runtime.config import bearer_header
from afmesh.v1.registry_pb2 import Scaling, Sizes

_ANSWER_SECONDS = 20
_POLL_SECONDS = 0.2


def arrived(state: Scaling) -> bool:
    return not state.layers_left and not state.waiting_for


class _Registry:
    def __init__(self, config: ScaleConfig) -> None:
        self._config = config
        self._local = ""  # its id, once the router has said that a token is lacking

    async def ask(self, sizes: Sizes) -> Scaling:
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                return await (self._at_socket(sizes) if self._local else self._through_router(sizes))
        except (aiohttp.ClientError, OSError, ValueError, json_format.ParseError, DecodeError) as error:
            raise ServerError(f"no answer from {self._config.url}: {str(error) or 'it took too long'}") from None

    async def _through_router(self, sizes: Sizes) -> Scaling:
        config, query = self._config, {field.name: value for field, value in sizes.ListFields()}
        url, headers = url_of(config.url, "/mesh/scale"), bearer_header(config.mesh_token)
        async with aiohttp.ClientSession() as session, session.post(url, params=query, headers=headers) as response:
            body = await response.read()
        if response.status == 200:
            return json_format.Parse(body, Scaling(), ignore_unknown_fields=True)
        if response.status == 403 and not config.mesh_token:
            with contextlib.suppress(ValueError, TypeError, KeyError):
                if re.fullmatch(r"registry-[0-9a-f]{1,32}", registry := json.loads(body)["registry"]):
                    self._local = registry
        if not self._local:
            raise ServerError(f"{url} answered {response.status}: {error_message(body)}")
        return await self._at_socket(sizes)

    async def _at_socket(self, sizes: Sizes) -> Scaling:
        registry, self._local = self._local, ""  # one that has restarted has another id
        try:
            reader, writer = await asyncio.open_unix_connection(network.local_address(registry))
        except OSError:
            raise ServerError(
                "the mesh's registry is on another host, so resizing takes --mesh-token. An API key will not do"
            ) from None
        with contextlib.closing(writer):
            writer.write(bytes([sizes.ByteSize()]) + sizes.SerializeToString())
            if not (answer := await reader.read()):
                raise ConnectionError("the registry closed the connection")
        self._local = registry
        return Scaling.FromString(answer)


async def scale(config: ScaleConfig) -> AsyncIterator[Scaling]:
    """Yields each new state, up to the last. A registry or a router may restart meanwhile."""
    registry = _Registry(config)
    sizes = Sizes(attention=config.attention or 0, ffn_ep=config.ffn_ep or 0, ffn_replicas=config.ffn_replicas or 0)
    state = await registry.ask(sizes)
    if state.refusal:
        raise ServerError(f"nothing was changed, as {state.refusal}")
    yield state
    changed_at, fault = time.monotonic(), ""
    while config.timeout and not arrived(state):
        if time.monotonic() > changed_at + config.timeout:
            cause = fault or f"it waits for {state.waiting_for or 'experts to move'}"
            raise ServerError(
                f"no progress in {config.timeout:g} s: {cause}. The mesh keeps working toward these sizes"
            )
        await asyncio.sleep(_POLL_SECONDS)
        try:
            now, fault = await registry.ask(Sizes()), ""
        except ServerError as error:
            fault = str(error)
            continue
        if now.sizes != state.sizes:
            raise ServerError(now.refusal or "the mesh has been given other sizes meanwhile")
        if now != state:
            yield (state := now)
            changed_at = time.monotonic()
