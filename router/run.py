"""One request on the fleet. When its node dies or leaves, it goes on from its tokens elsewhere."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator, Collection
from dataclasses import dataclass
from itertools import count
from typing import Protocol

from ..common.errors import RequestError
from ..protocol.generation import Request, Token
from ..protocol.messages import Cancel, Failure, Output
from .contract import Caller
from .dispatch import commit
from .links import Link, Loss, NodeLinks
from .metrics import RouterMetrics
from .placement import Placement, PlacementQuery, TypicalOutput, overbooking
from .progress import Progress
from .record import RequestRecord
from .settings import FleetSettings
from .view import NodeView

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
    typical_output: TypicalOutput

    async def choose(
        self,
        request: Request,
        outputs: dict[int, list[int]] | None,
        *,
        shunned: Collection[NodeView],
        last: NodeView | None,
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
    def __init__(self, fleet: Placer, request: Request, caller: Caller) -> None:
        self.decode_node = ""
        self.prefill_node: str | None = None
        self.cached_tokens = 0
        self._fleet, self._request = fleet, request
        self._progress = Progress(request.sampling.n)
        self._record = RequestRecord(fleet.metrics, caller, len(request.prompt))
        self._attempt: _Attempt | None = None
        self._placing: asyncio.Task[None] | None = None
        self._unread: list[Token] = []
        # It has one reader, and an `Event` would cost a tenth of the router's time for a token.
        self._new_future = asyncio.get_running_loop().create_future
        self._changed: asyncio.Future[None] = self._new_future()
        self._error: RequestError | None = None
        self._shunned: set[NodeView] = set()
        self._refusal: RequestError | None = None
        self._accepted = self._closed = False
        self._deaths, self._waited_s = 0, 0.0  # since its last token

    async def begin(self) -> None:
        """Return once a node has accepted the request, so that a refusal can be an HTTP status."""
        await self._place(last=None)
        while not self._accepted:
            await self._wait()

    async def __aiter__(self) -> AsyncIterator[list[Token]]:
        while self._unread or not self._progress.done:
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
            self._fleet.typical_output.note(self._progress.tokens // self._request.sampling.n)
        self._record.end(self._progress, self._error)

    def on_output(self, output: Output) -> None:
        assert self._attempt
        if output.failure:
            self._refused(output.failure, self._attempt.decode.view)
            return
        self._accepted, self._attempt.started = True, not output.queued
        if output.timings:
            self._attempt.prompt_is_over()
            if not self._progress.tokens:
                self.cached_tokens = output.timings.cached_tokens
        if tokens := self._progress.accept(output.tokens):
            self._attempt.fruitful, self._deaths, self._waited_s = True, 0, 0.0
            self._record.heard(output)
            self._unread += tokens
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
        under_way = self._accepted and not self._progress.done  # else the node will refuse it
        if under_way and (self._placing is None or self._placing.done()):
            self._placing = asyncio.create_task(self._move())

    def _refused(self, failure: Failure, node: NodeView) -> None:
        if failure.kind == "invalid":
            self._fail(RequestError(failure.message, param=failure.param, code=failure.code))
            return
        if failure.kind == "overloaded":
            self._refusal = RequestError(failure.message, code="overloaded", status=429)
        self._shunned.add(node)
        self._resume("refused")

    def _resume(self, cause: str) -> None:
        assert self._attempt
        last = self._attempt.decode.view
        self._stop()
        if not self._progress.done:
            self._record.moved(cause)
            self._placing = asyncio.create_task(self._place(last))

    async def _place(self, last: NodeView | None) -> None:
        polls = count(1)
        try:
            while not self._progress.done and (choice := await self._choose(last)) is None:
                if self._refusal and not self._accepted:
                    raise self._refusal
                if self._waited_s >= self._fleet.settings.node_wait_s:
                    raise RequestError("no node can take the request", code="no_node", status=503)
                await asyncio.sleep(_NODE_POLL_S)
                self._waited_s += _NODE_POLL_S
                if next(polls) * _NODE_POLL_S >= _SHUN_S:
                    self._shunned.clear()
        except RequestError as error:
            self._error = error
            self._wake()
        else:
            if not self._progress.done and choice:
                self._send(*choice)

    async def _move(self) -> None:
        """Leave a draining node, with the KV, if a peer has room. Otherwise stay for now."""
        assert self._attempt
        choice = await self._choose(self._attempt.decode.view)
        if choice and not self._progress.done:
            query, placement = choice
            if not overbooking(placement.decode.node, query.tokens, min(query.choices, 1)):
                self._attempt.end()
                self._record.moved("drained")
                self._send(query, placement)
                return
        await asyncio.sleep(_MOVE_RETRY_S)

    async def _choose(self, last: NodeView | None) -> tuple[PlacementQuery, Placement] | None:
        outputs = self._outputs()
        return await self._fleet.choose(self._request, outputs, shunned=self._shunned, last=last)

    def _outputs(self) -> dict[int, list[int]] | None:
        return self._progress.outputs if self._accepted else None

    def _send(self, query: PlacementQuery, placement: Placement) -> None:
        key, links = secrets.token_hex(8), self._fleet.nodes.links
        generate, job = commit(key, self._request, self._outputs(), query, placement)
        decode = links[placement.decode.node]
        prefill = links[placement.prefill.node] if placement.prefill else None
        if prefill and job:
            prefill.send(job)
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
