"""A rank's memory whose numbers go on past the host tier's, into a file."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import aclosing
from itertools import chain, groupby, islice

import torch
from torch import Tensor

from ...protocol.ranks import Label, Spans
from ..memory import KvMemory
from .file import DiskFile

_READ_BYTES = 8 * 2**20
_READERS = 4


class DiskMemory(KvMemory):
    """The disk has threads of its own and never touches the pool, so a hung one holds nothing."""

    patience_s = 2.0  # for one read

    def __init__(self, pool: Tensor, tier: Tensor | None, file: DiskFile) -> None:
        super().__init__(pool, tier)
        self._file, self._first = file, self.num_blocks + len(self._tier)
        self._readers = ThreadPoolExecutor(_READERS, "disk-read")
        self._writer = ThreadPoolExecutor(1, "disk-write")
        self._overdue: Future[memoryview] | None = None

    async def outgoing(self, blocks: list[int], spans: Spans = None) -> AsyncGenerator[memoryview]:
        size, left = self.block_bytes, iter(spans or ())
        for on_disk, group in groupby(blocks, self._is_on_disk):
            if not on_disk:
                own = list(islice(left, len(units := list(group))))
                async with aclosing(super().outgoing(units, own)) as pieces:
                    async for piece in pieces:
                        yield piece
                continue
            for batch in self._batches(list(group)):
                data = await self._read(batch)
                if not spans:
                    yield data
                for place, (start, stop) in enumerate(islice(left, len(batch))):
                    yield data[place * size + start : place * size + stop]

    async def copy(self, sources: list[int], targets: list[int]) -> None:
        if targets and self._is_on_disk(targets[0]):
            await asyncio.wrap_future(self._writer.submit(self._save, sources, targets))
            return
        pairs = zip(sources, targets, strict=True)
        for on_disk, group in groupby(pairs, lambda pair: self._is_on_disk(pair[0])):
            ours, theirs = map(list, zip(*group, strict=True))
            await (self._load if on_disk else super().copy)(ours, theirs)

    async def label(self, units: list[int], labels: list[Label]) -> None:
        places = [unit - self._first for unit in units]
        await asyncio.wrap_future(self._writer.submit(self._file.label, places, labels))

    async def check(self, units: list[int]) -> None:
        await self._read(units)

    def _is_on_disk(self, unit: int) -> bool:
        return unit >= self._first

    def _batches(self, units: list[int]) -> Iterator[list[int]]:
        size = max(_READ_BYTES // self.block_bytes, 1)
        return (units[start : start + size] for start in range(0, len(units), size))

    async def _read(self, units: list[int]) -> memoryview:
        if self._overdue is None or self._overdue.done():
            reading = self._readers.submit(self._file.read, [unit - self._first for unit in units])
            try:
                return await asyncio.wait_for(asyncio.wrap_future(reading), self.patience_s)
            except TimeoutError:
                if not reading.cancel():
                    self._overdue = reading
        raise TimeoutError(f"the disk cache has taken over {self.patience_s:g} s for a read")

    async def _load(self, sources: list[int], targets: list[int]) -> None:
        for batch, places in zip(self._batches(sources), self._batches(targets), strict=True):
            await asyncio.to_thread(self._fill, places, await self._read(batch))

    def _fill(self, targets: list[int], data: memoryview) -> None:
        rest = torch.frombuffer(data, dtype=torch.uint8)
        with self._copy_stream.current():
            for run in self.runs(targets):
                run.copy_(rest[: len(run)])
                rest = rest[len(run) :]

    def _save(self, sources: list[int], targets: list[int]) -> None:
        with self._copy_stream.current():
            runs = (run.cpu().numpy().reshape(-1, self.block_bytes) for run in self.runs(sources))
            for unit, target in zip(chain.from_iterable(runs), targets, strict=True):
                self._file.write(target - self._first, unit.data)
