"""One request for vectors over HTTP, with its metrics and its log line."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ...common.errors import RequestError
from ...protocol.pooling import count_tokens
from ...text.pooling import PoolingJob, Vectors
from ..api.dialect import Usage, encode, error_response, reported
from ..api.exchange import hang_up, race
from ..api.openai import openai_error
from ..contract import Caller
from .queue import Job, PoolingQueue

log = logging.getLogger(__name__)

_FEW_VALUES = 8192  # are written sooner than a thread is woken


@dataclass
class PoolingReply:
    job: PoolingJob
    priority: int
    body: Callable[[Vectors, int], object]  # from the job's answer and its count of tokens

    def __post_init__(self) -> None:
        self.usage = Usage(prompt_tokens=count_tokens(self.job.texts))

    def write(self, vectors: Vectors) -> bytes:
        return encode(self.body(self.job.finish(vectors), self.usage.prompt_tokens))


class PoolingExchange(Response):
    def __init__(
        self, reply: PoolingReply, queue: PoolingQueue, caller: Caller, names_nodes: bool
    ) -> None:
        super().__init__()
        self._reply, self._queue, self._names_nodes = reply, queue, names_nodes
        lowest = caller.bill.tenant.min_priority if caller.bill else reply.priority
        self._job = Job(reply.job.texts, max(reply.priority, lowest), caller)
        self._outcome = "abort"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, in_flight = time.monotonic(), self._queue.fleet.metrics.in_flight
        in_flight.inc()
        try:
            await race(self._answer(scope, receive, send), hang_up(receive))
        finally:
            in_flight.dec()
            self._record(time.monotonic() - began)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            vectors, write = await self._queue.run(self._job), self._reply.write
            is_small = vectors.size <= _FEW_VALUES
            body = write(vectors) if is_small else await asyncio.to_thread(write, vectors)
            response, self._outcome = Response(body, media_type="application/json"), "stop"
        except Exception as cause:
            error: RequestError = reported(cause, self._job.caller.request_id)
            response, self._outcome = error_response(error, openai_error), str(error.status)
        if self._names_nodes and self._job.nodes:
            response.headers["x-batonkv-prefill-node"] = next(iter(self._job.nodes))
        await response(scope, receive, send)

    def _record(self, seconds: float) -> None:
        metrics, job, caller = self._queue.fleet.metrics, self._job, self._job.caller
        if counter := metrics.finished.get(self._outcome) or metrics.failures.get(self._outcome):
            counter.inc()
        if self._outcome == "stop":
            metrics.end_to_end.observe(seconds)
        fields = {
            "id": caller.request_id,
            "model": metrics.model_name,
            "tenant": caller.bill and caller.bill.tenant.name,
            "gateway_id": caller.gateway_id,
            "traceparent": caller.traceparent,
            "outcome": self._outcome,
            "texts": len(job.texts),
            "prompt_tokens": self._reply.usage.prompt_tokens,
            "total_s": round(seconds, 3),
            "resumes": job.resumes,
            "nodes": list(job.nodes),
        }
        log.info("request", extra={"fields": fields})
