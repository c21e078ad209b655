"""Usage by tenant, for Prometheus."""

from collections.abc import Callable, Iterator
from functools import partial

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
        waiting: Callable[[str, str], int],  # by model and tenant
    ) -> None:
        self._model_name, self._file, self._waiting = model_name, file, waiting
        self._accounts: dict[str, dict[str, Account]] = {}  # by tenant, then by model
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

    def account(self, tenant: str, model_name: str | None = None) -> Account:
        """Any thread may call it."""
        accounts, name = self._accounts.setdefault(tenant, {}), model_name or self._model_name
        if name not in accounts:
            requests = partial(self._requests.labels, name, tenant)
            for status in (200, 429):  # a rate misses the count with which a series begins
                requests(status)
            first_token = self._first_token.labels(name, tenant)
            accounts.setdefault(name, Account(first_token.observe, lambda s: requests(s).inc()))
        return accounts[name]

    def accounts(self, tenant: str) -> list[Account]:
        self.account(tenant)  # so that a tenant has its series before its first request
        return list(self._accounts[tenant].values())

    def collect(self) -> Iterator[Metric]:
        tokens = CounterMetricFamily(
            "batonkv_tenant_tokens", "Tokens served.", labels=[*_LABELS, "kind"]
        )
        waiting = GaugeMetricFamily(
            "batonkv_tenant_requests_waiting", "Requests waiting for room.", labels=_LABELS
        )
        for tenant, accounts in self._accounts.copy().items():  # this is not the event loop
            for model, account in accounts.copy().items():
                tokens.add_metric([model, tenant, "prompt"], account.prompt_tokens)
                tokens.add_metric([model, tenant, "cached"], account.cached_tokens)
                tokens.add_metric([model, tenant, "output"], account.output_tokens)
                waiting.add_metric([model, tenant], self._waiting(model, tenant))
        ok = GaugeMetricFamily(
            "batonkv_tenants_file_ok", "0 while the file is broken.", labels=["model_name"]
        )
        ok.add_metric([self._model_name], self._file.ok)
        yield from (tokens, waiting, ok)
