"""A router and its nodes behind one port, as the probes and scrapes of a vLLM pod expect."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import httpx
from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample
from starlette.types import Receive, Scope, Send

from ...common.http import peer_client

_SCRAPE_TIMEOUT_S = 2


async def until(condition: Callable[[], bool]) -> None:
    while not condition():
        await asyncio.sleep(0.02)


class WithNodeMetrics:
    """The router's application, whose /metrics has the nodes' too."""

    def __init__(
        self, app: FastAPI, registry: CollectorRegistry, urls: Callable[[], Iterable[str]]
    ) -> None:
        self._app, self._registry, self._urls = app, registry, urls
        self._http = peer_client(_SCRAPE_TIMEOUT_S)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_scrape = scope["path"] in ("/metrics", f"{self._app.state.root_path}/metrics")
        answer = await self._metrics() if is_scrape else self._app
        await answer(scope, receive, send)

    async def _metrics(self) -> Response:
        pages = await asyncio.gather(*map(self._page, sorted(self._urls())))
        page = generate_latest(_Merged(self._registry, pages))
        return Response(page, media_type=CONTENT_TYPE_LATEST)

    async def _page(self, url: str) -> str:
        try:
            return (await self._http.get(f"{url}/metrics")).raise_for_status().text
        except httpx.HTTPError:
            return ""  # it is restarting


@dataclass
class _Merged(Collector):
    """A page may describe a metric only once. As in vLLM, `engine` tells the nodes apart."""

    router: Collector
    pages: list[str]

    def collect(self) -> Iterator[Metric]:
        merged = {family.name: family for family in self.router.collect()}
        engines: dict[tuple[int, str], int] = {}  # by page and replica

        def numbered(page: int, sample: Sample) -> Sample:
            engine = engines.setdefault((page, sample.labels.get("engine", "0")), len(engines))
            return sample._replace(labels=sample.labels | {"engine": str(engine)})

        for index, page in enumerate(self.pages):
            engines[index, "0"] = len(engines)  # even for one that is restarting
            for family in text_string_to_metric_families(page):
                if family.name.startswith(("vllm:", "batonkv_")):
                    samples, family.samples = family.samples, []
                    merged.setdefault(family.name, family).samples += [
                        numbered(index, each) for each in samples
                    ]
        yield from merged.values()
