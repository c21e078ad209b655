"""Texts wait here, cut into parts, until a node is about to run out of work.

Parts take the same turns as generations do: by priority, by their tenants' shares, and a wide
request after narrow ones. When a node is lost, only the parts that it had are sent again.
"""

import asyncio
import secrets
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from ...common.errors import RequestError
from ...protocol.generation import Request, Sampling
from ...protocol.messages import Cancel, Output, Pool
from ...protocol.pooling import FEATURE, VECTOR_DTYPE, Text, in_batches
from ...text.pooling import Vectors
from ..contract import Caller
from ..fleet import LiveFleet
from ..links import Link, Loss
from ..progress import Progress
from ..ticket import Ticket
from ..view import Claim, NodeView

_PART_TOKENS, _PART_TEXTS = 512, 64  # a node joins parts into steps of its own size
_STEPS_AHEAD = 3  # enough to keep a node busy; whatever comes next waits behind them
_LOOK_AHEAD = 16  # parts, for one that can use a node which those before it cannot
_POLL_S = 0.25
_MAX_DEATHS = 2  # the part itself may be what kills them
_NO_SAMPLING = Sampling(max_tokens=0, seed=0)


@dataclass(eq=False)
class Job:
    """One request's texts."""

    texts: list[Text]
    priority: int
    caller: Caller
    nodes: dict[str, None] = field(default_factory=dict)  # the URLs of those that took part
    resumes: list[str] = field(default_factory=list)
    billed: int = 0
    fingerprint: str = ""  # vectors are comparable only if the same weights made them
    shunned: set[NodeView] = field(default_factory=set)
    unqueued: deque[list[Text]] = field(default_factory=deque)
    open: set["_Part"] = field(default_factory=set)  # queued, or on a node
    vectors: list[bytes] = field(default_factory=list)  # by part
    error: RequestError | None = None
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class _Part:
    def __init__(self, queue: "PoolingQueue", job: Job, texts: list[Text]) -> None:
        self._queue, self.job, self.texts, self.index = queue, job, texts, len(job.vectors)
        tokens = [token for text in texts for token in text.tokens]
        request = Request(prompt=tokens, sampling=_NO_SAMPLING, priority=job.priority)
        self.ticket, self.tokens = Ticket(request, Progress(0), job), len(tokens)
        if bill := job.caller.bill:
            self.ticket.tenant, self.ticket.weight = bill.tenant.name, bill.tenant.weight
        self.link: Link | None = None
        self.key, self._started, self._deaths = "", False, 0

    def on_output(self, output: Output) -> None:
        assert self.link
        if output.vectors is not None:
            self.job.vectors[self.index] = output.vectors
            self._queue.close(self)
            if not self.job.open:
                self.job.ended.set()
        elif not (failure := output.failure):
            self._started = True
        elif failure.kind == "invalid":
            self._fail(RequestError(failure.message, param=failure.param, code=failure.code))
        else:
            self.job.shunned.add(self.link.view)
            self._queue.resume(self, "refused")

    def on_leaving(self) -> None:
        """A node that leaves finishes what it has."""

    def on_lost(self, loss: Loss) -> None:
        self._deaths += loss == "died" and self._started
        self._started = False
        if self._deaths < _MAX_DEATHS:
            self._queue.resume(self, loss)
        else:
            message = f"{self._deaths} nodes died in a row while they were computing this request"
            self._fail(RequestError(message, code="nodes_died", status=500))

    def _fail(self, error: RequestError) -> None:
        self.job.error = error
        self.job.ended.set()


