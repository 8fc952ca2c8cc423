"""The HTTP application: the dialects' routes, and those by which operators watch the mesh."""

import importlib.metadata
from collections.abc import Sequence
from typing import Any

from fastapi import APIRouter, FastAPI, Request
from fastapi.responses import HTMLResponse, JSONResponse, RedirectResponse, Response
from pydantic_core import to_json
from starlette.exceptions import HTTPException

from afmesh.router import scaling, ui
from afmesh.router.api import anthropic, openai, responses
from afmesh.router.frontend import Frontend
from afmesh.router.observe import metrics
from afmesh.router.observe.placement import describe_placement
from afmesh.router.observe.status import describe
from afmesh.router.server.access_log import AccessLog
from afmesh.router.server.dialect import Dialect, Routes
from afmesh.router.server.openapi import BodySchemas, describe_bodies
from afmesh.router.server.turnstile import Turnstile
from afmesh.runtime.errors import InvalidRequest, NotFound

# The first also words the errors of routes that belong to none.
DIALECTS = (openai.DIALECT, responses.DIALECT, anthropic.DIALECT)


def make_app(frontend: Frontend, api_keys: Sequence[str], dialects: Sequence[Dialect] = DIALECTS) -> FastAPI:
    app = FastAPI(title="afmesh", version=importlib.metadata.version("afmesh"), docs_url=None, redoc_url=None)
    app.include_router(_open_routes(frontend))
    app.include_router(scaling.routes(frontend.mesh))
    schemas: dict[str, BodySchemas] = {}
    for dialect in dialects:
        routes = Routes(dialect, frontend, api_keys)
        dialect.add_routes(routes)
        app.include_router(routes.router)
        schemas |= routes.schemas
    guarded = Routes(dialects[0], frontend, api_keys).router
    _add_monitoring(guarded, frontend)
    app.include_router(guarded)
    describe_bodies(app, schemas)

    @app.exception_handler(HTTPException)
    async def on_unknown_route(http: Request, error: HTTPException) -> Response:
        dialect = next((own for own in dialects if own.prefix and http.url.path.startswith(own.prefix)), dialects[0])
        problem = (NotFound if error.status_code == 404 else InvalidRequest)(error.detail)
        return JSONResponse(dialect.error_body(problem), error.status_code, error.headers)

    # Outermost, so that even the answer to an unforeseen exception has an id.
    app.middleware_stack = AccessLog(Turnstile(app.build_middleware_stack()))
    return app


def _open_routes(frontend: Frontend) -> APIRouter:
    """Those that need no API key."""
    router = APIRouter()
    mesh_page, docs_page = ui.mesh_page(), ui.docs_page()

    @router.get("/", include_in_schema=False)
    async def root() -> Response:
        return RedirectResponse("ui")  # relative, for a proxy that adds a prefix

    # A browser cannot send the key for a page. This one knows nothing of the mesh until it has been given the key.
    @router.get("/ui", include_in_schema=False)
    async def page() -> Response:
        return HTMLResponse(mesh_page.html, headers=mesh_page.headers)

    @router.get("/docs", include_in_schema=False)
    async def docs() -> Response:
        return HTMLResponse(docs_page.html, headers=docs_page.headers)

    @router.get("/health")
    async def health() -> Response:
        if reason := frontend.unavailable_reason():
            return JSONResponse({"status": "unavailable", "reason": reason}, 503)
        return JSONResponse({"status": "ok"})

    return router


def _add_monitoring(router: APIRouter, frontend: Frontend) -> None:
    status = frontend.status

    @router.get("/mesh")
    async def mesh(experts: bool = False) -> dict[str, Any]:
        report = (await status.summary())[0] if experts else {}
        return {
            "members": [describe(member) for member in frontend.mesh.view.members],
            "placement": report.get("placement") or describe_placement(frontend.mesh),
            **{key: report[key] for key in ("window_s", "balance", "experts") if report},
        }

    @router.get("/metrics")
    async def scrape() -> Response:
        text = await metrics.scrape(frontend.mesh, frontend.observer.metrics, status.holders())
        return Response(text, media_type=metrics.CONTENT_TYPE)

    @router.get("/ui/state", include_in_schema=False)
    async def state(first: int = 0) -> Response:
        return Response(to_json(await status.report(first)), 200, {"Cache-Control": "no-store"}, "application/json")
