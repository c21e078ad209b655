"""Usage by tenant, for Prometheus."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ...common.metrics import LATENCY_BUCKETS_S
from .bill import Account
from .file import TenantFile

_LABELS = "model_name", "tenant"


class TenantMetrics(Collector):
    def __init__(
        self,
        model_name: str,
        registry: CollectorRegistry,
        file: TenantFile,
        waiting: Callable[[str], int],
    ) -> None:
        self._model_name, self._file, self._waiting = model_name, file, waiting
        self._accounts: dict[str, Account] = {}
        self._requests = Counter(
            "batonkv_tenant_requests", "HTTP requests.", [*_LABELS, "status"], registry=registry
        )
        self._first_token = Histogram(
            "batonkv_tenant_first_token_seconds",
            "Time to a request's first token.",
            _LABELS,
            buckets=LATENCY_BUCKETS_S,
            registry=registry,
        )
        registry.register(self)

    def account(self, tenant: str) -> Account:
        if tenant not in self._accounts:
            first_token = self._first_token.labels(self._model_name, tenant)
            self._accounts[tenant] = Account(first_token.observe)
            for status in (200, 429):  # a rate misses the count with which a series begins
                self._requests.labels(self._model_name, tenant, status)
        return self._accounts[tenant]

    def ended(self, tenant: str, status: int) -> None:
        self._requests.labels(self._model_name, tenant, status).inc()

    def collect(self) -> Iterator[Metric]:
        tokens = CounterMetricFamily(
            "batonkv_tenant_tokens", "Tokens served.", labels=[*_LABELS, "kind"]
        )
        waiting = GaugeMetricFamily(
            "batonkv_tenant_requests_waiting", "Requests waiting for room.", labels=_LABELS
        )
        for tenant, account in self._accounts.copy().items():  # this is not the event loop
            tokens.add_metric([self._model_name, tenant, "prompt"], account.prompt_tokens)
            tokens.add_metric([self._model_name, tenant, "cached"], account.cached_tokens)
            tokens.add_metric([self._model_name, tenant, "output"], account.output_tokens)
            waiting.add_metric([self._model_name, tenant], self._waiting(tenant))
        ok = GaugeMetricFamily(
            "batonkv_tenants_file_ok", "0 while the file is broken.", labels=["model_name"]
        )
        ok.add_metric([self._model_name], self._file.ok)
        yield from (tokens, waiting, ok)
