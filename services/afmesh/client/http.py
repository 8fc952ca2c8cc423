"""The HTTP requests that the commands send to a router."""

import contextlib
import json
import time
from collections.abc import AsyncGenerator
from typing import Any, NamedTuple

import aiohttp

from afmesh.client.config import ChatConfig, StatusConfig
from afmesh.runtime.config import bearer_header

_CHAT_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10, sock_read=600)
_STATUS_TIMEOUT = aiohttp.ClientTimeout(total=20)
_STATUS_SURVEYS = 10  # twice as many as fill the router's window
_STATUS_KEYS = ("model", "window_s", "verdict", "also", "missing", "members", "shards", "links", "placement", "balance")


class ServerError(Exception):
    """The server gave no complete answer. The message says why."""


class Unreachable(ServerError):
    def __init__(self, message: str, since: float) -> None:
        super().__init__(message)
        self.since = since  # seconds since the epoch. It may have been so for longer


class Delta(NamedTuple):
    """The next piece of a streamed reply."""

    reasoning: str
    content: str


async def stream_chat(config: ChatConfig, messages: list[dict[str, str]]) -> AsyncGenerator[Delta]:
    url = url_of(config.url, "/v1/chat/completions")
    body = {"messages": messages, "stream": True, "max_tokens": config.max_tokens, "temperature": config.temperature}
    try:
        async with (
            aiohttp.ClientSession(timeout=_CHAT_TIMEOUT, read_bufsize=1 << 20) as session,
            session.post(url, json=body, headers=bearer_header(config.api_key)) as response,
        ):
            if response.status != 200:
                raise ServerError(f"{url} answered {response.status}: {error_message(await response.read())}")
            async for line in response.content:
                if line.strip() == b"data: [DONE]":
                    return
                if not line.startswith(b"data: "):
                    continue
                if "error" in (event := json.loads(line[6:])):
                    raise ServerError(error_message(line[6:]))
                for choice in event["choices"]:
                    yield Delta(choice["delta"].get("reasoning") or "", choice["delta"].get("content") or "")
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        raise ServerError(f"no reply from {config.url}: {error}") from None
    raise ServerError("the reply was cut short")


async def fetch_status(config: StatusConfig) -> dict[str, Any]:
    """The public part of the router's view of its mesh, once the router has measured for long enough."""
    since = time.time()  # for which the router has been silent
    try:
        async with aiohttp.ClientSession(timeout=_STATUS_TIMEOUT, headers=bearer_header(config.api_key)) as session:
            for _ in range(_STATUS_SURVEYS):
                async with session.get(url_of(config.url, "/ui/state")) as response:
                    if response.status == 401:
                        raise ValueError("the API key is missing or wrong")
                    if response.status != 200:
                        raise ValueError(f"it answered {response.status}; is it an afmesh router?")
                    state, since = await response.json(), time.time()
                if all(verdict["kind"] != "measuring" for verdict in (state["verdict"], *state["also"])):
                    break
        return {name: state[name] for name in _STATUS_KEYS}
    except (aiohttp.ClientConnectionError, TimeoutError) as error:
        raise Unreachable(f"no status from {config.url}: {str(error) or 'it did not answer'}", since) from None
    except (aiohttp.ClientError, ValueError, KeyError, TypeError) as error:
        raise ServerError(f"no status from {config.url}: {error}") from None


def url_of(server: str, path: str) -> str:
    return server.rstrip("/").removesuffix("/v1") + path


def error_message(body: bytes) -> str:
    with contextlib.suppress(ValueError, TypeError, KeyError):
        return str(json.loads(body)["error"]["message"])
    return "no reason was given"
