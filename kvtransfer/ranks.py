"""A node's KV, which its ranks split by head and layer, as one memory with one set of transports.

A write is cut into pieces, each of heads and layers that one rank holds on either side. Every piece
goes from rank to rank on their own transports, so the two nodes may have any shapes.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from itertools import accumulate, count, pairwise, product
from typing import TypeVar

import msgspec
from torch import Tensor

from ..checkpoint.cache_layout import CacheLayout
from ..common.errors import ProtocolError
from ..layers.sharding import Shard
from ..protocol.messages import Count
from ..protocol.ranks import Check, Commit, Copy, Expect, Fence, Forget, KvCall, Label, Spans, Write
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

    def __init__(
        self, memory: KvMemory, transports: list[Transport], on_disk: dict[int, Label] | None = None
    ) -> None:
        self.memory, self.transports = memory, {each.name: each for each in transports}
        self.has_disk = isinstance(memory, DiskMemory)
        self.on_disk = on_disk or {}  # by block, from an earlier life; until the leader has read it

    async def __call__(self, call: KvCall) -> Destination | None:
        match call:
            case Expect(name, units, spans):
                return self.transports[name].expect(units, spans)
            case Forget(destination):
                await self.transports[destination.transport].forget(destination)
            case Write(units, destination, host, spans):
                await self.transports[destination.transport].write(units, destination, host, spans)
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
    def __init__(
        self, ranks: list[Rank], kv_heads: int, stages: Sequence[CacheLayout] = ()
    ) -> None:
        """`ranks` come stage by stage. Without `stages`, they are one that cannot be cut."""
        self.all, self._kv_heads, self.stages = ranks, kv_heads, stages
        self.in_stage = len(ranks) // (len(stages) or 1)
        self.heads = self.shares(self.in_stage) * (len(stages) or 1)

    def shares(self, ranks: int) -> list[range]:
        """Each rank's heads, in a stage of that many."""
        return [Shard(rank, ranks).heads(self._kv_heads) for rank in range(ranks)]

    def units(self, rank: int, blocks: list[int], heads: range) -> list[int]:
        own = self.heads[rank]
        return [block * len(own) + head - own.start for block in blocks for head in heads]

    def layout(self, rank: int) -> CacheLayout:
        return self.stages[rank // self.in_stage]

    def cut(
        self, rank: int, blocks: list[int], kinds: Sequence[int], heads: range, layers: range | None
    ) -> tuple[list[int], Spans]:
        """Where that rank has these heads and layers of pages of these kinds. None: all layers."""
        if layers is None:
            return self.units(rank, blocks, heads), None
        extents = {kind: self.layout(rank).extents(kind, layers) for kind in set(kinds)}
        places = [
            place
            for block, kind in zip(blocks, kinds, strict=True)
            for place in product(self.units(rank, [block], heads), extents[kind])
        ]
        return [unit for unit, _ in places], [span for _, span in places]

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
    layers: tuple[int, int] | None = None  # if either node has stages
    kinds: list[Count] = []  # of the pages, with `layers`


class RankTransport(Transport):
    """Stands for the transports of one name that every rank has."""

    def __init__(self, own: Transport, ranks: Ranks) -> None:
        self.name, self.revocable, self.ranks = own.name, own.revocable, ranks.in_stage
        self.stages = tuple(len(stage.own) for stage in ranks.stages)
        self._own, self._ranks, self._serials = own, ranks, count()
        self._expected: dict[bytes, asyncio.Task[list[_Piece]] | None] = {}

    def expect(self, blocks: list[int], spans: Spans = None) -> Destination:
        serial = next(self._serials).to_bytes(8)
        self._expected[serial] = None
        return Destination(self.name, serial, blocks)

    async def announce(
        self,
        destination: Destination,
        holder_ranks: int,
        holder_stages: Sequence[int] = (),
        kinds: Sequence[int] = (),
    ) -> Destination:
        pieces = []
        if destination.endpoint in self._expected:
            shares = self._shares(holder_ranks, holder_stages)
            task = asyncio.create_task(self._expect_pieces(destination.blocks, kinds, shares))
            self._expected[destination.endpoint] = task
            pieces = await asyncio.shield(task)  # `forget` must learn what to take back
        return Destination(self.name, msgspec.msgpack.encode(pieces), destination.blocks)

    async def forget(self, destination: Destination) -> None:
        if task := self._expected.get(destination.endpoint):
            pieces = await asyncio.shield(task)
            await _every(self._ranks.all[p.rank](Forget(p.destination)) for p in pieces)
        self._expected.pop(destination.endpoint, None)

    async def write(
        self, blocks: list[int], destination: Destination, caller_host: str, spans: Spans = None
    ) -> None:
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

    def _shares(
        self, holder_ranks: int, holder_stages: Sequence[int]
    ) -> Iterator[tuple[int, range, range | None]]:
        """Each of our ranks, with the heads and layers that it has in common with one of theirs.

        A holder that names no stages cannot cut, so it has none in common with one of several.
        """
        ranks, theirs = self._ranks, list(pairwise(accumulate(holder_stages, initial=0)))
        for rank, own in enumerate(ranks.heads):
            cuts: Sequence[range | None] = [None]
            if max(len(self.stages), len(holder_stages)) > 1:
                layers = ranks.layout(rank).own
                cuts = [both for each in theirs if (both := _overlap(layers, range(*each)))]
            for heads in dict.fromkeys(ranks.shares(holder_ranks)):
                yield from ((rank, both, cut) for cut in cuts if (both := _overlap(own, heads)))

    async def _expect_pieces(
        self,
        blocks: list[int],
        kinds: Sequence[int],
        shares: Iterable[tuple[int, range, range | None]],
    ) -> list[_Piece]:
        kinds = list(kinds or [0] * len(blocks))

        async def expect(rank: int, heads: range, layers: range | None) -> _Piece | None:
            units, spans = self._ranks.cut(rank, blocks, kinds, heads, layers)
            if not units:  # these pages hold none of those layers
                return None
            destination = await self._ranks.all[rank](Expect(self.name, units, spans))
            assert destination
            cut = ((layers.start, layers.stop), kinds) if layers else (None, [])
            return _Piece(rank, (heads.start, heads.stop), destination, *cut)

        return [piece for piece in await _every(expect(*share) for share in shares) if piece]

    def _plan_write(self, blocks: list[int], piece: _Piece, host: str) -> tuple[int, Write]:
        heads, target = range(*piece.heads), piece.destination
        layers = range(*piece.layers) if piece.layers else None
        holders = [rank for rank in range(len(self._ranks.all)) if self._has(rank, heads, layers)]
        if holders and len(piece.kinds) == (len(blocks) if layers else 0):
            rank = holders[piece.rank % len(holders)]  # replicas of a head take turns
            units, spans = self._ranks.cut(rank, blocks, piece.kinds, heads, layers)
            if 0 < len(units) == len(target.blocks) and target.transport == self.name:
                return rank, Write(units, target, host, spans)
        raise ProtocolError("the receiver asked for a piece that no rank here can write")

    def _has(self, rank: int, heads: range, layers: range | None) -> bool:
        if not heads or _overlap(self._ranks.heads[rank], heads) != heads:
            return False
        if layers is None or not self.stages:
            return layers is None and len(self.stages) <= 1
        return bool(layers) and _overlap(self._ranks.layout(rank).own, layers) == layers


def _overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


async def _every(calls: Iterable[Awaitable[_T]]) -> list[_T]:
    """Raises only once all have ended: a failed write must have no piece still under way."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    await asyncio.gather(*tasks, return_exceptions=True)
    return [task.result() for task in tasks]
