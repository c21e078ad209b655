"""Which node holds how much of a prompt. Always a hint: a wrong answer costs only time."""

from bisect import bisect_left, bisect_right
from collections.abc import Container, Iterable
from dataclasses import dataclass
from functools import cache, cached_property

from ..cache.tails import tail_stem
from ..protocol.hashing import BlockHash
from ..protocol.messages import Holdings

KEY_BYTES = 8  # a collision misleads a router, but a fetch compares whole names
_WIDEST_GAP = 16  # blocks, between two that are indexed
_TAILS_TRIED = 128  # blocks, back from the end of what a node holds


def is_indexed(depth: int) -> bool:
    """Names are chained, so a sample will do: every block at first, fewer further in."""
    blocks = depth + 1
    return blocks % (1 if blocks <= 64 else 4 if blocks <= 512 else _WIDEST_GAP) == 0


@cache
def _indexed_depths(bits: int) -> list[int]:
    return list(filter(is_indexed, range(2**bits)))


@dataclass(frozen=True)
class Probes:
    """The indexed blocks of one prompt."""

    keys: list[bytes]
    tokens: list[int]  # tokens[i]: the length of a prefix that has the first i keys

    @cached_property
    def _deepest_first(self) -> list[bytes]:
        return self.keys[::-1]

    @classmethod
    def of(cls, names: list[BlockHash], block_size: int) -> "Probes":
        depths = _indexed_depths(len(names).bit_length())
        depths = depths[: bisect_left(depths, len(names))]
        keys = [names[depth][:KEY_BYTES] for depth in depths]
        return cls(keys, [0, *((depth + 1) * block_size for depth in depths)])

    def tokens_in(self, held: Container[bytes], known: int = 0) -> int:
        """The prefix that `held` has, or that it extends beyond the `known` tokens."""
        first = bisect_right(self.tokens, known) - 1 if known else 0
        if first == len(self.keys) or self.keys[first] not in held:
            return known
        rest = 0, len(self.keys) - first - 1
        return self.tokens[
            -1 - bisect_left(self._deepest_first, True, *rest, key=held.__contains__)
        ]


@dataclass(frozen=True)
class TailProbes:
    """For a model with several cache groups, where a prefix is of use only with its tail."""

    names: list[BlockHash]
    block_size: int

    def depths(self, tokens: int) -> range:
        """Where a node that holds so many may be able to resume, in blocks, the best first."""
        deepest = min(tokens // self.block_size + _WIDEST_GAP - 1, len(self.names)) if tokens else 0
        return range(deepest, max(deepest - _TAILS_TRIED, 0), -1)

    def key(self, depth: int) -> bytes:
        return tail_stem(self.names[depth - 1])[:KEY_BYTES]


class MemoryIndex:
    """Fed by the nodes' own links, so it serves one router."""

    def __init__(self) -> None:
        self._held: dict[str, set[bytes]] = {}

    def apply(self, boot_id: str, changes: Holdings) -> None:
        held = self._held.setdefault(boot_id, set())
        held.difference_update(changes.evicted)
        held.update(changes.stored)

    def drop(self, boot_id: str) -> None:
        self._held.pop(boot_id, None)

    def lookup(self, probes: Probes, boot_ids: Iterable[str]) -> dict[str, int]:
        """How many leading tokens each node holds."""
        return {boot_id: probes.tokens_in(self._held.get(boot_id, ())) for boot_id in boot_ids}

    def resumable(self, probes: TailProbes, held: dict[str, int]) -> dict[str, int]:
        """What is left of each `lookup`, up to a tail that the node has."""

        def deepest(keys: Container[bytes], tokens: int) -> int:
            return next((depth for depth in probes.depths(tokens) if probes.key(depth) in keys), 0)

        return {
            boot_id: deepest(self._held.get(boot_id, ()), tokens) * probes.block_size
            for boot_id, tokens in held.items()
        }
