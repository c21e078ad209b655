"""A resume point is a prefix of the first group, plus its tail: what the other groups need there.

A tail's pages are named after the blocks that they belong to, so there is still one hash chain,
and whatever stores or moves blocks does the same for them.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import cycle, takewhile

from ..protocol.groups import Group, Groups
from ..protocol.hashing import BlockHash

_SERIAL_BYTES = 4


def tail_stem(block: BlockHash) -> bytes:
    """How the names of a block's pages begin, which is not how its own does."""
    return block[_SERIAL_BYTES:]


class TailNames:
    """Of one group's pages."""

    def __init__(self, group: Group, first_serial: int, are_indexed: bool) -> None:
        self.pages, self.reach, self.are_indexed = group.pages, group.reach, are_indexed
        serials = range(first_serial, first_serial + group.pages)
        self._endings = [serial.to_bytes(_SERIAL_BYTES) for serial in serials]
        self.kinds = range(1 + serials.start, 1 + serials.stop)  # the first group's is 0
        self.parent = self._endings[0]  # of all of them in a pool, which thereby counts them

    def __call__(self, blocks: Sequence[BlockHash]) -> Iterator[BlockHash]:
        return (stem + ending for stem in map(tail_stem, blocks) for ending in self._endings)

    def resume_depth(
        self, chain: Sequence[BlockHash], depth: int, holds: Callable[[BlockHash], bool]
    ) -> int:
        """The most blocks, up to `depth`, after which this group has all that it needs."""
        unseen = depth
        while (first := max(depth - self.reach, 0)) < unseen:
            held = len(list(takewhile(holds, self(chain[first:unseen])))) // self.pages
            if first + held < unseen:  # every prefix from there to `depth` needs what is missing
                depth = first + held
            unseen = first
        return depth


class Tails:
    def __init__(self, groups: Groups, block_size: int) -> None:
        self.names, serial = list[TailNames](), 0
        for group in groups:
            # The last group reaches least far, so it is the likeliest to lack a tail.
            self.names.append(TailNames(group, serial, are_indexed=group is groups[-1]))
            serial += group.pages
        self._block_size = block_size
        self._unit = block_size if any(group.kind == "state" for group in groups) else 1

    def __bool__(self) -> bool:
        return bool(self.names)

    def handed_over(self, tokens: int) -> int:
        """How many of a prompt's `tokens` can be. Snapshots are taken only between blocks."""
        return tokens - tokens % self._unit

    def resume_depth(self, chain: Sequence[BlockHash], holds: Callable[[BlockHash], bool]) -> int:
        """How many of the blocks make the longest prefix that has its tail."""
        depth, agreed, groups = len(chain), 0, cycle(reversed(self.names))
        while depth and agreed < len(self.names):
            found = next(groups).resume_depth(chain, depth, holds)
            depth, agreed = found, agreed + 1 if found == depth else 1
        return depth

    def walk(self, start: int, tokens: int) -> Iterator[tuple[int, int]]:
        """The groups and blocks of the tail at `tokens`, from block `start`, as they travel.

        Block by block, so that a receiver which has a shorter prefix needs only the last of them.
        """
        boundary, end = tokens // self._block_size, -(-tokens // self._block_size)
        for block in range(start, end):
            for group, names in enumerate(self.names):
                if block >= boundary - names.reach:
                    yield group, block

    def kinds(self, start: int, tokens: int) -> list[int]:
        """Of the pages along a `walk`. A page's kind says which layers it holds."""
        return [kind for group, _ in self.walk(start, tokens) for kind in self.names[group].kinds]

    def of_prefix(self, chain: Sequence[BlockHash]) -> Iterator[BlockHash]:
        for group, block in self.walk(0, len(chain) * self._block_size):
            yield from self.names[group]([chain[block]])

    def of_block(self, block: BlockHash) -> Iterator[BlockHash]:
        for names in self.names:
            yield from names([block])
