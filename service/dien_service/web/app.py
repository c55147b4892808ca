"""The FastAPI application: the API, the probes, the metrics and the playground."""

from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from dien_service.monitoring import metrics
from dien_service.protocol.errors import Problem
from dien_service.protocol.replies import Status
from dien_service.service import Service
from dien_service.web import api, playground
from dien_service.web.access import Access
from dien_service.web.errors import render_problem, to_problem
from dien_service.web.route import Route

probes = APIRouter(tags=["probes"])


@probes.get("/healthz")
async def check_liveness(request: Request) -> Status:
    """Fails when the engine is dead or hung. Independent of Redis."""
    if not request.app.state.service.batcher.healthy:
        raise Problem(503, "engine", "The engine is dead or hung.")
    return {"status": "alive"}


@probes.get("/readyz")
async def check_readiness(request: Request) -> Status:
    """Fails after SIGTERM."""
    if request.app.state.service.stopping():
        raise Problem(503, "stopping", "The service is stopping.")
    await check_liveness(request)
    return {"status": "ready"}


@probes.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def get_metrics() -> Response:
    return Response(metrics.render_metrics(), media_type=CONTENT_TYPE_LATEST)


async def _handle_error(request: Request, error: Exception) -> Response:
    status, headers, body = render_problem(to_problem(error))
    response = Response(body, status, getattr(error, "headers", None))
    response.raw_headers = list((dict(response.raw_headers) | dict(headers)).items())
    return response


def _bypass_middleware(stack: ASGIApp) -> ASGIApp:
    """A `Route` limits its own body and handles its own errors, so a static path needs no middleware."""
    static_routes = {
        (method, route.path): route.handle
        for route in api.router.routes
        if isinstance(route, Route) and not route.param_convertors
        for method in route.methods or ()
    }
    return lambda scope, receive, send: static_routes.get((scope["method"], scope["path"]), stack)(scope, receive, send)


def _add_security_scheme(openapi: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Declare the bearer scheme for /docs. A `Route` checks the key itself, so FastAPI cannot infer it."""
    schema = openapi()
    key = {"type": "http", "scheme": "bearer", "description": "A rank or admin key, if the service has keys."}
    schema["components"]["securitySchemes"] = {"key": key}
    for path, operations in schema["paths"].items():
        if path.startswith(api.router.prefix):
            for operation in operations.values():
                operation["security"] = [{"key": []}]
    return schema


def create_app(service: Service) -> FastAPI:
    app = FastAPIOffline(  # /docs without a CDN
        title="dien-ctr",
        version=version("dien-ctr"),
        routes=[*api.router.routes, *probes.routes, *playground.router.routes],
        redoc_url=None,
        redirect_slashes=False,
        exception_handlers={HTTPException: _handle_error, Problem: _handle_error, Exception: _handle_error},
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.service, app.state.demo = service, None
    app.state.context = service, Access(service.settings)  # one lookup for a `Route`
    app.openapi = partial(_add_security_scheme, app.openapi)  # type: ignore[method-assign]
    app.middleware_stack = _bypass_middleware(app.build_middleware_stack())
    return app
