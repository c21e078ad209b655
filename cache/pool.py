"""The block pool: reference counts, the prefix cache, and eviction. O(1) for each block."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, repeat

from ..protocol.hashing import BlockHash

# Called with a name, its depth in its prompt (from 0), its block, and whether the pool now has it.
Watcher = Callable[[BlockHash, int, int, bool], None]


class BlockPool:
    """A block is active while referenced, then cached if it has a name, else empty."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.evictions = 0
        self.watchers: list[Watcher] = []
        # The names of the pages that are of no use without a block.
        self.companions: Callable[[BlockHash], Iterable[BlockHash]] = lambda name: ()
        self._references = [0] * num_blocks
        self._empty = list(reversed(range(num_blocks)))  # a stack, so that little memory is touched
        self._cached: OrderedDict[int, None] = OrderedDict()  # next to be evicted first
        self._names: dict[int, tuple[BlockHash, int, BlockHash]] = {}  # with depth and parent
        self._children: Counter[BlockHash] = Counter()
        self._blocks: dict[BlockHash, int] = {}

    @property
    def num_cached(self) -> int:
        return len(self._cached)

    @property
    def num_named(self) -> int:
        return len(self._names)

    @property
    def num_available(self) -> int:
        return len(self._empty) + len(self._cached)

    @property
    def num_active(self) -> int:
        return self.num_blocks - self.num_available

    def num_children(self, parent: BlockHash) -> int:
        return self._children[parent]

    def references(self, block: int) -> int:
        return self._references[block]

    def is_writable(self, block: int) -> bool:
        """Whether its one holder may write to it without changing what anyone else reads."""
        return self._references[block] == 1 and block not in self._names

    def allocate(self, count: int) -> list[int]:
        assert count <= self.num_available
        blocks = [self._empty.pop() if self._empty else self._evict() for _ in range(count)]
        for block in blocks:
            self._references[block] = 1
        return blocks

    def retain(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if not self._references[block]:
                del self._cached[block]
            self._references[block] += 1

    def release(self, blocks: Sequence[int]) -> None:
        """Last block first: a prefix outlives what follows it, which is useless without it."""
        references = self._references
        for block in reversed(blocks):
            references[block] = left = references[block] - 1
            assert left >= 0
            if left:
                continue
            if block in self._names:
                self._cached[block] = None
            else:
                self._empty.append(block)

    def evict_first(self, chain: Sequence[int]) -> None:
        """Put the end of a chain first in the eviction order, as far as nothing else needs it."""
        tail: list[int] = []
        for block in reversed([block for block in chain if block in self._names]):
            if block not in self._cached or self._children[self._names[block][0]] > bool(tail):
                break
            tail.append(block)
        for block in reversed(tail):
            self.demote([block, *self.find_all(self.companions(self._names[block][0]))])

    def demote(self, blocks: Iterable[int]) -> None:
        """Put those that are cached first in the eviction order."""
        for block in blocks:
            if block in self._cached:
                self._cached.move_to_end(block, last=False)

    def touch(self, blocks: Sequence[int]) -> None:
        """As if they had just been used."""
        self.retain(blocks)
        self.release(blocks)

    def next_evictions(self, count: int) -> Iterator[int]:
        """The cached blocks that allocating `count` would evict."""
        return islice(self._cached, max(count - len(self._empty), 0))

    def name(self, block: int, name: BlockHash, depth: int, parent: BlockHash = b"") -> int:
        """Make a finished block findable. Returns the name's block, which may be an older one."""
        if name not in self._blocks:
            self._blocks[name], self._names[block] = block, (name, depth, parent)
            self._children[parent] += 1
            for watcher in self.watchers:
                watcher(name, depth, block, True)
        return self._blocks[name]

    def name_all(
        self, blocks: Sequence[int], names: list[BlockHash], depths: list[int], parent: BlockHash
    ) -> None:
        """As `name`, and far cheaper for each. An older block of the same name counts as used."""
        if not self._blocks.keys().isdisjoint(names):
            for block, name, depth in zip(blocks, names, depths, strict=True):
                if (twin := self.name(block, name, depth, parent)) != block:
                    self.touch([twin])
            return
        blocks = list(blocks)
        self._blocks.update(zip(names, blocks, strict=True))
        self._names.update(zip(blocks, zip(names, depths, repeat(parent)), strict=True))
        self._children[parent] += len(names)
        for watcher in self.watchers:
            for name, depth, block in zip(names, depths, blocks, strict=True):
                watcher(name, depth, block, True)

    def find(self, name: BlockHash) -> int | None:
        return self._blocks.get(name)

    def holds(self, name: BlockHash) -> bool:
        return name in self._blocks

    def find_all(self, names: Iterable[BlockHash]) -> list[int]:
        return [self._blocks[name] for name in names if name in self._blocks]

    def find_prefix(self, names: Iterable[BlockHash]) -> list[int]:
        """The blocks with these names, up to the first that is missing."""
        blocks = []
        for name in names:
            if (block := self._blocks.get(name)) is None:
                break
            blocks.append(block)
        return blocks

    def names(self) -> Iterator[tuple[BlockHash, int]]:
        return ((name, depth) for name, depth, _ in self._names.values())

    def _evict(self) -> int:
        block, _ = self._cached.popitem(last=False)
        name, depth, parent = self._names.pop(block)
        self._children[parent] -= 1
        if not self._children[parent]:
            del self._children[parent]
        del self._blocks[name]
        self.evictions += 1
        for watcher in self.watchers:
            watcher(name, depth, block, False)
        return block
