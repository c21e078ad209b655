"""All that a router holds for one model."""

from dataclasses import dataclass

from prometheus_client import CollectorRegistry

from ..checkpoint.adapter_folder import AdapterFolder
from ..checkpoint.checkpoint import Checkpoint
from ..text.request_builder import RequestBuilder
from .contract import Fleet
from .pooling.queue import PoolingQueue


@dataclass(frozen=True, eq=False)
class ServedModel:
    names: tuple[str, ...]  # the first labels its metrics; the others are aliases
    checkpoint: Checkpoint
    builder: RequestBuilder  # with its tokenizer, template and formats
    fleet: Fleet  # its own nodes, index and queue
    registry: CollectorRegistry  # its own metrics
    adapter_folder: AdapterFolder | None = None
    pooling: PoolingQueue | None = None  # if it gives vectors

    @property
    def tasks(self) -> tuple[str, ...]:
        return self.checkpoint.pooling.tasks if self.checkpoint.pooling else ("generate",)

    @property
    def name(self) -> str:
        return self.names[0]
