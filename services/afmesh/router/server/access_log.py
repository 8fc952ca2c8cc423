"""Gives each request an id, and a line in the log when it ends. The line holds nothing of its body or its key."""

import logging
import re
import secrets
import time
from collections.abc import Iterable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from afmesh.runtime.config import FrontConfig

log = logging.getLogger("afmesh.access")

ID_HEADER = "x-request-id"
_ID = re.compile(r"[ -~]{1,200}")  # what a header, gRPC's metadata and a span can all carry
_POLLED = ("/health", "/metrics", "/ui/state", "/mesh/scale")  # the registry logs each resizing
_MAX_ROUTE = 200
_CLIENT_LEFT = 499  # as nginx has it
_TRACE = 5  # uvicorn's level below DEBUG


def configure_access_log(config: FrontConfig) -> None:
    """As in vLLM, uvicorn's level is also the access log's."""
    if name := config.uvicorn_log_level:
        for logger in (log, logging.getLogger("uvicorn")):
            logger.setLevel(_TRACE if name == "trace" else name.upper())
    log.disabled = config.disable_uvicorn_access_log


class Visit:
    """One request, over HTTP or gRPC."""

    def __init__(self, headers: Iterable[tuple[str, str | bytes]]) -> None:
        given = next((value for name, value in headers if name == ID_HEADER), None)
        self.id = given if isinstance(given, str) and _ID.fullmatch(given) else secrets.token_hex(16)
        self.details: dict[str, object] = {}  # of a request that generates
        self.arrived = time.monotonic()

    def end(self, method: str, route: str, status: int | str, level: int = logging.INFO) -> None:
        if log.isEnabledFor(level):
            duration = round(1000 * (time.monotonic() - self.arrived), 1)
            fields = {"id": self.id, "method": method, "route": route[:_MAX_ROUTE], "status": status}
            log.log(level, "request", extra={"fields": fields | {"duration_ms": duration} | self.details})


def visit_of(scope: Scope) -> Visit:
    visit: Visit = scope["afmesh.visit"]
    return visit


class AccessLog:
    """ASGI middleware."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        visit = Visit((name.decode("latin-1"), value.decode("latin-1")) for name, value in scope["headers"])
        scope["afmesh.visit"], status = visit, _CLIENT_LEFT

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message.get("headers", ()), (ID_HEADER.encode(), visit.id.encode())]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            route = scope["route"].path if "route" in scope else scope["path"]
            polled = route in _POLLED and status in (200, 503)
            visit.end(scope["method"], route, status, logging.DEBUG if polled else logging.INFO)
