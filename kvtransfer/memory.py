"""The bytes of a node's blocks, as transports see them."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from itertools import islice, repeat

import torch
from torch import Tensor

from ..kernels.device import Mark, SideStream, pin_in_place
from ..protocol.ranks import Spans
from .staging import Staging

_PIECE_BYTES = 2**20  # still in the processor's cache when its checksum is taken


class KvMemory:
    """Block numbers go on from the pool's into the host tier's, as in `BlockStore`."""

    def __init__(self, pool: Tensor, tier: Tensor | None = None) -> None:
        self.pool = pool.flatten(1).view(torch.uint8)
        self.num_blocks, self.block_bytes = self.pool.shape
        self._tier = self.pool[:0] if tier is None else tier.flatten(1).view(torch.uint8)
        self._staging = None if pool.is_cpu else Staging(pool.device)
        self._copy_stream = SideStream(pool.device)
        pin_in_place(self._tier, pool.device, owner=self)

    def runs(self, blocks: list[int], spans: Spans = None) -> Iterator[Tensor]:
        """The blocks' bytes in order, with neighbours joined."""
        for in_tier, start, stop in self._ranges(blocks, spans):
            yield (self._tier if in_tier else self.pool).view(-1)[start:stop]

    def _ranges(self, blocks: list[int], spans: Spans) -> Iterator[tuple[bool, int, int]]:
        """Whether each run is in the tier, and from and to which byte."""
        size, tier_start = self.block_bytes, self.pool.numel()
        runs: list[list[int]] = []
        for block, (start, stop) in zip(blocks, spans or repeat((0, size)), strict=False):
            if runs and runs[-1][1] == block * size + start != tier_start:
                runs[-1][1] += stop - start
            else:
                runs.append([block * size + start, block * size + stop])
        for start, stop in runs:
            skipped = tier_start * (in_tier := start >= tier_start)
            yield in_tier, start - skipped, stop - skipped

    def outgoing(self, blocks: list[int], spans: Spans = None) -> AsyncGenerator[memoryview]:
        """Host bytes to send. Each piece is valid until the next is asked for."""
        if self._staging:
            return self._staging.outgoing(self.runs(blocks, spans))
        return self._pieces(blocks, spans)

    def incoming(self, blocks: list[int], spans: Spans = None) -> AsyncGenerator[memoryview]:
        """Host bytes to fill. They are in the blocks once the generator has ended."""
        if self._staging:
            return self._staging.incoming(self.runs(blocks, spans))
        return self._pieces(blocks, spans)

    async def copy(self, sources: list[int], targets: list[int]) -> None:
        """Between pool and tier, beside the steps rather than between them."""

        def copy_each() -> None:
            with self._copy_stream.current():
                places = iter(targets)  # by runs, since one head of a page may be only 16 KiB
                for rest in self.runs(sources):
                    for run in self.runs(list(islice(places, len(rest) // self.block_bytes))):
                        run.copy_(rest[: len(run)], non_blocking=True)
                        rest = rest[len(run) :]
                Mark(self.pool.device).wait()

        await asyncio.to_thread(copy_each)

    async def _pieces(self, blocks: list[int], spans: Spans) -> AsyncGenerator[memoryview]:
        # No call into torch for each run: with cold caches, those cost as much as a small block.
        regions = [region.view(-1).numpy().data for region in (self.pool, self._tier)]
        for in_tier, first, last in self._ranges(blocks, spans):
            data = regions[in_tier][first:last]
            for start in range(0, len(data), _PIECE_BYTES):
                yield data[start : start + _PIECE_BYTES]