class PoolingQueue:
    """Takes the place of `fleet`'s admission, which a model that never generates leaves unused."""

    def __init__(self, fleet: LiveFleet) -> None:
        self.fleet, self._shares = fleet, fleet.queue.admission.shares
        self._waiting: dict[Ticket, _Part] = {}
        self._sent = Counter[NodeView]()  # tokens, from this router
        self._stirred = False
        fleet.nodes.on_change = self._stir

    async def run(self, job: Job) -> Vectors:
        """A row for each text, or a `RequestError`."""
        try:
            self._begin(job)
            self._refuse_if_full(job)
            self._dispatch()
            await self._wait(job)
        finally:
            self._withdraw(job)
        return np.frombuffer(b"".join(job.vectors), VECTOR_DTYPE).reshape(len(job.texts), -1)

    def close(self, part: _Part) -> None:
        part.job.open.discard(part)
        self._waiting.pop(part.ticket, None)
        self._shares.discard(part.ticket)
        if link := part.link:
            link.send(Cancel(part.key))
            del link.listeners[part.key]
            self._sent -= Counter({link.view: part.tokens})
            part.link = None
        self._stir()

    def resume(self, part: _Part, cause: str) -> None:
        self.close(part)
        self.fleet.metrics.resumes[cause].inc()
        part.job.resumes.append(cause)
        self._enqueue(part)

    def _begin(self, job: Job) -> None:
        job.unqueued = deque(in_batches(job.texts, _PART_TOKENS, _PART_TEXTS))
        job.vectors, job.fingerprint = [], ""
        self._enqueue_next(job)

    def _withdraw(self, job: Job) -> None:
        for part in list(job.open):
            self.close(part)

    def _enqueue_next(self, job: Job) -> None:
        """One at a time, so that the queue's length counts requests."""
        if job.unqueued:
            self._enqueue(_Part(self, job, job.unqueued.popleft()))
            job.vectors.append(b"")

    def _enqueue(self, part: _Part) -> None:
        part.job.open.add(part)
        self._waiting[part.ticket] = part
        self._shares.add(part.ticket)

    def _refuse_if_full(self, job: Job) -> None:
        (part,), places = job.open, sum(view.info.max_queued for view in self._nodes())
        if 0 < places < self._shares.waiting and not (
            self._shares.is_within_its_share(part.ticket, places)
        ):
            raise RequestError("every node's queue is full", code="overloaded", status=429)

    async def _wait(self, job: Job) -> None:
        settings, waited_s, stranded_s = self.fleet.settings, 0.0, 0.0
        while True:
            try:
                await asyncio.wait_for(job.ended.wait(), _POLL_S)
                break
            except TimeoutError:
                waited_s += _POLL_S
            queued = [part for part in job.open if not part.link]
            is_stranded = any(not self._able(part) for part in queued)
            stranded_s = stranded_s + _POLL_S if is_stranded else 0
            if stranded_s > settings.node_wait_s:
                raise RequestError("no node can take the request", code="no_node", status=503)
            patience_s = settings.queue_timeout_s
            if patience_s is not None and waited_s > patience_s and not (job.nodes or is_stranded):
                message = f"no node had room for the request within {patience_s:g} s"
                raise RequestError(message, code="overloaded", status=429)
            fingerprints = {view.fingerprint for view in self._nodes()}
            if (
                is_stranded
                and job.fingerprint
                and fingerprints
                and not (job.fingerprint in fingerprints or job.ended.is_set())
            ):  # a rollout has taken the last node with its weights
                self._withdraw(job)
                self._begin(job)
            job.shunned.clear()
            self._stir()
        if job.error:
            raise job.error

    def _stir(self) -> None:
        """Look for room again, once for all that happens in this pass of the loop."""
        if self._waiting and not self._stirred:
            self._stirred = True
            asyncio.get_running_loop().call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._stirred = False
        while turn := self._next_turn():
            self._send(*turn)

    def _next_turn(self) -> tuple[_Part, NodeView] | None:
        free = {
            view for view in self._nodes() if self._sent[view] < _STEPS_AHEAD * view.info.num_blocks
        }
        for ticket in islice(self._shares.line(), _LOOK_AHEAD if free else 0):
            part = self._waiting[ticket]
            if nodes := [view for view in self._able(part) if view in free]:
                return part, min(nodes, key=_backlog_s)
        return None

    def _send(self, part: _Part, view: NodeView) -> None:
        job, ticket = part.job, part.ticket
        if not ticket.under_way:
            self._enqueue_next(job)  # first, so that its tenant never seems to have paused
        del self._waiting[ticket]
        self._shares.admit(ticket)
        ticket.under_way = True
        part.link, part.key = self.fleet.nodes.links[view], secrets.token_hex(8)
        part.link.listeners[part.key] = part
        part.link.send(Pool(part.key, part.texts, job.priority))
        view.claim(Claim(0, part.tokens, 0))
        self._sent[view] += part.tokens
        job.fingerprint, job.nodes[view.url] = view.fingerprint, None
        if (bill := job.caller.bill) and part.index == job.billed:  # each once, however often sent
            bill.prompt_sent(part.tokens)
            job.billed += 1

    def _nodes(self) -> Iterable[NodeView]:
        return (v for v in self.fleet.nodes.links if FEATURE in v.info.features and not v.leaving)

    def _able(self, part: _Part) -> list[NodeView]:
        job, longest = part.job, max(len(text.tokens) for text in part.texts)
        return [
            view
            for view in self._nodes()
            if job.fingerprint in ("", view.fingerprint)
            and view.info.context_tokens >= longest
            and view not in job.shunned
        ]


def _backlog_s(view: NodeView) -> float:
    return view.load.queued_tokens / view.load.rates.compute_tokens_per_s
