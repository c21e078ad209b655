"""Takes a posted body to its model, and on to its reply."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from fastapi import Request, Response

from .api import anthropic, responses
from .api.body import parse_body
from .api.dialect import Context, Endpoint, ErrorShape, Reply, json_response
from .api.exchange import Exchange
from .api.hosted import HostedTools
from .api.openai import openai_error
from .api.responses.reply import ResponsesReply
from .api.settings import ApiSettings
from .api.upload import read_body
from .api.workers import Workers
from .catalog import Catalog
from .contract import Caller
from .images import with_images
from .menu import Menu, Offer
from .pooling.exchange import PoolingExchange, PoolingReply
from .tenancy.tenancy import Tenancy

if TYPE_CHECKING:
    from ..images.reader import Pictures
    from .stored.responses import StoredResponses

_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")
_LONGEST_GATEWAY_ID = 200
_LARGEST_BODIES_QUEUED = 16


class Front:
    def __init__(
        self,
        settings: ApiSettings,
        catalog: Catalog,
        tenancy: Tenancy | None,
        stored: "StoredResponses | None",
    ) -> None:
        self._settings, self._catalog, self._tenancy = settings, catalog, tenancy
        self._stored = stored
        self._hosted_tools = HostedTools()
        self._workers = Workers(_LARGEST_BODIES_QUEUED * settings.max_body_bytes)

    def handler(self, endpoint: Endpoint) -> Callable[[Request], Awaitable[Response]]:
        async def handle(request: Request) -> Response:
            reply, data = await self._prepare(endpoint, request)
            if isinstance(reply, Response):
                return reply
            offer: Offer = request.scope["offer"]
            if self._tenancy:
                bill, headers = request.scope["bill"], request.scope["reply_headers"]
                await self._tenancy.prepay(bill, reply.usage.prompt_tokens, headers)
            caller = _caller(request)
            if isinstance(reply, PoolingReply):
                queue = offer.model.pooling
                assert queue
                return PoolingExchange(reply, queue, caller, self._settings.node_headers)
            if self._stored and isinstance(reply, ResponsesReply):
                answer = await self._stored.take(request, offer.model, reply, bytes(data), caller)
                if answer:
                    return answer
            return Exchange(
                reply,
                offer.model.fleet,
                caller,
                error_shape(endpoint.path),
                self._settings.keep_alive_seconds,
                self._settings.node_headers,
            )

        return handle

    async def _prepare(
        self, endpoint: Endpoint, request: Request
    ) -> tuple[Reply | PoolingReply | Response, bytes | bytearray]:
        def prepare(
            body: Any, history: bytes | None, pictures: "Pictures | None"
        ) -> Reply | PoolingReply | Response:
            body = body or parse_body(data, endpoint.body)
            offer = request.scope["offer"] = menu.pick(body.model, endpoint.tasks)
            answer = endpoint.prepare(body, self._context(offer, request, history, pictures))
            return answer if isinstance(answer, Reply | PoolingReply) else json_response(answer)

        limits = self._settings.max_body_bytes, self._settings.upload_patience_s
        tenant = bill.tenant.name if (bill := request.scope["bill"]) else ""
        with self._workers.place(tenant) as place:
            data = await read_body(request, *limits, place.hold)
            menu = Menu(self._catalog, bill)
            if not (self._stored and endpoint.body is responses.ResponsesRequest):
                return await with_images(place, len(data), partial(prepare, None, None)), data
            # No thread waits for the store.
            body = await place.run(partial(parse_body, data, responses.ResponsesRequest))
            room = self._settings.max_body_bytes - len(data)
            history = await self._stored.history(request, body.previous_response_id, room)
            place.hold(size := len(data) + len(history))
            return await with_images(place, size, partial(prepare, body, history)), data

    def _context(
        self, offer: Offer, request: Request, history: bytes | None, pictures: "Pictures | None"
    ) -> Context:
        model, request_id = offer.model, request.scope["request_id"]
        builder = replace(
            model.builder,
            context_tokens=offer.context_tokens,
            adapter=offer.adapter,
            adapter_name=offer.adapter_name,
            pictures=pictures,
        )
        return Context(builder, offer.name, request_id, self._hosted_tools, history, model)


def error_shape(path: str) -> ErrorShape:
    return anthropic.anthropic_error if path.startswith("/v1/messages") else openai_error


def _caller(request: Request) -> Caller:
    parent = _TRACEPARENT.fullmatch(request.headers.get("traceparent", ""))
    gateway_id = request.headers.get("x-request-id", "")[:_LONGEST_GATEWAY_ID]
    request_id, bill = request.scope["request_id"], request.scope["bill"]
    if trace := request.scope.get("trace"):
        trace = partial(trace, request.scope["offer"].name)
    return Caller(request_id, parent[0] if parent else None, gateway_id or None, bill, trace)
