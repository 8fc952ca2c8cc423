"""The router's process."""

import asyncio
import logging
import socket
import time

from afmesh.membership.client import Membership
from afmesh.router.api.grpc.service import log_refusal, serve_grpc
from afmesh.router.app import make_app
from afmesh.router.dispatch.workers import Workers
from afmesh.router.frontend import Frontend
from afmesh.router.server.access_log import configure_access_log
from afmesh.router.server.listener import SPARE_FILES, HttpServer
from afmesh.runtime import network, notices, rpc
from afmesh.runtime.config import AccessConfig, FrontConfig, PictureConfig
from afmesh.runtime.errors import Unavailable
from afmesh.runtime.lifecycle import DRAIN_SECONDS, first_of, gc_frozen, hide_torch, unless_stopped

log = logging.getLogger(__name__)

_FLUSH_SECONDS = 1.0  # for the last events to reach their clients


async def run(
    stop: asyncio.Event, registry: str, config: FrontConfig, pictures: PictureConfig, access: AccessConfig,
    http_fd: int | None,
) -> None:  # fmt: skip
    hide_torch()
    configure_access_log(config)
    most = config.max_concurrent_requests
    open_files = network.raise_open_files(most + 2 * SPARE_FILES, f"--max-concurrent-requests {most}")
    if http_fd is None:
        listener = network.bind(config.host, config.port, "the HTTP API", listen=True)
    else:
        listener = socket.socket(fileno=http_fd)
        listener.set_inheritable(False)  # or a child would keep the port open after the router has gone
    grpc_server, grpc_port = rpc.public_server(config, log_refusal, open_files // 2)
    address = network.join_address(config.host, listener.getsockname()[1])

    mesh = await unless_stopped(stop, Membership.find(registry, access))
    with gc_frozen():  # it imports transformers
        frontend = await unless_stopped(stop, asyncio.to_thread(Frontend, mesh, Workers(mesh), config, pictures))
    mesh.announce(state="ready")
    notices.send(checked=True)
    await unless_stopped(stop, mesh.join("router", address))
    await unless_stopped(stop, asyncio.to_thread(frontend.observer.start_tracing, mesh.me.id))
    http = HttpServer(make_app(frontend, config.api_key), config, listener, open_files)
    http_task = asyncio.ensure_future(http.run_until_closed())
    background = asyncio.gather(frontend.run(), serve_grpc(grpc_server, frontend), mesh.refused())
    log.info("HTTP on %s, gRPC on %s", address, network.join_address(config.host, grpc_port))
    log.info("the page is at http%s://%s/ui", "s" if config.ssl_certfile else "", address)
    await first_of(stop.wait(), asyncio.shield(background), asyncio.shield(http_task))

    frontend.draining = True
    mesh.announce(state="draining")
    await _finish_streams(frontend)
    http.close()
    await asyncio.wait([http_task, asyncio.ensure_future(grpc_server.stop(_FLUSH_SECONDS))], timeout=_FLUSH_SECONDS)


async def _finish_streams(frontend: Frontend) -> None:
    deadline = time.monotonic() + DRAIN_SECONDS
    if frontend.generations:
        log.info("waiting up to %.0f s for %d requests to finish", DRAIN_SECONDS, len(frontend.generations))
    while frontend.generations and time.monotonic() < deadline:
        await asyncio.sleep(0.05)
    for generation in frontend.generations:
        generation.fail(Unavailable("the server shut down before this request had finished"))
