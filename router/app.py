"""The router's HTTP application: which routes exist, and how a request reaches the fleet."""

import asyncio
import random
import re
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from ..checkpoint.checkpoint import Checkpoint
from ..common.errors import RequestError, StartupError
from ..text.chat import JsonObject
from ..text.request_builder import RequestBuilder
from ..text.tokenizer import Tokenizer
from .api import anthropic, chat, completions, responses, tokens
from .api.body import parse_body
from .api.dialect import Context, Endpoint, ErrorShape, Reply, error_response, json_response
from .api.exchange import Exchange
from .api.gate import Gate, request_counter, route_path
from .api.hosted import HostedTools
from .api.openai import openai_error
from .api.responses.reply import ResponsesReply
from .api.schema import describe_endpoints
from .api.upload import MAX_BODY_BYTES, read_body
from .api.workers import Workers
from .contract import Caller, Fleet
from .tenancy.tenancy import Tenancy
from .tenancy.tenant import OPERATOR

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer

    from .stored.responses import StoredResponses, StoreSettings

ENDPOINTS = [
    *chat.ENDPOINTS,
    *completions.ENDPOINTS,
    *responses.ENDPOINTS,
    *anthropic.ENDPOINTS,
    *tokens.ENDPOINTS,
]

_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")
_LONGEST_GATEWAY_ID = 200
_LARGEST_BODIES_QUEUED = 16


@dataclass(frozen=True)
class ApiSettings:
    served_model_names: tuple[str, ...]
    api_keys: tuple[str, ...] = ()  # any one of them opens the API
    allowed_origins: tuple[str, ...] = ()
    root_path: str = ""  # the prefix under which a proxy shows the routes
    node_headers: bool = True  # whether replies name the nodes that served them
    keep_alive_seconds: float = 5.0
    max_body_bytes: int = MAX_BODY_BYTES
    upload_patience_s: float = 30.0
    seed: int | None = None  # of the seeds that requests without one are given


def parse_origins(values: list[str]) -> tuple[str, ...]:
    """Each value is an origin, several with commas between, or a JSON list, as vLLM takes."""
    listed = ",".join(value[1:-1] if value.startswith("[") else value for value in values)
    origins = [part.rstrip("/") for part in re.findall(r'[^\s,"]+', listed)]
    for origin in origins:
        if not re.fullmatch(r"\*|[a-z][\w+.-]*://[^/]+", origin):
            raise StartupError(f"--allowed-origins {origin} is not * or like https://example.com")
    return tuple(origins)


