"""What every request passes first: it gets an id, shows its key, and is counted."""

import hmac
import secrets
from collections.abc import Callable, Collection

from prometheus_client import CollectorRegistry, Counter
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...common.errors import RequestError
from ..tenancy.tenancy import Tenancy
from .dialect import ErrorShape, error_response, reported

OPEN_ROUTES = ("/health", "/ready", "/metrics")
_CLIENT_HUNG_UP = 499
_ID_HEADERS = ("x-request-id", "request-id")  # OpenAI's clients read one, Anthropic's the other


def request_counter(registry: CollectorRegistry) -> Counter:
    return Counter(
        "batonkv_http_requests_total",
        "HTTP requests to the router, counted when they end.",
        ["route", "status"],
        registry=registry,
    )


def route_path(scope: Scope) -> str:
    """The path as routes match it: a proxy may or may not have taken the root path off."""
    path: str = scope["path"]
    root = scope.get("root_path", "")
    return path.removeprefix(root) if path.startswith(f"{root}/") else path


class Gate:
    """Plain ASGI, because a streamed token passes through it."""

    def __init__(
        self,
        app: ASGIApp,
        api_keys: Collection[str],
        tenancy: Tenancy | None,
        routes: Collection[str],
        requests: Counter,
        error_shape: Callable[[str], ErrorShape],
    ) -> None:
        self._app = app
        self._keys = [key.encode() for key in api_keys]
        self._tenancy = tenancy
        self._routes = routes
        self._requests = requests
        self._error_shape = error_shape

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        path = route_path(scope)
        request_id = scope["request_id"] = secrets.token_hex(16)
        status, tenancy = _CLIENT_HUNG_UP, self._tenancy
        bill = scope["bill"] = tenancy.open_bill(_shown_keys(scope)) if tenancy else None
        own_headers = scope["reply_headers"] = dict.fromkeys(_ID_HEADERS, request_id)

        async def send_with_headers(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message).update(own_headers)
            await send(message)

        app = self._app
        if path not in OPEN_ROUTES and not (bill if tenancy else self._shows_key(scope)):
            error = RequestError("a valid API key is required", code="invalid_api_key", status=401)
            app = error_response(error, self._error_shape(path))
        try:
            await app(scope, receive, send_with_headers)
        except Exception as cause:
            if status != _CLIENT_HUNG_UP:  # too late for an answer
                raise
            response = error_response(reported(cause, request_id), self._error_shape(path))
            await response(scope, receive, send_with_headers)
        finally:
            self._requests.labels(self._route(path), status).inc()
            if tenancy and bill:
                tenancy.close_bill(bill, status)

    def _shows_key(self, scope: Scope) -> bool:
        if not self._keys:
            return True
        shown = _shown_keys(scope)
        return any(hmac.compare_digest(one, key) for one in shown for key in self._keys)

    def _route(self, path: str) -> str:
        """A label from a fixed set, whatever the client wrote."""
        if path.startswith("/v1/models/"):
            return "/v1/models"
        if path.startswith("/v1/responses/"):
            path = "/v1/responses/{response_id}" + "/cancel" * path.endswith("/cancel")
        return path if path in self._routes else "other"


def _shown_keys(scope: Scope) -> list[bytes]:
    shown = [value for name, value in scope["headers"] if name == b"x-api-key"]
    for name, value in scope["headers"]:
        if name == b"authorization" and value[:7].lower() == b"bearer ":
            shown.append(value[7:].strip())
    return shown
