"""Attention for sequences with several new tokens, a tile of queries for each program.

A short chunk has too few tiles to fill the device. Each tile's keys are then split among programs,
as a decoding sequence's are.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import Batch
from .attention import BATCH_TENSORS, LOG2_E, Chip, Scoring, Tiles, attend, padded, shared_arguments
from .merge import MAX_SPLITS, merge

_MIN_SPAN = 128  # a multiple of every tile's keys


def prefill_attention(
    out: Tensor,
    queries: Tensor,
    kv: Tensor,
    batch: Batch,
    scoring: Scoring,
    chip: Chip,
) -> None:
    """Fill the rows of `out` whose sequences have several new tokens. It may spoil the others."""
    sequences, kv_heads, dim = len(batch.context_lens), kv.shape[1], kv.shape[-1]
    tiles = _tiles(padded(dim), queries.element_size(), chip.shared_bytes)
    rows, splits = queries.numel() // (kv_heads * dim), splits_of(queries, kv, batch, scoring, chip)
    # One compiled kernel serves both cases, so it always gets these.
    spans = (len(queries), queries.shape[1] // dim, splits) if splits > 1 else (1,)
    partial = queries.new_empty((*spans, dim), dtype=torch.float32)
    log_sums = queries.new_empty(spans, dtype=torch.float32)
    arguments = shared_arguments(queries, kv, batch, scoring, tiles)
    _prefill[(kv_heads, rows // tiles.rows + sequences, splits)](
        out,
        partial,
        log_sums,
        sequences,
        scoring.value_scale,
        scoring.sinks,
        _MIN_SPAN,
        **arguments,
    )
    if splits > 1:
        starts = batch.query_starts
        merge(out, partial, log_sums, starts, scoring.value_scale, scoring.sinks, by_sequence=False)


def splits_of(queries: Tensor, kv: Tensor, batch: Batch, scoring: Scoring, chip: Chip) -> int:
    """A captured step has the longest context that there can be, and its spare programs return."""
    kv_heads, dim = kv.shape[1], kv.shape[-1]
    tiles = _tiles(padded(dim), queries.element_size(), chip.shared_bytes)
    programs = kv_heads * -(-queries.numel() // (kv_heads * dim * tiles.rows))
    keys = min(filter(None, [batch.max_context_len, batch.prefill_context_tokens, scoring.window]))
    return max(min(chip.processors // programs, -(-keys // _MIN_SPAN), MAX_SPLITS), 1)


def _tiles(dim: int, value_bytes: int, shared_bytes: int) -> Tiles:
    if value_bytes == 4:  # exact float32 products do without the tensor cores
        return Tiles(16, 16, num_warps=4, num_stages=2)
    stages = 3 if shared_bytes >= 160 * 1024 else 2
    if dim <= 128:
        return Tiles(128, 64, num_warps=8, num_stages=stages)
    if dim > 256:
        return Tiles(32, 16, num_warps=8, num_stages=stages)
    # Hopper multiplies straight from shared memory, which leaves registers for twice the rows.
    return Tiles(128 if shared_bytes >= 200 * 1024 else 64, 32, num_warps=8, num_stages=stages)


@triton.jit(do_not_specialize=["sequences", "window"], do_not_specialize_on_alignment=BATCH_TENSORS)
def _prefill(
    out,
    partial,
    log_sums,
    sequences,
    value_scale,
    sinks,
    MIN_SPAN: tl.constexpr,
    queries,
    kv,
    query_starts,
    context_lens,
    table_starts,
    block_table,
    block_stride,
    head_stride,
    scale,
    window,
    softcap,
    CAPPED: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
):
    kv_head, heads = tl.program_id(0), tl.num_programs(0) * GROUP
    tile = tl.num_programs(1) - 1 - tl.program_id(1)  # later tiles take longer, so they go first

    # Sequence s has the tiles from query_starts[s] * GROUP // ROWS + s on: at most one to spare.
    sequence, past = 0, sequences
    while past - sequence > 1:
        middle = (sequence + past) // 2
        if tl.load(query_starts + middle) * GROUP // ROWS + middle <= tile:
            sequence = middle
        else:
            past = middle
    first_token = tl.load(query_starts + sequence)
    tokens = tl.load(query_starts + sequence + 1) - first_token
    first_row = (tile - first_token * GROUP // ROWS - sequence) * ROWS
    if (tokens == 1) | (first_row >= tokens * GROUP):
        return

    rows, dims = first_row + tl.arange(0, ROWS), tl.arange(0, PADDED_DIM)
    head = kv_head * GROUP + rows % GROUP
    places, is_row = (first_token + rows // GROUP) * heads + head, rows < tokens * GROUP
    real = is_row[:, None] & (dims < DIM)
    cached = tl.load(context_lens + sequence) - tokens
    lowest = cached + first_row // GROUP
    highest = cached + tl.minimum((first_row + ROWS - 1) // GROUP, tokens - 1)
    split, splits = tl.program_id(2), tl.num_programs(2)
    earliest = tl.maximum(lowest - window + 1, 0)
    span = tl.maximum(tl.cdiv(highest + 1 - earliest, splits * KEYS) * KEYS, MIN_SPAN)
    first_key = earliest + split * span
    if first_key > highest:
        tl.store(log_sums + places * splits + split, -float("inf"), mask=is_row)
        return

    attended, log_sum = attend(
        tl.load(queries + places.to(tl.int64)[:, None] * DIM + dims, mask=real, other=0.0),
        cached + rows // GROUP,
        lowest,
        highest,
        kv + kv_head.to(tl.int64) * head_stride,
        block_table + tl.load(table_starts + sequence),
        first_key,
        tl.minimum(first_key + span, highest + 1),
        block_stride,
        scale,
        window,
        softcap,
        CAPPED,
        BLOCK_SIZE,
        DIM,
        KEYS,
    )
    if splits > 1:
        results = places * splits + split
        tl.store(partial + results[:, None] * DIM + dims, attended, mask=real)
        tl.store(log_sums + results, log_sum, mask=is_row)
    else:
        if sinks is not None:
            attended /= 1 + tl.exp2(tl.load(sinks + head) * LOG2_E - log_sum)[:, None]
        tl.store(out + places.to(tl.int64)[:, None] * DIM + dims, attended * value_scale, mask=real)
