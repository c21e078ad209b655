"""A node's KV, which is split by head among its ranks, as one memory with one set of transports.

A write is cut into pieces, each of heads that one rank holds on either side. Every piece goes from
rank to rank on their own transports, so the two nodes may have any numbers of ranks.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from itertools import count
from typing import TypeVar

import msgspec
from torch import Tensor

from ..common.errors import ProtocolError
from ..layers.sharding import Shard
from ..protocol.ranks import Check, Commit, Copy, Expect, Fence, Forget, KvCall, Label, Write
from ..protocol.transfer import Destination
from .disk.file import DiskFile
from .disk.memory import DiskMemory
from .memory import KvMemory
from .transport import Transport

Rank = Callable[[KvCall], Awaitable[Destination | None]]
_T = TypeVar("_T")


def memory_by_head(pool: Tensor, tier: Tensor | None, disk: DiskFile | None = None) -> KvMemory:
    regions = pool.flatten(0, 1), None if tier is None else tier.flatten(0, 1)
    return DiskMemory(*regions, disk) if disk else KvMemory(*regions)


class OwnRank:
    """The `Rank` whose memory is in this process."""

    def __init__(self, memory: KvMemory, transports: list[Transport]) -> None:
        self.memory, self.transports = memory, {each.name: each for each in transports}

    async def __call__(self, call: KvCall) -> Destination | None:
        match call:
            case Expect(name, units):
                return self.transports[name].expect(units)
            case Forget(destination):
                await self.transports[destination.transport].forget(destination)
            case Write(units, destination, host):
                await self.transports[destination.transport].write(units, destination, host)
            case Copy(sources, targets):
                await self.memory.copy(sources, targets)
            case Fence(name):
                await self.transports[name].fence()
            case Commit(units, labels) if isinstance(self.memory, DiskMemory):
                await self.memory.label(units, labels)
            case Check(units) if isinstance(self.memory, DiskMemory):
                await self.memory.check(units)
        return None


class Ranks:
    def __init__(self, ranks: list[Rank], kv_heads: int) -> None:
        self.all, self._kv_heads = ranks, kv_heads
        self.heads = self.shares(len(ranks))

    def shares(self, ranks: int) -> list[range]:
        """Each rank's heads, in a node of that many."""
        return [Shard(rank, ranks).heads(self._kv_heads) for rank in range(ranks)]

    def units(self, rank: int, blocks: list[int], heads: range) -> list[int]:
        own = self.heads[rank]
        return [block * len(own) + head - own.start for block in blocks for head in heads]

    async def copy(self, sources: list[int], targets: list[int]) -> None:
        await _every(
            ask(Copy(self.units(rank, sources, own), self.units(rank, targets, own)))
            for rank, (ask, own) in enumerate(zip(self.all, self.heads, strict=True))
        )

    async def label(self, blocks: list[int], labels: list[Label]) -> None:
        await _every(
            ask(Commit(self.units(rank, blocks, own), [label for label in labels for _ in own]))
            for rank, (ask, own) in enumerate(zip(self.all, self.heads, strict=True))
        )

    async def check(self, blocks: list[int]) -> None:
        await _every(
            ask(Check(self.units(rank, blocks, own)))
            for rank, (ask, own) in enumerate(zip(self.all, self.heads, strict=True))
        )


class _Piece(msgspec.Struct, frozen=True):
    rank: int  # the receiver's
    heads: tuple[int, int]
    destination: Destination


class RankTransport(Transport):
    """Stands for the transports of one name that every rank has."""

    def __init__(self, own: Transport, ranks: Ranks) -> None:
        self.name, self.revocable, self.ranks = own.name, own.revocable, len(ranks.all)
        self._own, self._ranks, self._serials = own, ranks, count()
        self._expected: dict[bytes, asyncio.Task[list[_Piece]] | None] = {}

    def expect(self, blocks: list[int]) -> Destination:
        serial = next(self._serials).to_bytes(8)
        self._expected[serial] = None
        return Destination(self.name, serial, blocks)

    async def announce(self, destination: Destination, holder_ranks: int) -> Destination:
        pieces = []
        if destination.endpoint in self._expected:
            task = asyncio.create_task(self._expect_pieces(destination.blocks, holder_ranks))
            self._expected[destination.endpoint] = task
            pieces = await asyncio.shield(task)  # `forget` must learn what to take back
        return Destination(self.name, msgspec.msgpack.encode(pieces), destination.blocks)

    async def forget(self, destination: Destination) -> None:
        if task := self._expected.get(destination.endpoint):
            pieces = await asyncio.shield(task)
            await _every(self._ranks.all[p.rank](Forget(p.destination)) for p in pieces)
        self._expected.pop(destination.endpoint, None)

    async def write(self, blocks: list[int], destination: Destination, caller_host: str) -> None:
        try:
            pieces = msgspec.msgpack.decode(destination.endpoint, type=list[_Piece])
        except ValueError as error:
            raise ProtocolError(f"malformed endpoint: {error}") from None
        if not pieces:
            raise ProtocolError("the receiver expects nothing")
        writes = [self._plan_write(blocks, piece, caller_host) for piece in pieces]
        await _every(self._ranks.all[rank](write) for rank, write in writes)

    async def fence(self) -> None:
        await _every(ask(Fence(self.name)) for ask in self._ranks.all)

    async def close(self) -> None:
        await self._own.close()

    async def _expect_pieces(self, blocks: list[int], holder_ranks: int) -> list[_Piece]:
        ranks = self._ranks

        async def expect(rank: int, heads: range) -> _Piece:
            destination = await ranks.all[rank](Expect(self.name, ranks.units(rank, blocks, heads)))
            assert destination
            return _Piece(rank, (heads.start, heads.stop), destination)

        return await _every(
            expect(rank, shared)
            for rank, own in enumerate(ranks.heads)
            for theirs in dict.fromkeys(ranks.shares(holder_ranks))
            if (shared := range(max(own.start, theirs.start), min(own.stop, theirs.stop)))
        )

    def _plan_write(self, blocks: list[int], piece: _Piece, host: str) -> tuple[int, Write]:
        heads, target = range(*piece.heads), piece.destination
        holders = [
            rank
            for rank, own in enumerate(self._ranks.heads)
            if own.start <= heads.start < heads.stop <= own.stop
        ]
        fits = holders and len(target.blocks) == len(blocks) * len(heads)
        if not fits or target.transport != self.name:
            raise ProtocolError("the receiver asked for a piece that no rank here can write")
        rank = holders[piece.rank % len(holders)]  # replicas of a head take turns
        return rank, Write(self._ranks.units(rank, blocks, heads), target, host)


async def _every(calls: Iterable[Awaitable[_T]]) -> list[_T]:
    """Raises only once all have ended: a failed write must have no piece still under way."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    await asyncio.gather(*tasks, return_exceptions=True)
    return [task.result() for task in tasks]
