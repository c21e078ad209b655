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
        self._models = list(models)

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._models)

    @property
    def ready(self) -> bool:
        """One model's outage must not take the router, and so the others, out of service."""
        return any(model.fleet.ready for model in self)

    def is_ready(self, name: str) -> bool:
        return any(name in model.names and model.fleet.ready for model in self)

    def describe(self) -> dict[str, Any]:
        """The body of `/cluster`: the first model's settings, every node, and each model."""
        fleets = {model: model.fleet.describe() for model in self}
        return next(iter(fleets.values())) | {
            "waiting": sum(fleet.get("waiting", 0) for fleet in fleets.values()),
            "nodes": [node for fleet in fleets.values() for node in fleet["nodes"]],
            "models": [
                fleet
                | {"names": model.names, "ready": model.fleet.ready}
                | {"nodes": [node["url"] for node in fleet["nodes"]]}
                for model, fleet in fleets.items()
            ],
        }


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
