"""A router's background responses: those that it was asked for, and those that it takes over."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import replace

import msgspec
from prometheus_client import Counter

from ...cluster.response_store import LEASE_S, Lease, ResponseStore, Unfinished
from ...common.errors import RequestError
from ...protocol.generation import Request
from ..api.body import parse_body
from ..api.dialect import Context, encode, reported
from ..api.responses import ResponsesRequest, prepare
from ..api.responses.reply import ModelResponse, ResponsesReply, failure_event, with_error
from ..contract import Caller, Run
from ..served import ServedModel
from ..tenancy.tenancy import Tenancy
from .work import Work, failed_ending, split_events

log = logging.getLogger(__name__)

_SWEEP_S = 0.5
_HAND_OVER_S = 2.0


class _WithImages(msgspec.Struct):
    """A router that knows no images cannot read this. From a bare request it would drop them."""

    request_v2: Request | None = None


def _stored(request: Request) -> bytes:
    return encode(_WithImages(request) if request.images else request)


def _request_in(stored: bytes) -> Request:
    wrapped = msgspec.json.decode(stored, type=_WithImages).request_v2
    return wrapped or msgspec.json.decode(stored, type=Request)


class Background:
    def __init__(
        self,
        store: ResponseStore,
        model: ServedModel,
        tenancy: Tenancy | None,
        takeovers: Counter,
    ) -> None:
        self._store, self.model, self._tenancy, self._takeovers = store, model, tenancy, takeovers
        self._fleet = model.fleet
        self.running: set[asyncio.Task[None]] = set()

    async def begin(self, tenant: str, reply: ResponsesReply, body: bytes, caller: Caller) -> None:
        """It is admitted like any request, so that the backlog has the same bounds."""
        request = reply.jobs[0].request
        run = await self._fleet.start(request, caller)
        try:
            work = Unfinished(encode(reply.begun), body, reply.earlier, _stored(request))
            opening = split_events(reply.opening())
            lease = await self._store.begin(tenant, reply.begun.id, work, opening)
        except BaseException:
            run.close()
            raise
        if caller.bill:
            caller.bill.refundable = False
        self._start(Work(reply, caller), lease, run)

    async def run(self) -> None:
        with suppress(RequestError):
            await self._store.warn_if_it_evicts()
        while True:
            try:
                while self._fleet.ready and (claimed := await self._store.claim()):
                    await self._take_over(*claimed)
            except RequestError:
                await self._wait_out_outage()
            await asyncio.sleep(_SWEEP_S)

    async def hand_over(self) -> None:
        for task in self.running:
            task.cancel()
        if self.running:
            await asyncio.wait(self.running, timeout=_HAND_OVER_S)

    async def _wait_out_outage(self) -> None:
        """It ends every lease, so the routers that live get the time to renew theirs."""
        while not await self._store.answers():
            await asyncio.sleep(_SWEEP_S)
        await asyncio.sleep(LEASE_S)

    async def _take_over(self, lease: Lease, stored: Unfinished) -> None:
        request_id = lease.response_id.removeprefix("resp_")
        try:
            request = _request_in(stored.request)
            tenancy, prepaid = self._tenancy, len(request.prompt)
            bill = tenancy.reopen_bill(lease.tenant, self.model.name, prepaid) if tenancy else None
            caller = Caller(request_id, None, bill=bill)
            work = await asyncio.to_thread(self._rebuild, stored, request, caller)
        except Exception as cause:
            await self._give_up(lease, stored, reported(cause, request_id))
            return
        log.info("taking over %s after %d tokens", lease.response_id, len(stored.tokens))
        self._takeovers.inc()
        self._start(work, lease, None)

    def _rebuild(self, stored: Unfinished, request: Request, caller: Caller) -> Work:
        # It serves only to read replies: the stored request has the prompt, images and limits.
        builder = replace(self.model.builder, context_tokens=2**31, pictures={})
        context = Context(builder, "", caller.request_id, history=stored.history, served=self.model)
        reply = prepare(parse_body(stored.body, ResponsesRequest), context)
        # Made anew, it would have another seed, and perhaps another date in its prompt.
        reply.jobs = [replace(reply.jobs[0], request=request)]
        reply.begun = msgspec.json.decode(stored.response, type=ModelResponse)
        reply.usage.prompt_tokens = len(request.prompt)
        reply.usage.cached_tokens = stored.cached_tokens
        return Work(reply, caller, stored.tokens)

    async def _give_up(self, lease: Lease, stored: Unfinished, error: RequestError) -> None:
        log.warning("cannot take over %s: %s", lease.response_id, error.message)
        with suppress(msgspec.MsgspecError):  # a damaged record is left to expire
            response = with_error(msgspec.json.decode(stored.response, type=ModelResponse), error)
            event = failure_event(lease.events, response, error)
            await self._store.advance(lease, (), [event], 0, failed_ending(response))

    def _start(self, work: Work, lease: Lease, run: Run | None) -> None:
        task = asyncio.create_task(work.run(self._fleet, self._store, lease, run))
        self.running.add(task)
        task.add_done_callback(self.running.discard)
