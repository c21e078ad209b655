"""One generation's span, by the GenAI conventions, with a span for each phase on each node.

Nodes report durations, and the router lays them out by its own clock, so no two clocks must agree.
"""

import time
from collections.abc import Mapping
from typing import Any

from opentelemetry.trace import Span, StatusCode, Tracer, set_span_in_context

from ...common.errors import RequestError
from ...protocol.generation import Request
from ...protocol.messages import Timings
from ..progress import Progress

_PLACEMENT = {
    "reason": "batonkv.placement",
    "decode": "batonkv.node.decode",
    "prefill": "batonkv.node.prefill",
    "holder": "batonkv.node.holder",
}


class GenerationSpans:
    def __init__(
        self, tracer: Tracer, parent: Span, operation: str, model: str, request: Request
    ) -> None:
        sampling, self._tracer = request.sampling, tracer
        about: dict[str, Any] = {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": "batonkv",
            "gen_ai.request.model": model,
            "gen_ai.request.max_tokens": sampling.max_tokens,
            "gen_ai.request.choice.count": sampling.n,
            "gen_ai.request.temperature": float(sampling.temperature),
            "gen_ai.request.top_p": float(sampling.top_p),
            "gen_ai.request.top_k": float(sampling.top_k),
            "gen_ai.request.frequency_penalty": float(sampling.frequency_penalty),
            "gen_ai.request.presence_penalty": float(sampling.presence_penalty),
            "gen_ai.usage.input_tokens": len(request.prompt),
            "batonkv.priority": request.priority,
        }
        self._started_at = self._since = time.time_ns()  # `_since`: the end of the last phase
        self._span = tracer.start_span(
            f"{operation} {model}",
            set_span_in_context(parent),
            attributes=about,
            start_time=self._started_at,
        )
        self._cause = ""  # of the last move
        self._placement: dict[str, Any] = {}
        self._placed_at = 0
        self._decoding = self._answered = False

    def placed(self, facts: Mapping[str, object]) -> None:
        self._placement = {name: facts[fact] for fact, name in _PLACEMENT.items() if fact in facts}
        self._placed_at = time.time_ns()

    def computed(self, timings: Timings) -> None:
        now = time.time_ns()
        self._waited(min(self._placed_at + int(timings.queue_s * 1e9), now))
        self._phase("prefill", now - int(timings.transfer_s * 1e9))
        if timings.transfer_s:
            self._phase("transfer", now)
        self._decoding = True
        if not self._answered:
            self._answered, first_s = True, (now - self._started_at) / 1e9
            self._span.set_attribute("gen_ai.response.time_to_first_chunk", first_s)
            self._span.set_attribute("gen_ai.usage.cache_read.input_tokens", timings.cached_tokens)

    def moved(self, cause: str) -> None:
        self._end_attempt()
        self._cause, self._placement, self._decoding = cause, {}, False

    def end(self, progress: Progress, error: RequestError | None, preemptions: int) -> None:
        self._end_attempt()
        unfinished = dict.fromkeys(progress.outputs, "error" if error else "abort")
        reasons = [reason for _, reason in sorted({**progress.reasons, **unfinished}.items())]
        self._span.set_attribute("gen_ai.response.finish_reasons", reasons)
        self._span.set_attribute("gen_ai.usage.output_tokens", progress.tokens)
        self._span.set_attribute("batonkv.preemptions", preemptions)
        if error:  # not its message, which may quote the request
            self._span.set_attribute("error.type", error.code or str(error.status))
            self._span.set_status(StatusCode.ERROR)
        self._span.end(self._since)

    def _end_attempt(self) -> None:
        now = time.time_ns()
        if not self._decoding:
            self._waited(self._placed_at if self._placement else now)
        if self._placement:
            self._phase("decode" if self._decoding else "prefill", now)

    def _waited(self, until: int) -> None:
        if self._cause:
            self._phase("move", until, {"batonkv.move.cause": self._cause})
        else:
            self._phase("queue", until)

    def _phase(self, name: str, until: int, more: Mapping[str, str] | None = None) -> None:
        span = self._tracer.start_span(
            name,
            set_span_in_context(self._span),
            attributes={**self._placement, **(more or {})},
            start_time=self._since,
        )
        self._since = max(until, self._since)
        span.end(self._since)
