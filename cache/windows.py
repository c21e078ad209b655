"""A group that needs only a sequence's last blocks, and frees those that its window has passed."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..protocol.groups import Group
from .group import CacheGroup, Copy, Places
from .holding import Holding
from .pool import BlockPool
from .tails import TailNames


@dataclass(slots=True)
class _Span:
    first: int  # block
    pages: "array[int]"  # block after block
    named: int  # the blocks before this one have their names


class WindowGroup(CacheGroup):
    """A further full group is one whose window has no end."""

    def __init__(
        self,
        pool: BlockPool,
        block_size: int,
        names: TailNames,
        named: bool,
        group: Group,
        chunk_blocks: int,
    ) -> None:
        super().__init__(pool, block_size, names, named)
        self._width, self._reach, self._chunk_blocks = group.pages, group.reach, chunk_blocks
        self._spans: dict[Holding, _Span] = {}

    def shortfall(self, sequence: Holding, depth: int) -> int:
        return self._unused(self._cached(sequence, depth)) + self._reserve(sequence, depth)

    def assign(self, sequence: Holding, depth: int, shared: int) -> None:
        self._pool.retain(cached := self._cached(sequence, depth))
        self._spans[sequence] = _Span(max(depth - self._reach, 0), array("i", cached), depth)

    def reserve(self, sequence: Holding, depth: int) -> None:
        self._spans[sequence].pages.fromlist(self._pool.allocate(self._reserve(sequence, depth)))

    def forks_at(self, parent: Holding, tokens: int) -> int:
        return tokens if self._spans[parent].first <= self._first_needed(tokens) else 0

    def share(self, parent: Holding, child: Holding, tokens: int) -> None:
        span, first = self._spans[parent], self._first_needed(tokens)
        self._pool.retain(pages := self._slice(span, first, self._blocks_for(tokens)))
        self._spans[child] = _Span(first, pages, min(span.named, tokens // self._block_size))

    def pages_to_write(self, sequence: Holding, end: int) -> int:
        span = self._spans[sequence]
        return self._missing(span, end) + self._width * self._must_copy(sequence, span)

    def make_writable(self, sequence: Holding, end: int) -> list[Copy]:
        span, copies = self._spans[sequence], []
        if self._must_copy(sequence, span):
            at = (sequence.planned // self._block_size - span.first) * self._width
            own = self._pool.allocate(self._width)
            copies = list(zip(span.pages[at : at + self._width], own, strict=True))
            span.pages[at : at + self._width] = array("i", own)
        if missing := self._missing(span, end):
            span.pages.fromlist(self._pool.allocate(missing))
        return copies

    def place(self, sequence: Holding, end: int, drafts: int, places: Places) -> None:
        span = self._spans[sequence]
        places.spans.append((span.first, span.pages.tobytes()))

    def drop_drafts(self, sequence: Holding) -> None:
        self._keep_up_to(self._spans[sequence], len(sequence.tokens))

    def fill(self, sequence: Holding) -> None:
        span, size = self._spans[sequence], self._block_size
        if (full := sequence.computed // size) > span.named:
            hashes = sequence.hashes(size)
            full = min(full, len(hashes))  # one that has ended never learns its last token
            self._name(self._slice(span, span.named, full), hashes[span.named : full], span.named)
            span.named = full
        # One token back, which is where a prompt's other choices fork.
        if (passed := (sequence.computed - 1) // size - self._reach - span.first) > 0:
            self._pool.release(span.pages[: passed * self._width][::-1])  # the oldest goes first
            span.first, span.pages = span.first + passed, span.pages[passed * self._width :]
            self._reserve_a_chunk(sequence, span, sequence.computed)

    def pages_of(self, sequence: Holding, block: int) -> Sequence[int]:
        return self._slice(self._spans[sequence], block, block + 1)

    def landing(self, sequence: Holding, block: int, tokens: int) -> Sequence[int]:
        return self.pages_of(sequence, block - self._skipped(sequence, tokens))

    def land(self, sequence: Holding, tokens: int) -> None:
        span, first = self._spans[sequence], self._first_needed(tokens)
        passed = (first - self._skipped(sequence, tokens) - span.first) * self._width
        self._pool.release(span.pages[:passed][::-1])
        span.first, span.pages, span.named = first, span.pages[passed:], max(span.named, first)
        self._keep_up_to(span, len(sequence.tokens))
        self._reserve_a_chunk(sequence, span, tokens)

    def held(self, sequence: Holding) -> Sequence[int]:
        return self._spans[sequence].pages

    def holders(self) -> Iterable[Holding]:
        return self._spans

    def release(self, sequence: Holding) -> None:
        self._pool.release(self._spans.pop(sequence).pages)

    def _cached(self, sequence: Holding, depth: int) -> list[int]:
        return self._find(sequence.hashes(self._block_size)[max(depth - self._reach, 0) : depth])

    def _reserve(self, sequence: Holding, depth: int) -> int:
        """Pages for the rest of a window and one chunk, which will also do for a fetched tail."""
        blocks = self._reach + 1 + max(self._chunk_blocks - min(depth, self._reach), 0)
        return min(blocks, self._blocks_for(len(sequence.tokens)) - depth) * self._width

    def _reserve_a_chunk(self, sequence: Holding, span: _Span, start: int) -> None:
        """What it has just freed is for its own prompt, before anyone else's."""
        end = min(len(sequence.tokens), start + self._chunk_blocks * self._block_size)
        free = self._pool.num_available // self._width * self._width
        span.pages.fromlist(self._pool.allocate(min(self._missing(span, end), free)))

    def _skipped(self, sequence: Holding, tokens: int) -> int:
        """The blocks between what it has and the tail at `tokens`, which need never come."""
        return max(self._first_needed(tokens) - sequence.computed // self._block_size, 0)

    def _must_copy(self, sequence: Holding, span: _Span) -> bool:
        block, offset = divmod(sequence.planned, self._block_size)
        if not (sequence.forked and offset):
            return False
        return not all(map(self._pool.is_writable, self._slice(span, block, block + 1)))

    def _keep_up_to(self, span: _Span, tokens: int) -> None:
        kept = (self._blocks_for(tokens) - span.first) * self._width
        self._pool.release(span.pages[kept:])
        del span.pages[kept:]

    def _missing(self, span: _Span, end: int) -> int:
        return max((self._blocks_for(end) - span.first) * self._width - len(span.pages), 0)

    def _slice(self, span: _Span, start: int, stop: int) -> "array[int]":
        return span.pages[(start - span.first) * self._width : (stop - span.first) * self._width]

    def _first_needed(self, tokens: int) -> int:
        return max(tokens // self._block_size - self._reach, 0)

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._block_size)
