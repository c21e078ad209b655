"""What a store adds to the Responses API."""

import asyncio
import re
from dataclasses import dataclass

import msgspec
from fastapi import FastAPI, Request, Response
from prometheus_client import Counter, Gauge

from ...cluster.response_store import ResponseStore
from ...common.errors import RequestError
from ...text.checked import bad_field
from ...text.reader import Delta
from ..api.dialect import encode, json_response
from ..api.responses import NO_HISTORY
from ..api.responses.reply import ResponsesReply
from ..contract import Caller
from ..served import ServedModel
from ..tenancy.tenancy import Tenancy
from ..tenancy.tenant import OPERATOR
from .background import Background
from .following import Following
from .work import ending_of

_ID = re.compile(r"resp_[0-9a-f]{32}")
_TRUE = msgspec.Raw(b"true")


@dataclass(frozen=True)
class StoreSettings:
    url: str
    expiry_s: int
    keep_alive_s: float = 5.0


class StoredResponses:
    """A response's id and history do not depend on its model; who may go on with it does."""

    store: ResponseStore  # the first model's serves for all but background work

    def __init__(self, settings: StoreSettings, tenancy: Tenancy | None) -> None:
        self._settings, self._tenancy, self._keep_alive_s = settings, tenancy, settings.keep_alive_s
        self.backgrounds: dict[str, Background] = {}  # by model

    def add(self, model: ServedModel, tokenizer_digest: str) -> Background:
        """The caller runs what this returns."""
        name, registry = model.name, model.registry

        def counter(metric: str, meaning: str) -> Counter:
            return Counter(metric, meaning, ["model_name"], registry=registry).labels(name)

        errors = counter("batonkv_response_store_errors", "Calls to the store that failed.")
        takeovers = counter("batonkv_background_takeovers", "Background responses taken over.")
        url, expiry_s = self._settings.url, self._settings.expiry_s
        store = ResponseStore(url, expiry_s, f"{tokenizer_digest}:{name}", errors)
        if not self.backgrounds:
            self.store = store
        background = self.backgrounds[name] = Background(store, model, self._tenancy, takeovers)
        Gauge(
            "batonkv_background_responses", "Unfinished here.", ["model_name"], registry=registry
        ).labels(name).set_function(lambda: len(background.running))
        return background

    async def history(self, request: Request, previous_id: str | None, room: int) -> bytes:
        """The items that lead up to a request's input, in at most `room` bytes."""
        if previous_id is None:
            return NO_HISTORY
        param, status, history = "previous_response_id", None, None
        if _ID.fullmatch(previous_id):
            status, history = await self.store.read(
                _tenant(request), previous_id, "status", "history"
            )
        if not status:
            message = f"{param}: {_missing(previous_id).message}"
            raise RequestError(message, param=param, code="previous_response_not_found")
        if status not in (b"completed", b"incomplete") or not history:
            raise bad_field(param, f"that response's status is {status.decode()}")
        if len(history) > room:
            message = f"{param}: with its history, the request is larger than a body may be"
            raise RequestError(message, param=param, status=413)
        return history

    async def take(
        self,
        request: Request,
        model: ServedModel,
        reply: ResponsesReply,
        body: bytes,
        caller: Caller,
    ) -> Response | None:
        """Answers for a background response. Any other is stored just before its reply ends."""
        tenant, begun = _tenant(request), reply.begun

        async def save(deltas: list[Delta]) -> None:
            await asyncio.to_thread(reply.take_all, deltas)
            try:
                await self.store.save(tenant, begun.id, ending_of(reply))
            except RequestError:  # most clients store only by default, and want the reply
                begun.store = False

        if not begun.background:
            reply.before_end = save if begun.store else None
            return None
        await self.backgrounds[model.name].begin(tenant, reply, body, caller)
        if reply.stream:
            return Following(self.store, tenant, begun.id, 0, self._keep_alive_s)
        return json_response(begun)

    def add_routes(self, app: FastAPI) -> None:
        app.get("/v1/responses/{response_id}")(self.retrieve)
        app.post("/v1/responses/{response_id}/cancel")(self.cancel)
        app.delete("/v1/responses/{response_id}")(self.delete)

    async def retrieve(
        self,
        response_id: str,
        request: Request,
        stream: str = "false",
        starting_after: str | None = None,
    ) -> Response:
        """A stored response, or with `stream=true` a background response's events."""
        if stream.lower() not in ("true", "false"):
            raise bad_field("stream", "must be true or false")
        if starting_after is not None and not re.fullmatch(r"-1|[0-9]{1,15}", starting_after):
            raise bad_field("starting_after", "must be the sequence_number of an event")
        response = await self._response(request, response_id)
        if stream.lower() == "false":
            return Response(response, media_type="application/json")
        if _fields(response)["background"] != _TRUE:
            raise bad_field("stream", "only a background response can be streamed again")
        first = int(starting_after or -1) + 1
        return Following(self.store, _tenant(request), response_id, first, self._keep_alive_s)

    async def cancel(self, response_id: str, request: Request) -> Response:
        """Stop a background response. One that has ended is returned as it is."""
        fields = _fields(await self._response(request, response_id))
        if fields["background"] != _TRUE:
            raise RequestError("only a background response can be cancelled")
        cancelled = encode(fields | {"status": "cancelled"})
        if not (response := await self.store.cancel(_tenant(request), response_id, cancelled)):
            raise _missing(response_id)
        return Response(response, media_type="application/json")

    async def delete(self, response_id: str, request: Request) -> Response:
        """Forget a response, and stop it if it is running."""
        if not (
            _ID.fullmatch(response_id) and await self.store.delete(_tenant(request), response_id)
        ):
            raise _missing(response_id)
        return json_response({"id": response_id, "object": "response", "deleted": True})

    async def _response(self, request: Request, response_id: str) -> bytes:
        if _ID.fullmatch(response_id):
            (response,) = await self.store.read(_tenant(request), response_id, "response")
            if response:
                return response
        raise _missing(response_id)


def _fields(response: bytes) -> dict[str, msgspec.Raw]:
    """Left as JSON, since decoding a client's largest `metadata` would hold the event loop."""
    return msgspec.json.decode(response, type=dict[str, msgspec.Raw])


def _tenant(request: Request) -> str:
    bill = request.scope["bill"]
    return (bill.tenant if bill else OPERATOR).name


def _missing(response_id: str) -> RequestError:
    message = f"no response {response_id[:100]!r} is stored for this key; it may have expired"
    return RequestError(message, code="response_not_found", status=404)
