"""The models behind one router."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from prometheus_client import Metric
from prometheus_client.registry import Collector

from .served import ServedModel


class Catalog:
    """The first model answers the requests that name none."""

    def __init__(self, models: Iterable[ServedModel]) -> None:
        self._models = {model.name: model for model in models}

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(list(self._models.values()))  # a scrape may come from another thread

    @property
    def first(self) -> ServedModel:
        return next(iter(self))

    @property
    def ready(self) -> bool:
        """One model's outage must not take the router, and so the others, out of service."""
        return any(model.fleet.ready for model in self)

    def describe(self) -> dict[str, Any]:
        """The body of `/cluster`."""
        return self.first.fleet.describe()


@dataclass(eq=False)
class CatalogMetrics(Collector):
    """A page may describe a metric only once, with the series of every model below."""

    catalog: Catalog

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for model in self.catalog:
            for family in model.registry.collect():
                if (first := families.setdefault(family.name, family)) is not family:
                    first.samples += family.samples
        yield from families.values()
