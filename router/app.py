"""The router's HTTP application: which routes exist, and what every request passes."""

import asyncio
import time
from functools import partial
from typing import TYPE_CHECKING

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from ..common.errors import RequestError
from ..text.chat import JsonObject
from .api import anthropic, chat, completions, responses, tokens
from .api.dialect import error_response, json_response
from .api.gate import Gate, request_counter, route_path
from .api.schema import describe_endpoints
from .api.settings import ApiSettings
from .catalog import Catalog, CatalogMetrics
from .front import Front, error_shape
from .menu import Menu, Offer
from .pooling import routes as pooling
from .tenancy.tenancy import Tenancy
from .tenancy.tenant import OPERATOR

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer

    from .stored.responses import StoredResponses

ENDPOINTS = [
    *chat.ENDPOINTS,
    *completions.ENDPOINTS,
    *responses.ENDPOINTS,
    *anthropic.ENDPOINTS,
    *tokens.ENDPOINTS,
    *pooling.ENDPOINTS,
]


def create_app(
    settings: ApiSettings,
    catalog: Catalog,
    registry: CollectorRegistry,
    tenancy: Tenancy | None = None,
    tracer: "Tracer | None" = None,
    stored: "StoredResponses | None" = None,
) -> FastAPI:
    app = FastAPI(title="batonkv", redoc_url=None)
    app.state.root_path = _root_path(settings.root_path)
    registry.register(CatalogMetrics(catalog))
    if stored:
        stored.add_routes(app)
    front = Front(settings, catalog, tenancy, stored)
    for endpoint in ENDPOINTS:
        app.post(endpoint.path, summary=endpoint.summary)(front.handler(endpoint))
    describe_endpoints(app, ENDPOINTS, needs_key=bool(settings.api_keys or tenancy))
    _add_model_routes(app, catalog)
    _add_operator_routes(app, catalog, registry, many_series=tenancy is not None)
    for kind in (RequestError, HTTPException):
        app.add_exception_handler(kind, _refuse)
    app.add_middleware(
        Gate,
        api_keys=settings.api_keys,
        tenancy=tenancy,
        routes={getattr(route, "path", "") for route in app.routes},
        requests=request_counter(registry),
        error_shape=error_shape,
    )
    if tracer:
        from .tracing.server import ServerSpans

        app.add_middleware(ServerSpans, tracer=tracer, routes={each.path for each in ENDPOINTS})
    if settings.allowed_origins:  # outside the gate: a browser's preflight carries no key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["*"],
        )
    if app.state.root_path:  # outermost, since the others go by the route
        app.add_middleware(_under, root_path=app.state.root_path)
    return app


def _under(app: ASGIApp, root_path: str) -> ASGIApp:
    """uvicorn's own setting would put the prefix on a path that has it already."""
    return lambda scope, receive, send: app({**scope, "root_path": root_path}, receive, send)


def _add_model_routes(app: FastAPI, catalog: Catalog) -> None:
    created = int(time.time())

    def card(offer: Offer) -> JsonObject:
        return {
            "id": offer.name,
            "object": "model",
            "created": created,
            "owned_by": "batonkv",
            "max_model_len": offer.context_tokens,
            "parent": None if offer.name in offer.model.names else offer.model.name,
        }

    @app.get("/v1/models")
    async def list_models(request: Request) -> Response:
        offers = await asyncio.to_thread(Menu(catalog, request.scope["bill"]).listed)
        return json_response({"object": "list", "data": list(map(card, offers))})

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str, request: Request) -> Response:
        offer = await asyncio.to_thread(Menu(catalog, request.scope["bill"]).pick, name)
        return json_response(card(offer))


def _add_operator_routes(
    app: FastAPI, catalog: Catalog, registry: CollectorRegistry, many_series: bool
) -> None:
    @app.get("/health")
    async def health() -> Response:
        """200 while the router runs."""
        return json_response({"status": "ok"})

    @app.get("/ready")
    async def ready(model: str | None = None) -> Response:
        """200 when a request could be served, by any model or by this one, and 503 otherwise."""
        if not (catalog.ready if model is None else catalog.is_ready(model)):
            raise RequestError("the fleet is not ready", code="not_ready", status=503)
        return json_response({"status": "ready"})

    @app.get("/metrics")
    async def metrics() -> Response:
        """The router's Prometheus metrics."""
        write = partial(generate_latest, registry)  # takes half a second for a thousand tenants
        page = await asyncio.to_thread(write) if many_series else write()
        return Response(page, media_type=CONTENT_TYPE_LATEST)

    @app.get("/cluster")
    async def cluster(request: Request) -> Response:
        """The nodes as this router sees them."""
        if (bill := request.scope["bill"]) and bill.tenant is not OPERATOR:
            raise RequestError("/cluster takes --api-key, not a tenant's key", status=403)
        return json_response(catalog.describe())


def _root_path(given: str) -> str:
    return f"/{given.strip('/')}".rstrip("/")


async def _refuse(request: Request, error: Exception) -> Response:
    headers = {}
    if isinstance(error, HTTPException):
        headers = dict(error.headers or {})
        message = f"{error.detail}: {request.method} {request.scope['path']}"
        error = RequestError(message, status=error.status_code)
    assert isinstance(error, RequestError)
    response = error_response(error, error_shape(route_path(request.scope)))
    response.headers.update(headers)
    return response
