"""A drafter's KV: a full group with a pool of its own, which no fetch and no hit depends on.

Only steps touch that pool, and they run in order. So blocks are named and returned as soon as
their step is planned.
"""

from dataclasses import dataclass

from .holding import Holding
from .pool import BlockPool


@dataclass(slots=True)
class DraftRows:
    """One sequence's: a row for each of its first `filled` tokens, less those that were skipped."""

    blocks: list[int]  # replaced, never changed: steps share it
    filled: int
    named: int  # blocks
    skipped: int = 0
    guessed: int = 0  # rows after those, each of which counts once its draft proves right


class DraftCache:
    def __init__(self, num_blocks: int, block_size: int, reuses_prefixes: bool) -> None:
        self.pool = BlockPool(num_blocks)
        self._block_size, self._reuses_prefixes = block_size, reuses_prefixes
        self._rows: dict[Holding, DraftRows] = {}

    def filled(self, sequence: Holding, most: int) -> int:
        """What `open` would find."""
        if rows := self._rows.get(sequence):
            return rows.filled
        return len(self._prefix(sequence, most)) * self._block_size

    def open(self, sequence: Holding, most: int) -> DraftRows:
        """At first, it has what is cached of its `most` first tokens."""
        if sequence not in self._rows:
            self.pool.retain(prefix := self._prefix(sequence, most))
            self._rows[sequence] = DraftRows(prefix, len(prefix) * self._block_size, len(prefix))
        return self._rows[sequence]

    def reserve(self, rows: DraftRows, end: int) -> bool:
        """Blocks for its tokens up to `end`, if there is room for all."""
        missing = -(-(end - rows.skipped) // self._block_size) - len(rows.blocks)
        if missing > self.pool.num_available:
            return False
        if missing > 0:
            rows.blocks = rows.blocks + self.pool.allocate(missing)
        return True

    def fill(self, sequence: Holding, end: int, guessed: int) -> None:
        rows = self._rows[sequence]
        rows.filled, rows.guessed = end, guessed
        if self._reuses_prefixes and not rows.skipped:
            hashes = sequence.hashes(self._block_size)
            full = min(end // self._block_size, len(hashes))
            for depth in range(rows.named, full):
                self.pool.name(rows.blocks[depth], hashes[depth], depth)
            rows.named = full

    def accept(self, sequence: Holding) -> None:
        if (rows := self._rows.get(sequence)) and rows.guessed:
            self.fill(sequence, rows.filled + 1, rows.guessed - 1)

    def release(self, sequence: Holding) -> None:
        if rows := self._rows.pop(sequence, None):
            self.pool.release(rows.blocks)

    def _prefix(self, sequence: Holding, most: int) -> list[int]:
        return self.pool.find_prefix(sequence.hashes(self._block_size)[: most // self._block_size])
