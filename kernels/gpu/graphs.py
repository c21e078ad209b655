"""Small steps, recorded once for each of a few shapes and padded up to the next of them."""

import gc
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..backend import Batch, Forward

Step = Callable[[], Tensor]

# Past 512 rows a step's matrix products take longer than launching them does. Padding rows cost
# little while a step is bound by reading the weights.
_DECODE_ROWS = [1, 2, 4, 8, *range(16, 128, 16), *range(128, 513, 32)]
_PROMPT_ROWS = [16, 32, 64, 96, *range(128, 513, 64)]
_PROMPT_SEQUENCES = [1, 8, 64, 512]


class Bucket(NamedTuple):
    prompts: bool  # whether a sequence may have several new tokens
    rows: int
    sequences: int


def buckets(max_rows: int, max_sequences: int) -> list[Bucket]:
    """Ascending, so that the first to hold a step is the one that pads it least."""

    def up_to(limit: int, sizes: list[int]) -> set[int]:
        return {min(size, limit) for size in sizes}

    decode = [Bucket(False, n, n) for n in up_to(min(max_rows, max_sequences), _DECODE_ROWS)]
    mixed = [
        Bucket(True, rows, sequences)
        for rows in up_to(max_rows, _PROMPT_ROWS) - {1}
        for sequences in up_to(min(rows - 1, max_sequences), _PROMPT_SEQUENCES)
    ]
    return sorted(decode + mixed)


class BucketedSteps:
    """A forward that replays a recording whenever one holds the batch.

    Recordings read `largest`'s tensors. A batch is their leading slices, so it is in place already,
    and only what lies between it and its bucket's end is written here.
    """

    def __init__(self, forward: Forward, largest: Batch, record: Callable[[Step], Step]) -> None:
        self._forward, self._largest = forward, largest
        self._buckets = buckets(len(largest.token_ids), len(largest.context_lens))
        self._steps: dict[Bucket, Step] = {}
        largest.query_starts[:1].zero_()
        # Largest first, so that the others fit in the memory that it leaves.
        for bucket in reversed(self._buckets):
            self._pad(0, 0, bucket)
            self._steps[bucket] = record(partial(forward, self._batch(bucket)))

    def __call__(self, batch: Batch) -> Tensor:
        if bucket := self._padded(batch):
            return self._steps[bucket]()[: len(batch.token_ids)]
        return self._forward(batch)

    def unrecorded(self, batch: Batch) -> Tensor:
        """The launches that a replay stands for. Their shapes are its own, so they round alike."""
        bucket = self._padded(batch)
        return self._forward(self._batch(bucket) if bucket else batch)[: len(batch.token_ids)]

    def _padded(self, batch: Batch) -> Bucket | None:
        rows, sequences = len(batch.token_ids), len(batch.context_lens)
        prompts = batch.max_query_len > 1
        for bucket in self._buckets:
            if bucket.prompts == prompts and bucket.rows >= rows and bucket.sequences >= sequences:
                self._pad(rows, sequences, bucket)
                return bucket
        return None

    def _pad(self, rows: int, sequences: int, bucket: Bucket) -> None:
        """Spare rows store nothing and belong to no sequence. Spare sequences have no rows."""
        batch = self._largest
        if rows < bucket.rows:
            batch.token_ids[rows : bucket.rows].zero_()
            batch.positions[rows : bucket.rows].zero_()
            batch.slots[rows : bucket.rows].fill_(-1)
            if batch.groups:
                batch.groups.slots[:, rows : bucket.rows].fill_(-1)
        if sequences < bucket.sequences:
            batch.query_starts[sequences + 1 : bucket.sequences + 1].fill_(rows)

    def _batch(self, bucket: Bucket) -> Batch:
        batch, (prompts, rows, sequences) = self._largest, bucket
        return replace(
            batch,
            token_ids=batch.token_ids[:rows],
            positions=batch.positions[:rows],
            slots=batch.slots[:rows],
            query_starts=batch.query_starts[: sequences + 1],
            context_lens=batch.context_lens[:sequences],
            table_starts=batch.table_starts[:sequences],
            max_query_len=rows if prompts else 1,
            prefill_context_tokens=None,
        )


class CudaRecorder:
    """Records steps as CUDA graphs. They share their memory, as only one runs at a time."""

    def __init__(self, device: torch.device) -> None:
        gc.collect()  # an old graph that is collected during a capture would abort it
        self._memory = torch.cuda.graph_pool_handle()
        # Not torch's shared one: a dying graph frees its stream's cuBLAS workspace, even if other
        # graphs hold that address.
        self._stream = torch.cuda.Stream(device)

    def __call__(self, step: Step) -> Step:
        step()  # loads kernels and libraries, which cannot happen during a capture
        graph = torch.cuda.CUDAGraph()
        # "thread_local" lets other threads use the device meanwhile.
        capturing = torch.cuda.graph(
            graph, pool=self._memory, stream=self._stream, capture_error_mode="thread_local"
        )
        # Alone, a failed capture leaves this thread on a stream that steps do not wait for.
        with torch.cuda.stream(self._stream), capturing:
            out = step()

        def replay() -> Tensor:
            graph.replay()
            return out

        return replay
