"""A background response's events, streamed from the store by whichever router is asked."""

import asyncio

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ...cluster.response_store import ResponseStore
from ...common.errors import RequestError
from ..api.dialect import named_event
from ..api.exchange import STREAM_HEADERS, hang_up, race
from ..api.openai import openai_error

_POLL_S = 0.1  # a blocking read would take a connection for each stream
_OUTAGE_PATIENCE_S = 30.0


class Following(Response):
    def __init__(
        self, store: ResponseStore, tenant: str, response_id: str, first: int, keep_alive_s: float
    ) -> None:
        super().__init__()
        self._store, self._name = store, (tenant, response_id)
        self._next, self._keep_alive_s = first, keep_alive_s

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = [(name.encode(), value.encode()) for name, value in STREAM_HEADERS.items()]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await race(self._follow(send), hang_up(receive))

    async def _follow(self, send: Send) -> None:
        now, more = asyncio.get_running_loop().time, True
        read_at = sent_at = now()
        while more:
            try:
                events, more = await self._store.events(*self._name, self._next)
                self._next, read_at = self._next + len(events), now()
            except RequestError as error:
                more = now() - read_at < _OUTAGE_PATIENCE_S
                events = [] if more else [named_event({"type": "error"} | openai_error(error))]
            if events or not more or now() - sent_at >= self._keep_alive_s:
                body, sent_at = b"".join(events) or b": keep-alive\n\n" * more, now()
                await send({"type": "http.response.body", "body": body, "more_body": more})
            if more and not events:
                await asyncio.sleep(_POLL_S)
