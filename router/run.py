"""One request on the fleet. When its node dies or leaves, it goes on from its tokens elsewhere."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Protocol

from msgspec.structs import replace

from ..common.errors import RequestError
from ..protocol.generation import Request, Token
from ..protocol.messages import ADAPTER_CHANGED, Cancel, Failure, Output
from .adapters import AdapterResolver
from .contract import Caller
from .dispatch import commit
from .links import Link, Loss, NodeLinks
from .metrics import RouterMetrics
from .placement import Placement, PlacementQuery, TypicalOutput, overbooking
from .progress import Progress
from .record import RequestRecord
from .settings import FleetSettings
from .ticket import Ticket
from .view import NodeView
from .waiting import WaitingRoom

log = logging.getLogger(__name__)

_NODE_POLL_S = 0.05
_MOVE_RETRY_S = 0.25
_SHUN_S = 1.0  # with no other node, one that refused is asked again after this long
_MAX_DEATHS = 2  # in a row; the request itself may be what kills them


class Placer(Protocol):
    """What a run needs of its fleet."""

    settings: FleetSettings
    nodes: NodeLinks
    metrics: RouterMetrics
    queue: WaitingRoom
    typical_output: TypicalOutput
    resolver: AdapterResolver | None

    async def choose(
        self, ticket: Ticket, *, admitted: bool
    ) -> tuple[PlacementQuery, Placement] | None: ...


@dataclass
class _Attempt:
    key: str
    decode: Link
    prefill: Link | None
    promised: list[bytes]
    started: bool = False  # the node has begun to compute it
    fruitful: bool = False  # and has given it a token

    def prompt_is_over(self) -> None:
        (self.prefill or self.decode).view.withdraw(self.promised)
        if self.prefill:
            self.prefill.send(Cancel(self.key))
        self.prefill, self.promised = None, []

    def end(self) -> None:
        self.prompt_is_over()
        self.decode.send(Cancel(self.key))
        del self.decode.listeners[self.key]


class LiveRun:
    def __init__(
        self, fleet: Placer, request: Request, caller: Caller, produced: Sequence[int] = ()
    ) -> None:
        self.decode_node = ""
        self.prefill_node: str | None = None
        self.cached_tokens = 0
        self._fleet, self._request = fleet, request
        self._progress = Progress(request.sampling.n)
        self._ticket = Ticket(request, self._progress, caller.party, accepted=caller.accepted)
        if produced:
            self._progress.accept([Token(0, at, token) for at, token in enumerate(produced)])
            self._ticket.under_way = True
        if bill := caller.bill:
            self._ticket.tenant, self._ticket.weight = bill.tenant.name, bill.tenant.weight
        self._record = RequestRecord(fleet.metrics, caller, request, bool(produced))
        self._attempt: _Attempt | None = None
        self._placing: asyncio.Task[None] | None = None
        self._unread: list[Token] = []
        self._max_unread = fleet.settings.max_unread // (1 + (request.sampling.logprobs or 0))
        self._paused = False  # until its client has caught up
        # It has one reader, and an `Event` would cost a tenth of the router's time for a token.
        self._new_future = asyncio.get_running_loop().create_future
        self._changed: asyncio.Future[None] = self._new_future()
        self._error: RequestError | None = None
        self._refusal: RequestError | None = None
        self._closed, self._arrived_at = False, asyncio.get_running_loop().time()
        self._deaths, self._waited_s = 0, 0.0  # since its last token

    async def begin(self) -> None:
        """Return once the request is accepted, so that a refusal can be an HTTP status."""
        try:
            turn = self._fleet.queue.enter(self._ticket)
        except RequestError as error:
            self._error = error  # or it would be recorded as a client that hung up
            raise
        waits = not turn.done() and self._patience_s is None
        if waits and (node := self._fleet.queue.admission.likeliest_node(self._ticket)):
            self.decode_node, self._placing = node.url, asyncio.create_task(self._place(turn))
            return  # so that a stream can keep its connection alive while it waits
        await self._place(turn)
        while not self._ticket.under_way:
            await self._wait()

    async def __aiter__(self) -> AsyncIterator[list[Token]]:
        while self._unread or not self._progress.done:
            if self._paused and not (self._closed or self._progress.done):
                self._paused, self._placing = False, asyncio.create_task(self._place())
            if self._unread:
                tokens, self._unread = self._unread, []
                yield tokens
            else:
                await self._wait()

    def stop_choice(self, choice: int) -> None:
        self._progress.finish(choice, "stop")
        self._unread = [token for token in self._unread if token.choice != choice]
        if self._attempt:
            self._attempt.decode.send(Cancel(self._attempt.key, choice))

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._stop()
        if self._progress.done:
            tokens = self._progress.tokens // self._request.sampling.n
            self._fleet.typical_output.note(tokens)
            cut_short = self._progress.reason == "length"
            self._fleet.queue.admission.replies.note(tokens, cut_short=cut_short)
        self._record.end(self._progress, self._error)

    def on_output(self, output: Output) -> None:
        assert self._attempt
        if output.failure:
            self._refused(output.failure, self._attempt.decode.view)
            return
        self._ticket.under_way, self._attempt.started = True, not output.queued
        if output.timings:
            self._attempt.prompt_is_over()
            if not self._progress.tokens:
                self.cached_tokens = output.timings.cached_tokens
        if tokens := self._progress.accept(output.tokens):
            self._attempt.fruitful, self._deaths, self._waited_s = True, 0, 0.0
            self._record.heard(output, len(tokens))
            if self._ticket.tenant:
                self._fleet.queue.admission.shares.charge(self._ticket, len(tokens))
            self._unread += tokens
            if self._progress.done:  # its client may take its time to read them
                self._fleet.queue.leave(self._ticket)
            elif len(self._unread) > self._max_unread:
                self._paused = True
                self._leave_node("paused")
        self._wake()

    def on_lost(self, loss: Loss) -> None:
        assert self._attempt
        # A request that kills nodes does so each time that it is computed, before its next token.
        self._deaths += loss == "died" and self._attempt.started and not self._attempt.fruitful
        # A beam search has no token to show for its first node's work.
        limit = _MAX_DEATHS + self._request.sampling.beam_search
        if self._deaths >= limit and not self._progress.done:
            message = f"{self._deaths} nodes died in a row while they were computing this request"
            self._fail(RequestError(message, code="nodes_died", status=500))
        else:
            self._resume(loss)

    def on_leaving(self) -> None:
        movable = self._ticket.under_way and not self._progress.done  # else the node refuses it
        if movable and (self._placing is None or self._placing.done()):
            self._placing = asyncio.create_task(self._move())

    def _refused(self, failure: Failure, node: NodeView) -> None:
        if failure.kind == "invalid":
            self._fail(RequestError(failure.message, param=failure.param, code=failure.code))
            return
        if failure.kind == "overloaded":
            self._refusal = RequestError(failure.message, code="overloaded", status=429)
        self._ticket.shunned.add(node)
        self._resume("refused", failure.code == ADAPTER_CHANGED)

    def _resume(self, cause: str, adapter_changed: bool = False) -> None:
        self._leave_node(cause)
        if not self._progress.done:
            placing = self._place_with_new_adapter() if adapter_changed else self._place()
            self._placing = asyncio.create_task(placing)

    async def _place_with_new_adapter(self) -> None:
        """It was replaced before the node could load it, or else that node's files are behind."""
        assert self._fleet.resolver
        try:
            request = await self._fleet.resolver.with_digest(self._request)
        except RequestError as error:
            self._fail(error)
            return
        if request.adapter != self._request.adapter:
            self._request = self._ticket.request = request
            self._ticket.shunned.clear()
        await self._place()

    def _leave_node(self, cause: str) -> None:
        assert self._attempt
        self._ticket.last = self._attempt.decode.view
        self._stop()
        if not self._progress.done:
            self._record.moved(cause)

    async def _place(self, turn: asyncio.Future[bool] | None = None) -> None:
        polls = count(1)
        try:
            while not (choice := await self._choose_in_turn(turn)) and not self._progress.done:
                turn = None
                self._fleet.queue.leave(self._ticket)
                if self._refusal and self._ticket.refusable:
                    raise self._refusal
                if self._waited_s >= self._fleet.settings.node_wait_s:
                    raise RequestError("no node can take the request", code="no_node", status=503)
                await asyncio.sleep(_NODE_POLL_S)
                self._waited_s += _NODE_POLL_S
                if next(polls) * _NODE_POLL_S >= _SHUN_S:
                    self._ticket.shunned.clear()
        except RequestError as error:
            self._fleet.queue.leave(self._ticket)
            self._error = error
            self._wake()
        else:
            if not self._progress.done and choice:
                self._send(*choice)

    async def _choose_in_turn(
        self, turn: asyncio.Future[bool] | None
    ) -> tuple[PlacementQuery, Placement] | None:
        turn = turn or self._fleet.queue.enter(self._ticket)
        if not turn.done():
            await asyncio.wait([turn], timeout=(patience_s := self._patience_s))
            if not turn.done():
                message = f"no node had room for the request within {patience_s:g} s"
                raise RequestError(message, code="overloaded", status=429)
        if not turn.result() or self._progress.done:
            return None
        return await self._fleet.choose(self._ticket, admitted=True)

    @property
    def _patience_s(self) -> float | None:
        """No limit, once its client is being served."""
        served = not self._ticket.refusable or self._fleet.queue.admission.has_company(self._ticket)
        return None if served else self._fleet.settings.queue_timeout_s

    async def _move(self) -> None:
        """Leave a draining node, with the KV, if a peer has room. Otherwise stay for now."""
        assert self._attempt
        self._ticket.last = self._attempt.decode.view
        choice = await self._fleet.choose(self._ticket, admitted=False)
        if choice and not self._progress.done:
            query, placement = choice
            if not overbooking(placement.decode.node, query.tokens, min(query.choices, 1)):
                self._attempt.end()
                self._record.moved("drained")
                self._send(query, placement)
                return
        await asyncio.sleep(_MOVE_RETRY_S)

    def _send(self, query: PlacementQuery, placement: Placement) -> None:
        key, links = secrets.token_hex(8), self._fleet.nodes.links
        generate, job = commit(key, self._request, self._ticket.outputs, query, placement)
        self._fleet.queue.admission.placed(self._ticket, placement.decode.node)
        decode = links[placement.decode.node]
        prefill = links[placement.prefill.node] if placement.prefill else None
        if prefill and job:
            prefill.send(job)
        if "waited" in decode.view.info.features:
            waited_s = asyncio.get_running_loop().time() - self._arrived_at
            generate = replace(generate, waited_s=waited_s)
        decode.send(generate)
        decode.listeners[key] = self
        (prefill or decode).view.promise(query.probes.keys)
        self._attempt = _Attempt(key, decode, prefill, query.probes.keys)
        self.decode_node, self.prefill_node = decode.view.url, prefill.view.url if prefill else None
        self._record.placed(placement)

    def _wait(self) -> asyncio.Future[None]:
        if self._error:
            raise self._error
        self._changed = self._new_future()
        return self._changed

    def _wake(self) -> None:
        if not self._changed.done():
            self._changed.set_result(None)

    def _fail(self, error: RequestError) -> None:
        self._stop()
        self._error = error
        self._wake()

    def _stop(self) -> None:
        if self._placing:
            self._placing.cancel()
        if self._attempt:
            self._attempt.end()
        self._attempt = self._placing = None
        self._fleet.queue.leave(self._ticket)
