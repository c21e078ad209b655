"""How bytes get from a holder's blocks into a receiver's."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol

from ..protocol.ranks import Spans
from ..protocol.transfer import Destination


class Copier(Protocol):
    async def copy(self, sources: list[int], targets: list[int]) -> None: ...


class Transport(ABC):
    name: str
    revocable = False  # whether `forget` stops a write that is under way
    ranks = 1
    stages: tuple[int, ...] = ()  # both as an `Offer` has them

    @abstractmethod
    def expect(self, blocks: list[int], spans: Spans = None) -> Destination:
        """Receiver: let one write reach `blocks`."""

    async def announce(
        self,
        destination: Destination,
        holder_ranks: int,
        holder_stages: Sequence[int] = (),
        kinds: Sequence[int] = (),
    ) -> Destination:
        """Receiver: what to tell the holder, once every rank is ready for that write."""
        return destination

    async def forget(self, destination: Destination) -> None:  # noqa: B027
        """Receiver: that write is over, or no longer wanted."""

    @abstractmethod
    async def write(
        self, blocks: list[int], destination: Destination, caller_host: str, spans: Spans = None
    ) -> None:
        """Holder: return once the bytes are there, or raise `OSError` once they never will be."""

    async def close(self) -> None:  # noqa: B027
        pass

    async def fence(self) -> None:  # noqa: B027
        """Receiver: once it returns, no write expected so far can land from another machine."""


class LocalTransport(Transport):
    """From a node's host tier or disk to its own pool."""

    name = "host"

    def __init__(self, memory: Copier) -> None:
        self._memory = memory

    def expect(self, blocks: list[int], spans: Spans = None) -> Destination:
        return Destination(self.name, b"", blocks)

    async def write(
        self, blocks: list[int], destination: Destination, caller_host: str, spans: Spans = None
    ) -> None:
        await self._memory.copy(blocks, destination.blocks)
