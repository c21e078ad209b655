"""The upkeep of a node's disk tier: saving new blocks, and dropping those that cannot be read."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from ...protocol.hashing import BlockHash
from ...protocol.ranks import Label
from ..ranks import Ranks
from ..tier import Save, Tier
from .file import Layout

log = logging.getLogger(__name__)

_REST_S = 1.0  # after a failed write
_QUIET_S = 60.0  # between two warnings


def whole_blocks(layout: Layout, heads: int) -> dict[int, Label]:
    """Those of which one rank has all its heads, from one and the same save."""
    records, found = layout.records(), {}
    for block in sorted({unit // heads for unit in records}):  # the tier may be huge, and empty
        units = (records.get(block * heads + head) for head in range(heads))
        labels = {record[0] if record else None for record in units}
        if len(labels) == 1 and (label := labels.pop()):
            found[block] = label
    return found


def saved_blocks(ranks: Sequence[dict[int, Label]]) -> list[tuple[int, BlockHash, int]]:
    """For `Tier.restore`: those on which every rank's `whole_blocks` agree."""
    found = [each for each in ranks[0].items() if all(each in rank.items() for rank in ranks)]
    found.sort(key=lambda each: (-each[1].saved_at, each[1].depth))
    return [(block, label.name, label.depth) for block, label in found]


class DiskKeeper:
    def __init__(self, tier: Tier, memory: Ranks, blocks_a_save: int) -> None:
        self.errors: Counter[str] = Counter()
        self._tier, self._memory, self._blocks_a_save = tier, memory, blocks_a_save
        self._suspects: set[int] = set()
        self._woken, self._working = asyncio.Event(), False
        self._warned_at = -_QUIET_S

    def wake(self) -> None:
        if self._tier.is_behind:
            self._woken.set()

    def suspect(self, blocks: list[int]) -> None:
        """A write from these has failed, which may be the disk's fault or the network's."""
        self._suspects.update(self._tier.own(blocks))
        self._woken.set()

    async def flush(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._working or self._tier.is_behind:
                    await asyncio.sleep(0.02)

    async def run(self) -> None:
        while True:
            await self._woken.wait()
            self._woken.clear()
            self._working = True
            await self._check_suspects()
            if saves := self._tier.begin_saves(self._blocks_a_save):
                await self._save(saves)
                self.wake()
            self._working = False

    async def _check_suspects(self) -> None:
        while self._suspects:
            block = self._suspects.pop()
            try:
                await self._memory.check([self._tier.first + block])
            except OSError as error:
                self._tier.spoil(block)
                self._note("read", error)

    async def _save(self, saves: list[Save]) -> None:
        try:
            await self._memory.copy([s.source for s in saves], [s.target for s in saves])
        except OSError as error:
            self._tier.end_saves(saves, copied=False)
            self._note("write", error)
            await asyncio.sleep(_REST_S)
            return
        kept, now = self._tier.end_saves(saves), time.time_ns()
        labels = [Label(save.name, save.depth, now) for save in kept]
        try:
            await self._memory.label([save.target for save in kept], labels)
        except OSError as error:  # they serve until a restart
            self._note("write", error)

    def _note(self, operation: str, error: OSError) -> None:
        self.errors[operation] += 1
        if (now := time.monotonic()) - self._warned_at >= _QUIET_S:
            self._warned_at = now
            log.warning("a %s of the disk cache failed, which is a miss: %s", operation, error)