def create_app(
    settings: ApiSettings,
    checkpoint: Checkpoint,
    tokenizer: Tokenizer,
    fleet: Fleet,
    registry: CollectorRegistry,
    tenancy: Tenancy | None = None,
    tracer: "Tracer | None" = None,
    store: "StoreSettings | None" = None,
) -> FastAPI:
    """With a `store`, the caller runs `app.state.stored.background`."""
    app = FastAPI(title="batonkv", redoc_url=None)
    app.state.root_path = _root_path(settings.root_path)
    builder = RequestBuilder.of_model(checkpoint, tokenizer)
    if settings.seed is not None:
        builder = replace(builder, seeds=random.Random(settings.seed))
    stored = None
    if store:
        from .stored.responses import StoredResponses

        stored = app.state.stored = StoredResponses(store, fleet, builder, tenancy, registry)
        stored.add_routes(app)
    front = _Front(settings, builder, fleet, tenancy, stored)
    for endpoint in ENDPOINTS:
        app.post(endpoint.path, summary=endpoint.summary)(front.handler(endpoint))
    describe_endpoints(app, ENDPOINTS, needs_key=bool(settings.api_keys or tenancy))
    _add_model_routes(app, settings, fleet)
    _add_operator_routes(app, fleet, registry, many_series=tenancy is not None)
    for kind in (RequestError, HTTPException):
        app.add_exception_handler(kind, _refuse)
    app.add_middleware(
        Gate,
        api_keys=settings.api_keys,
        tenancy=tenancy,
        routes={getattr(route, "path", "") for route in app.routes},
        requests=request_counter(registry),
        error_shape=_error_shape,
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


class _Front:
    """Takes a posted body to its reply."""

    def __init__(
        self,
        settings: ApiSettings,
        builder: RequestBuilder,
        fleet: Fleet,
        tenancy: Tenancy | None,
        stored: "StoredResponses | None",
    ) -> None:
        self._settings = settings
        self._builder = builder
        self._fleet = fleet
        self._tenancy = tenancy
        self._stored = stored
        self._hosted_tools = HostedTools()
        self._workers = Workers(_LARGEST_BODIES_QUEUED * settings.max_body_bytes)

    def handler(self, endpoint: Endpoint) -> Callable[[Request], Awaitable[Response]]:
        async def handle(request: Request) -> Response:
            reply, data = await self._prepare(endpoint, request)
            if isinstance(reply, Response):
                return reply
            if self._tenancy:
                bill, headers = request.scope["bill"], request.scope["reply_headers"]
                await self._tenancy.prepay(bill, reply.usage.prompt_tokens, headers)
            caller = _caller(request)
            if self._stored and isinstance(reply, ResponsesReply):
                answer = await self._stored.take(request, reply, bytes(data), caller)
                if answer:
                    return answer
            return Exchange(
                reply,
                self._fleet,
                caller,
                _error_shape(endpoint.path),
                self._settings.keep_alive_seconds,
                self._settings.node_headers,
            )

        return handle

    async def _prepare(
        self, endpoint: Endpoint, request: Request
    ) -> tuple[Reply | Response, bytes | bytearray]:
        def prepare(body: Any = None, history: bytes | None = None) -> Reply | Response:
            body = body or parse_body(data, endpoint.body)
            model = request.scope["model"] = _served_name(body.model, list(models))
            builder = replace(self._builder, context_tokens=context_tokens, adapter=models[model])
            request_id = request.scope["request_id"]
            context = Context(builder, model, request_id, self._hosted_tools, history)
            answer = endpoint.prepare(body, context)
            return answer if isinstance(answer, Reply) else json_response(answer)

        limits = self._settings.max_body_bytes, self._settings.upload_patience_s
        tenant = bill.tenant.name if (bill := request.scope["bill"]) else ""
        with self._workers.place(tenant) as place:
            data = await read_body(request, *limits, place.hold)
            context_tokens = self._fleet.context_tokens
            models = _models(self._settings, self._fleet, request)
            if not (self._stored and endpoint.body is responses.ResponsesRequest):
                return await place.run(prepare), data
            # No thread waits for the store.
            body = await place.run(partial(parse_body, data, responses.ResponsesRequest))
            room = self._settings.max_body_bytes - len(data)
            history = await self._stored.history(request, body.previous_response_id, room)
            place.hold(len(data) + len(history))
            return await place.run(partial(prepare, body, history)), data


def _caller(request: Request) -> Caller:
    parent = _TRACEPARENT.fullmatch(request.headers.get("traceparent", ""))
    gateway_id = request.headers.get("x-request-id", "")[:_LONGEST_GATEWAY_ID]
    request_id, bill = request.scope["request_id"], request.scope["bill"]
    if trace := request.scope.get("trace"):
        trace = partial(trace, request.scope["model"])
    return Caller(request_id, parent[0] if parent else None, gateway_id or None, bill, trace)


def _add_model_routes(app: FastAPI, settings: ApiSettings, fleet: Fleet) -> None:
    created, base_names = int(time.time()), settings.served_model_names

    def card(name: str) -> JsonObject:
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "batonkv",
            "max_model_len": fleet.context_tokens,
            "parent": None if name in base_names else base_names[0],
        }

    @app.get("/v1/models")
    async def list_models(request: Request) -> Response:
        cards = list(map(card, _models(settings, fleet, request)))
        return json_response({"object": "list", "data": cards})

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str, request: Request) -> Response:
        return json_response(card(_served_name(name, list(_models(settings, fleet, request)))))


def _add_operator_routes(
    app: FastAPI, fleet: Fleet, registry: CollectorRegistry, many_series: bool
) -> None:
    @app.get("/health")
    async def health() -> Response:
        """200 while the router runs."""
        return json_response({"status": "ok"})

    @app.get("/ready")
    async def ready() -> Response:
        """200 when a request could be served, and 503 otherwise."""
        if not fleet.ready:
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
        return json_response(fleet.describe())


def _models(settings: ApiSettings, fleet: Fleet, request: Request) -> dict[str, str]:
    """Every name that a request may ask for, the base model's first, with its adapter's digest."""
    base = dict.fromkeys(settings.served_model_names, "")
    models = base | {name: digest for name, digest in fleet.adapters.items() if name not in base}
    if bill := request.scope["bill"]:
        return {name: digest for name, digest in models.items() if bill.tenant.may_use(name)}
    return models


def _served_name(asked: str | None, names: list[str]) -> str:
    if not names:
        message = "model: this server has no model that this key may use"
        raise RequestError(message, param="model", code="model_not_found", status=404)
    if asked and asked not in names:
        raise RequestError(
            f"model: {asked[:200]!r} does not exist; this server has {', '.join(names)}",
            param="model",
            code="model_not_found",
            status=404,
        )
    return asked or names[0]


def _root_path(given: str) -> str:
    return f"/{given.strip('/')}".rstrip("/")


def _error_shape(path: str) -> ErrorShape:
    return anthropic.anthropic_error if path.startswith("/v1/messages") else openai_error


async def _refuse(request: Request, error: Exception) -> Response:
    headers = {}
    if isinstance(error, HTTPException):
        headers = dict(error.headers or {})
        message = f"{error.detail}: {request.method} {request.scope['path']}"
        error = RequestError(message, status=error.status_code)
    assert isinstance(error, RequestError)
    response = error_response(error, _error_shape(route_path(request.scope)))
    response.headers.update(headers)
    return response
