"""The router's Prometheus metrics. Latencies are taken here, where a client would feel them."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector

from ..common.metrics import (
    FIRST_TOKEN_BUCKETS_S,
    INTER_TOKEN_BUCKETS_S,
    LATENCY_BUCKETS_S,
    REQUEST_BUCKETS_S,
)
from ..protocol.cluster import Role
from .links import Loss
from .placement import Reason


class Latencies(Collector):
    """A histogram that only the event loop adds to. The library's locks cost too much a token."""

    def __init__(self, name: str, meaning: str, model_name: str, bounds_s: Sequence[float]) -> None:
        self._name, self._meaning, self._model_name = name, meaning, model_name
        self._bounds_s, self._counts, self._sum_s = bounds_s, [0] * (len(bounds_s) + 1), 0.0

    def observe(self, seconds: float) -> None:
        self._counts[bisect_left(self._bounds_s, seconds)] += 1
        self._sum_s += seconds

    def collect(self) -> Iterator[HistogramMetricFamily]:
        family = HistogramMetricFamily(self._name, self._meaning, labels=["model_name"])
        bounds = [*(str(float(bound)) for bound in self._bounds_s), "+Inf"]
        buckets = list(zip(bounds, accumulate(self._counts), strict=True))
        family.add_metric([self._model_name], buckets, self._sum_s)
        yield family


class RouterMetrics:
    def __init__(self, model_name: str, registry: CollectorRegistry) -> None:
        self.model_name = model_name

        def histogram(name: str, meaning: str, *labels: str) -> Histogram:
            names = ["model_name", *labels]
            return Histogram(name, meaning, names, buckets=LATENCY_BUCKETS_S, registry=registry)

        def latencies(name: str, meaning: str, bounds_s: Sequence[float]) -> Latencies:
            registry.register(collector := Latencies(name, meaning, model_name, bounds_s))
            return collector

        def counters(name: str, meaning: str, label: str, *values: str) -> dict[str, Counter]:
            counter = Counter(name, meaning, ["model_name", label], registry=registry)
            return {value: counter.labels(model_name, value) for value in values}

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(name, meaning, ["model_name", *labels], registry=registry)

        self.first_token = latencies(
            "vllm:time_to_first_token_seconds",
            "Time to a request's first token.",
            FIRST_TOKEN_BUCKETS_S,
        )
        self.inter_token = latencies(
            "vllm:inter_token_latency_seconds",
            "Time between a request's tokens.",
            INTER_TOKEN_BUCKETS_S,
        )
        self.end_to_end = latencies(
            "vllm:e2e_request_latency_seconds", "Time to a request's last token.", REQUEST_BUCKETS_S
        )
        phases = histogram("batonkv_first_token_phase_seconds", "First-token time, split.", "phase")
        self.phases = {p: phases.labels(model_name, p) for p in ("queue", "prefill", "transfer")}
        self.finished = counters(
            "vllm:request_success", "Requests ended.", "finished_reason", "stop", "length", "abort"
        )
        self.placements = counters(
            "batonkv_placements", "Requests placed on nodes.", "reason", *get_args(Reason)
        )
        causes = *get_args(Loss), "refused", "paused"
        self.resumes = counters("batonkv_resumes", "Requests moved off a node.", "cause", *causes)
        self.failures = counters(
            "batonkv_request_failures", "Requests that the fleet failed.", "status", "500", "503"
        )
        nodes = gauge("batonkv_nodes", "Nodes that this router can use.", "role")
        self.nodes = {role: nodes.labels(model_name, role) for role in get_args(Role)}
        waiting = gauge("vllm:num_requests_waiting", "Requests waiting for a node with room.")
        self.waiting = waiting.labels(model_name)
        self.in_flight = gauge("batonkv_requests_in_flight", "Open requests.").labels(model_name)
