"""A router and its nodes behind one port, as the probes and scrapes of a vLLM pod expect."""

import asyncio
from collections.abc import Callable, Iterable

import httpx
from prometheus_client import CollectorRegistry, Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Receive, Scope, Send

_SCRAPE_TIMEOUT_S = 2


async def until(condition: Callable[[], bool]) -> None:
    while not condition():
        await asyncio.sleep(0.02)


class WithNodeMetrics(Collector):
    """Adds the nodes' metrics to the router's. As in vLLM, `engine` tells the nodes apart."""

    def __init__(
        self, app: ASGIApp, registry: CollectorRegistry, urls: Callable[[], Iterable[str]]
    ) -> None:
        self._app, self._urls = app, urls
        self._http = httpx.AsyncClient(trust_env=False, timeout=_SCRAPE_TIMEOUT_S)
        self._families: dict[str, Metric] = {}
        registry.register(self)

    def collect(self) -> Iterable[Metric]:
        return self._families.values()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"].endswith("/metrics"):
            pages = await asyncio.gather(*map(self._page, sorted(self._urls())))
            self._families = _merged(pages)
        await self._app(scope, receive, send)

    async def _page(self, url: str) -> str:
        try:
            return (await self._http.get(f"{url}/metrics")).raise_for_status().text
        except httpx.HTTPError:
            return ""  # it is restarting


def _merged(pages: list[str]) -> dict[str, Metric]:
    merged: dict[str, Metric] = {}
    for engine, page in enumerate(pages):
        for family in text_string_to_metric_families(page):
            if family.name.startswith(("vllm:", "batonkv_")):
                samples, family.samples = family.samples, []
                merged.setdefault(family.name, family).samples += [
                    each._replace(labels=each.labels | {"engine": str(engine)}) for each in samples
                ]
    return merged
