"""A span for each request to the API, under the caller's `traceparent`."""

import logging
from collections.abc import Collection
from functools import partial

from opentelemetry.trace import SpanKind, StatusCode, Tracer
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..api.gate import route_path
from .generation import GenerationSpans

# It warns of each malformed `tracestate`, and quotes it, though the caller may have no key.
logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)


class ServerSpans:
    """Plain ASGI, outside the gate, so that refusals are traced too."""

    def __init__(self, app: ASGIApp, tracer: Tracer, routes: Collection[str]) -> None:
        self._app, self._tracer, self._routes = app, tracer, routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or (route := route_path(scope)) not in self._routes:
            await self._app(scope, receive, send)
            return
        parent = TraceContextTextMapPropagator().extract(Headers(scope=scope))
        about = {
            "http.request.method": "POST",
            "http.route": route,
            "url.path": route,
            "url.scheme": scope["scheme"],
        }
        span = self._tracer.start_span(f"POST {route}", parent, SpanKind.SERVER, about)
        if not span.is_recording():
            await self._app(scope, receive, send)
            return
        operation = "text_completion" if route == "/v1/completions" else "chat"
        scope["trace"] = partial(GenerationSpans, self._tracer, span, operation)

        async def send_and_note(message: Message) -> None:
            if message["type"] == "http.response.start":
                span.set_attribute("http.response.status_code", status := message["status"])
                if status >= 500:
                    span.set_attribute("error.type", str(status))
                    span.set_status(StatusCode.ERROR)
            await send(message)

        try:
            await self._app(scope, receive, send_and_note)
        finally:
            span.set_attribute("batonkv.request.id", scope.get("request_id", ""))
            if bill := scope.get("bill"):
                span.set_attribute("batonkv.tenant", bill.tenant.name)
            span.end()
