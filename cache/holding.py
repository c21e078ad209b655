"""What the cache knows of a sequence: its tokens, its blocks, and how far their KV reaches."""

from dataclasses import KW_ONLY, dataclass, field

from ..protocol.hashing import BlockHash, chain_hashes
from ..protocol.images import Image


@dataclass(eq=False, slots=True)
class Holding:
    tokens: list[int]
    prompt_len: int
    root: BlockHash
    _: KW_ONLY
    images: tuple[Image, ...] = ()
    cached_elsewhere: bool = False  # so its blocks go first in the eviction order when it is done
    shared_tokens: int = 0  # its longest prefix that any node has, with or without a tail

    blocks: list[int] = field(default_factory=list)  # replaced, never changed: steps share it
    planned: int = 0  # tokens with KV once the steps in flight are done
    computed: int = 0  # tokens with KV now
    named_blocks: int = 0
    forked: bool = False  # as parent or child: nothing else shares a block that is still written
    steps_in_flight: int = 0

    reached: int = 0  # the most that `computed` has ever been
    cached_tokens: int = 0  # prompt tokens that no node computed for this sequence
    preemptions: int = 0
    _hashes: list[BlockHash] = field(default_factory=list)

    @property
    def reusable(self) -> int:
        """How many tokens may get their KV from a cache."""
        return len(self.tokens)

    def hashes(self, block_size: int) -> list[BlockHash]:
        """The names of its full blocks."""
        hashed = len(self._hashes) * block_size
        if hashed + block_size <= len(self.tokens):
            parent = self._hashes[-1] if self._hashes else self.root
            self._hashes += chain_hashes(
                parent, self.tokens[hashed:], block_size, self.images, hashed
            )
        return self._hashes

    def inherit_hashes(self, hashes: list[BlockHash]) -> None:
        """Take the names of leading blocks from someone who has already worked them out."""
        self._hashes = hashes
