"""The bytes of a node's blocks, as transports see them."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from itertools import islice

import torch
from torch import Tensor

from ..kernels.device import Mark, SideStream, pin_in_place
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

    def runs(self, blocks: list[int]) -> Iterator[Tensor]:
        """The blocks' bytes in order, with neighbours joined."""
        for in_tier, first, count in self._spans(blocks):
            yield (self._tier if in_tier else self.pool)[first : first + count].view(-1)

    def _spans(self, blocks: list[int]) -> Iterator[tuple[bool, int, int]]:
        start = 0
        for end in range(1, len(blocks) + 1):
            if (
                end == len(blocks)
                or blocks[end] != blocks[end - 1] + 1
                or blocks[end] == self.num_blocks
            ):
                in_tier = blocks[start] >= self.num_blocks
                yield in_tier, blocks[start] - in_tier * self.num_blocks, end - start
                start = end

    def outgoing(self, blocks: list[int]) -> AsyncGenerator[memoryview]:
        """Host bytes to send. Each piece is valid until the next is asked for."""
        return self._staging.outgoing(self.runs(blocks)) if self._staging else self._pieces(blocks)

    def incoming(self, blocks: list[int]) -> AsyncGenerator[memoryview]:
        """Host bytes to fill. They are in the blocks once the generator has ended."""
        return self._staging.incoming(self.runs(blocks)) if self._staging else self._pieces(blocks)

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

    async def _pieces(self, blocks: list[int]) -> AsyncGenerator[memoryview]:
        # No call into torch for each run: with cold caches, those cost as much as a small block.
        regions = [region.view(-1).numpy().data for region in (self.pool, self._tier)]
        for in_tier, first, count in self._spans(blocks):
            data = regions[in_tier][first * self.block_bytes : (first + count) * self.block_bytes]
            for start in range(0, len(data), _PIECE_BYTES):
                yield data[start : start + _PIECE_BYTES]
