"""Sends a reply over HTTP: whole, or as server-sent events."""

from collections.abc import AsyncIterator
from typing import Protocol

from fastapi.responses import Response
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from afmesh.router.internal.validation import Json
from afmesh.runtime.errors import RequestError
from afmesh.runtime.lifecycle import first_of

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Responder(Protocol):
    """Writes one `Reply` in a dialect."""

    id: str  # the response's, which goes into the request's span

    async def whole(self) -> Json: ...

    def stream(self) -> AsyncIterator[bytes]:
        """Its server-sent events."""

    def failure(self, error: RequestError) -> bytes:
        """The events that end a stream which failed. Clients take one that merely stops for complete."""


def server_sent_event(data: Json, name: str = "") -> bytes:
    """In ASCII, since some clients, as httpx does, also end a line at U+0085, U+2028 and U+2029."""
    event = b"data: %b\n\n" % to_json(data, ensure_ascii=True)
    return b"event: %b\n%b" % (name.encode(), event) if name else event


async def send_reply(responder: Responder, streamed: bool, scope: Scope, receive: Receive, send: Send) -> None:
    """Returns as soon as the client hangs up, even before the first token."""

    async def disconnected() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    async def whole() -> None:
        await Response(to_json(await responder.whole()), media_type="application/json")(scope, receive, send)

    async def stream() -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        last = b""
        try:
            async for event in responder.stream():
                await send({"type": "http.response.body", "body": event, "more_body": True})
        except RequestError as error:
            last = responder.failure(error)
        await send({"type": "http.response.body", "body": last})

    await first_of(stream() if streamed else whole(), disconnected())
