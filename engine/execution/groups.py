"""A step's tables for the cache groups beyond the first, and its copies of snapshots."""

from collections.abc import Iterator
from typing import Literal

import numpy as np
import torch

from ...cache.group import Places
from ...kernels.backend import GroupTables
from ...kernels.device import pinned
from ...protocol.groups import pages_a_block
from ...scheduling.settings import SchedulerSettings
from ...scheduling.step import Chunk, Step


class GroupBuffers:
    """As `InputBuffers`, with a row for each column of the layout but the first, then a state's."""

    def __init__(self, settings: SchedulerSettings, device: torch.device) -> None:
        self._settings = settings
        paged = [group for group in settings.groups if group.kind != "state"]
        self._widths, self._has_state = [g.pages for g in paged], bool(settings.state_slots)
        rows, sequences = pages_a_block(settings.groups), settings.max_num_seqs
        longest, chunk = settings.blocks_for(settings.context_tokens), settings.chunk_blocks
        in_flight = (settings.stages + 1) * chunk + 1
        table = sum(g.pages * min(longest, g.most_blocks(in_flight)) for g in paged)
        shapes = [(rows, settings.max_num_batched_tokens), (rows, sequences), (rows, sequences)]
        ends = np.cumsum([height * width for height, width in shapes]).tolist()
        self._table_start = ends[-1]
        self._host = np.zeros(ends[-1] + sequences * table, dtype=np.int32)
        self._buffer = torch.from_numpy(self._host).to(device)
        *on_host, self._table = np.split(self._host, ends)
        *on_device, block_table = self._buffer.tensor_split(ends)
        self._slots, self._context_lens, self._starts = map(np.reshape, on_host, shapes)
        slots, context_lens, starts = map(torch.reshape, on_device, shapes)
        self.tables = GroupTables(slots, context_lens, starts, block_table)

    def load(self, step: Step) -> None:
        places = [chunk.places or self._scratch(chunk) for chunk in step.chunks]
        counts = np.array([len(chunk.tokens) for chunk in step.chunks])
        ends, last_rows = np.array([chunk.end for chunk in step.chunks]), counts.cumsum()
        owners = np.repeat(np.arange(len(places)), counts)
        positions = np.arange(len(owners)) + (ends - last_rows)[owners]
        size, row, used = self._settings.block_size, 0, 0
        for group, width in enumerate(self._widths):
            first_blocks, spans = zip(*(each.spans[group] for each in places), strict=True)
            by_block = np.frombuffer(b"".join(spans), np.int32).reshape(-1, width)
            self._table[used : used + by_block.size].reshape(width, -1)[:] = by_block.T
            firsts, sizes = np.array(first_blocks), np.array([*map(len, spans)]) // (4 * width)
            starts = used + sizes.cumsum() - sizes + np.arange(width)[:, None] * len(by_block)
            pages = self._table[starts[:, owners] + positions // size - firsts[owners]]
            own = slice(row, row + width)
            self._slots[own, : len(owners)] = pages * size + positions % size
            self._context_lens[own, : len(places)] = ends - firsts * size
            self._starts[own, : len(places)] = starts
            row, used = row + width, used + by_block.size
        if self._has_state:
            self._load_states(places, last_rows.tolist())
        if not self._buffer.is_cpu:
            filled = torch.from_numpy(self._host[: self._table_start + used])
            staged = pinned(filled, self._buffer.device)
            self._buffer[: len(staged)].copy_(staged, non_blocking=True)

    def store_nothing(self) -> None:
        """For the one row that was loaded. A state must go somewhere, so it has a slot apart."""
        self.tables.slots[:, :1].fill_(-1)
        if self._has_state:
            self.tables.slots[-1, :1].fill_(self._settings.first_slot + self._settings.state_slots)

    def _load_states(self, places: list[Places], last_rows: list[int]) -> None:
        first, writes = self._settings.first_slot, [-1] * last_rows[-1]
        for each, end in zip(places, last_rows, strict=True):
            writes[end - len(each.writes) : end] = [first + slot for slot in each.writes]
        self._slots[-1, : len(writes)] = writes
        self._starts[-1, : len(places)] = [-1 if p.read < 0 else first + p.read for p in places]

    def _scratch(self, chunk: Chunk) -> Places:
        """For a trial step, which has no manager. Running it twice gives the same result."""
        settings, places, column = self._settings, Places(), 1
        for width in self._widths:
            columns = range(column, column := column + width)
            firsts = [each * settings.num_blocks for each in columns]
            places.spans.append((0, np.add.outer(chunk.blocks, firsts).astype(np.int32).tobytes()))
        if slots := settings.state_slots:
            read, write = ((2 * chunk.sequence + at % 2) % slots for at in (chunk.start, chunk.end))
            places.read, places.writes = read if chunk.start else -1, [write]
        return places


def snapshot_copies(
    step: Step, settings: SchedulerSettings, lanes: int, which: Literal["load", "save"]
) -> Iterator[list[tuple[int, int]]]:
    """For each snapshot, from lane to lane. A slot has each lane's share of a state in one run."""
    for chunk in step.chunks:
        if chunk.places and (pages := getattr(chunk.places, which)):
            first = (settings.first_slot + chunk.places.writes[0]) * len(pages) * lanes
            stored = [page * lanes + lane for lane in range(lanes) for page in pages]
            live = range(first, first + len(stored))
            yield list(zip(*((stored, live) if which == "load" else (live, stored)), strict=True))
