"""A step's plan as tensors, in buffers that stay in place so that a captured step can read them."""

import struct
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from ...kernels.backend import Batch
from ...kernels.device import pinned
from ...scheduling.settings import SchedulerSettings
from ...scheduling.step import Chunk, Step
from .groups import GroupBuffers


class InputBuffers:
    def __init__(self, settings: SchedulerSettings, device: torch.device) -> None:
        self._block_size = settings.block_size
        tokens, sequences = settings.max_num_batched_tokens, settings.max_num_seqs
        table = sequences * settings.blocks_for(settings.context_tokens)
        sizes = [tokens, tokens, tokens, sequences + 1, sequences, sequences, table]
        # One buffer, with the large and mostly empty table last, so that a step is one short copy.
        *self._starts, total = accumulate(sizes, initial=0)
        self._host = np.zeros(total, dtype=np.int32)
        self._buffer = torch.from_numpy(self._host).to(device)
        self._rows: dict[int, tuple[list[int], bytes]] = {}  # of the last step, by sequence
        self._sizes, self._views = list[int](), list[Tensor]()  # of the last step
        self._groups = GroupBuffers(settings, device) if settings.groups else None
        self.largest = self._batch(self._slices(sizes), tokens, settings.context_tokens, None)

    def load(self, step: Step) -> Batch:
        size = self._block_size
        token_ids, positions, slots, context_lens = (list[int]() for _ in range(4))
        query_starts = [0]
        for chunk in step.chunks:
            start, end, blocks = chunk.start, chunk.start + len(chunk.tokens), chunk.blocks
            token_ids += chunk.tokens
            for position in range(start, end):
                positions.append(position)
                slots.append(blocks[position // size] * size + position % size)
            query_starts.append(len(token_ids))
            context_lens.append(end)
        *table_starts, table_size = accumulate((len(c.blocks) for c in step.chunks), initial=0)
        lists = token_ids, positions, slots, query_starts, context_lens, table_starts
        columns = [*map(_packed, lists), self._table(step)]
        for start, data in zip(self._starts, columns, strict=True):
            self._host.data.cast("B")[4 * start : 4 * start + len(data)] = data
        if not self._buffer.is_cpu:
            used = torch.from_numpy(self._host[: self._starts[-1] + table_size])
            self._buffer[: len(used)].copy_(pinned(used, self._buffer.device), non_blocking=True)
        if self._groups:
            self._groups.load(step)
        return self._batch(
            self._slices([len(data) // 4 for data in columns]),
            max_query_len=max(len(chunk.tokens) for chunk in step.chunks),
            max_context_len=max(context_lens),
            prefill_context_tokens=sum(chunk.end for chunk in step.chunks if len(chunk.tokens) > 1),
        )

    def idle(self) -> Batch:
        """One row that stores nothing, by which a replica still lends its experts to the others."""
        batch = self.load(Step([Chunk(sequence=-1, start=0, tokens=[0], blocks=[0])]))
        batch.slots.fill_(-1)
        if self._groups:
            self._groups.store_nothing()
        return batch

    def _table(self, step: Step) -> bytes:
        """A stream gets a new list of blocks only now and then, so most rows are packed already."""
        before, rows = self._rows, []
        self._rows = {}
        for chunk in step.chunks:
            row = before.get(chunk.sequence)
            if row is None or row[0] is not chunk.blocks:
                row = chunk.blocks, _packed(chunk.blocks)
            self._rows[chunk.sequence] = row
            rows.append(row[1])
        return b"".join(rows)

    def _slices(self, sizes: list[int]) -> list[Tensor]:
        if sizes != self._sizes:
            spans = zip(self._starts, sizes, strict=True)
            self._sizes, self._views = sizes, [self._buffer[at : at + size] for at, size in spans]
        return self._views

    def _batch(
        self,
        tensors: list[Tensor],
        max_query_len: int,
        max_context_len: int,
        prefill_context_tokens: int | None,
    ) -> Batch:
        token_ids, positions, slots, query_starts, context_lens, table_starts, table = tensors
        return Batch(
            token_ids=token_ids,
            positions=positions,
            slots=slots,
            query_starts=query_starts,
            context_lens=context_lens,
            table_starts=table_starts,
            block_table=table,
            max_query_len=max_query_len,
            max_context_len=max_context_len,
            prefill_context_tokens=prefill_context_tokens,
            groups=self._groups.tables if self._groups else None,
        )


def _packed(values: list[int]) -> bytes:
    return struct.pack(f"{len(values)}i", *values)  # several times as fast as numpy's conversion
