"""What happened to one request: its metrics, its trace, and the one log line that explains it."""

import logging
import time

from ..common.errors import RequestError
from ..protocol.generation import Request
from ..protocol.messages import Output
from .contract import Caller
from .metrics import RouterMetrics
from .placement import Placement
from .progress import Progress

log = logging.getLogger(__name__)


class RequestRecord:
    def __init__(
        self, metrics: RouterMetrics, caller: Caller, request: Request, resumed: bool = False
    ) -> None:
        self._resumed = resumed  # an earlier run has counted its prompt and its first token
        self._metrics, self._caller, self._prompt_tokens = metrics, caller, len(request.prompt)
        self._trace = caller.trace(request) if caller.trace else None
        self._started_at = self._placed_at = time.monotonic()
        self._first_at = self._last_at = 0.0
        self._phases_s: dict[str, float] = {}
        self._placements: list[dict[str, object]] = []
        self._resumes: list[str] = []
        self._cached_tokens = self._earlier_preemptions = self._preemptions = 0
        metrics.in_flight.inc()

    def placed(self, placement: Placement) -> None:
        self._placed_at = time.monotonic()
        if self._caller.bill and not (self._placements or self._resumed):
            self._caller.bill.prompt_sent(self._prompt_tokens)
        self._metrics.placements[placement.reason].inc()
        computing = placement.prefill or placement.decode
        facts = {
            "reason": placement.reason,
            "estimate_s": round(placement.seconds, 3),
            "decode": placement.decode.node.url,
            "prefill": placement.prefill and placement.prefill.node.url,
            "holder": computing.holder and computing.holder.url,
        }
        self._placements.append({name: value for name, value in facts.items() if value is not None})
        if self._trace:
            self._trace.placed(self._placements[-1])

    def moved(self, cause: str) -> None:
        self._metrics.resumes[cause].inc()
        self._resumes.append(cause)
        self._earlier_preemptions, self._preemptions = self._all_preemptions, 0
        if self._trace:
            self._trace.moved(cause)

    def heard(self, output: Output, tokens: int) -> None:
        now = time.monotonic()
        if bill := self._caller.bill:
            bill.generated(tokens)
        if self._trace and output.timings:
            self._trace.computed(output.timings)
        if self._first_at:
            self._metrics.inter_token.observe(now - self._last_at)
        else:
            self._first_token(output, now)
        self._last_at, self._preemptions = now, output.preemptions

    def end(self, progress: Progress, error: RequestError | None) -> None:
        metrics, total_s = self._metrics, time.monotonic() - self._started_at
        metrics.in_flight.dec()
        outcome = str(error.status) if error else progress.reason if progress.done else "abort"
        if counter := metrics.finished.get(outcome) or metrics.failures.get(outcome):
            counter.inc()
        if progress.done:
            metrics.end_to_end.observe(total_s)
        seconds = self._phases_s | {"decode": self._last_at - self._first_at, "total": total_s}
        fields = {
            "id": self._caller.request_id,
            "model": metrics.model_name,
            "tenant": self._caller.bill and self._caller.bill.tenant.name,
            "gateway_id": self._caller.gateway_id,
            "traceparent": self._caller.traceparent,
            "outcome": outcome,
            "prompt_tokens": self._prompt_tokens,
            "cached_tokens": self._cached_tokens,
            "output_tokens": progress.tokens,
            **{f"{phase}_s": round(value, 3) for phase, value in seconds.items()},
            "preemptions": self._all_preemptions,
            "resumes": self._resumes,
            "placements": self._placements,
        }
        log.info("request", extra={"fields": fields})
        if self._trace:
            self._trace.end(progress, error, self._all_preemptions)

    @property
    def _all_preemptions(self) -> int:
        return self._earlier_preemptions + self._preemptions

    def _first_token(self, output: Output, now: float) -> None:
        self._first_at = now
        if self._resumed:
            return
        self._metrics.first_token.observe(now - self._started_at)
        if timings := output.timings:
            self._cached_tokens = timings.cached_tokens
            queue_s = self._placed_at - self._started_at + timings.queue_s
            prefill_s = max(now - self._started_at - queue_s - timings.transfer_s, 0)
            self._phases_s = {
                "queue": queue_s,
                "prefill": prefill_s,
                "transfer": timings.transfer_s,
            }
            for phase, seconds in self._phases_s.items():
                self._metrics.phases[phase].observe(seconds)
        if bill := self._caller.bill:
            bill.first_token(now - self._started_at, self._cached_tokens)
