"""A step as other ranks get it. They keep each sequence's tables, and are sent what has changed.

Writer and reader see the same steps in the same order, so they also forget a sequence at once.
"""

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ...protocol.generation import Sampling
from ...scheduling.step import Chunk, SampleRequest, Step
from ..sampling.recent import Recent

_NO_DRAW = -1
# For a rank that computes its share of the logits, but whose tokens are unused.
_ANY_DRAW = SampleRequest(Sampling(max_tokens=1, seed=0, temperature=0), choice=0, position=0)
_PAGE_BYTES = 4

_BlockEdit = tuple[int, list[int]]  # how many to keep, and what follows them
_Span = tuple[int, bytes]
_SpanEdit = tuple[int, int, int, bytes]  # its first block; the old bytes from and to; new ones


class _Changes(Struct, array_like=True):
    step: Step  # without its chunks' blocks, draws and spans
    positions: list[int] = []  # of each chunk's draw
    # The rest are by chunk.
    blocks: dict[int, _BlockEdit] = {}
    spans: dict[int, list[_SpanEdit]] = {}
    draws: dict[int, SampleRequest] = {}  # a sequence's first, without its history
    histories: dict[int, list[int]] = {}  # what follows the tokens that were sent before
    drafter_blocks: dict[int, _BlockEdit] = {}


class _Known(Struct):
    """What the ranks have of one sequence."""

    blocks: list[int] = []
    spans: list[_Span] = []
    draw: SampleRequest | None = None
    history: list[int] = []  # the reader's
    history_len: int = 0  # the writer's
    growing: list[int] = []  # the writer's own copy of `blocks`


class StepWriter:
    def __init__(self, with_draws: bool) -> None:
        """`with_draws` if one of the readers is the rank that samples."""
        self._with_draws, self._known = with_draws, Recent[_Known]()
        self._drafted = Recent[_Known]()
        self._encode = msgspec.msgpack.Encoder().encode

    def write(self, step: Step) -> bytes:
        self._known.next_step()
        bare, none = list[Chunk](), list[int]()
        changes = _Changes(replace(step, chunks=bare, drafter=[]))
        for row, chunk in enumerate(step.chunks):
            known = self._known.get(chunk.sequence) or self._known.put(chunk.sequence, _Known())
            if chunk.blocks is not known.blocks:  # a table is replaced, and never changed
                changes.blocks[row] = _block_edit(known, chunk.blocks)
            if places := chunk.places:
                if places.spans != known.spans:
                    before = known.spans or [(0, b"")] * len(places.spans)
                    changes.spans[row] = list(map(_span_edit, before, places.spans))
                    known.spans = places.spans
                places = replace(places, spans=[])
            if (draw := chunk.draw) and self._with_draws:
                if not known.draw:
                    known.draw = changes.draws[row] = replace(draw, history=None)
                if draw.history is not None:
                    changes.histories[row] = draw.history[known.history_len :]
                    known.history_len = len(draw.history)
            changes.positions.append(draw.position if draw else _NO_DRAW)
            bare.append(replace(chunk, blocks=none, draw=None, places=places))
        self._drafted.next_step()
        for row, chunk in enumerate(step.drafter):
            known = self._drafted.get(chunk.sequence) or self._drafted.put(chunk.sequence, _Known())
            if chunk.blocks is not known.blocks:
                changes.drafter_blocks[row] = _block_edit(known, chunk.blocks)
            changes.step.drafter.append(replace(chunk, blocks=none))
        return self._encode(changes)


class StepReader:
    def __init__(self, samples: bool) -> None:
        self._samples, self._known = samples, Recent[_Known]()
        self._drafted = Recent[_Known]()
        self._decode = msgspec.msgpack.Decoder(_Changes).decode

    def read(self, data: bytes) -> Step:
        self._known.next_step()
        changes = self._decode(data)
        for row, chunk in enumerate(changes.step.chunks):
            known = self._known.get(chunk.sequence) or self._known.put(chunk.sequence, _Known())
            if row in changes.blocks:
                known.blocks = _edited_blocks(known.blocks, changes.blocks[row])
            chunk.blocks = known.blocks
            if chunk.places:
                if row in changes.spans:
                    before = known.spans or [(0, b"")] * len(changes.spans[row])
                    known.spans = list(map(_edited_span, before, changes.spans[row]))
                chunk.places.spans = known.spans
            if changes.positions[row] != _NO_DRAW:
                chunk.draw = _draw(changes, row, known) if self._samples else _ANY_DRAW
        self._drafted.next_step()
        for row, chunk in enumerate(changes.step.drafter):
            known = self._drafted.get(chunk.sequence) or self._drafted.put(chunk.sequence, _Known())
            if row in changes.drafter_blocks:
                known.blocks = _edited_blocks(known.blocks, changes.drafter_blocks[row])
            chunk.blocks = known.blocks
        return changes.step


def _block_edit(known: _Known, blocks: list[int]) -> _BlockEdit:
    """Mostly a table has only grown. Comparing shows that without touching its numbers."""
    old, known.blocks = known.growing, blocks
    kept = len(old)
    old += blocks[kept:]
    if old != blocks:
        # Drafts are dropped, and shared blocks are copied, only at the end.
        kept = max(min(kept, len(blocks)) - 2, 0)
        old[kept:] = blocks[kept:]
        if old != blocks:
            old[:], kept = blocks, 0
    return kept, blocks[kept:]


def _edited_blocks(before: list[int], edit: _BlockEdit) -> list[int]:
    kept, more = edit
    blocks = before[:kept]  # a step in flight may still have the old list
    blocks += more
    return blocks


def _span_edit(before: _Span, after: _Span) -> _SpanEdit:
    """A window loses pages at its start, and gains or loses them at its end."""
    (_, old), (first, new) = before, after
    start = max(old.find(new[:_PAGE_BYTES]), 0)
    kept = old[start : start + len(new)]
    size = len(kept) if new.startswith(kept) else 0
    return first, start, start + size, new[size:]


def _edited_span(before: _Span, edit: _SpanEdit) -> _Span:
    first, start, stop, more = edit
    return first, before[1][start:stop] + more


def _draw(changes: _Changes, row: int, known: _Known) -> SampleRequest:
    first = known.draw = known.draw or changes.draws[row]
    history = None
    if row in changes.histories:
        history = known.history
        history += changes.histories[row]
    position = changes.positions[row]
    return SampleRequest(first.sampling, first.choice, position, history, first.prompt_len)
