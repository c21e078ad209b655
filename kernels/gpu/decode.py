"""Attention for sequences with one new token: spans of each context, and then their merge."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import Batch
from .attention import BATCH_TENSORS, Scoring, Tiles, attend, padded, shared_arguments
from .merge import MAX_SPLITS, merge


def decode_attention(
    out: Tensor,
    queries: Tensor,
    kv: Tensor,
    batch: Batch,
    scoring: Scoring,
    processors: int,
) -> None:
    """Fill the rows of `out` whose sequences have one new token.

    A context is split among programs. The grid follows from the number of sequences alone, and each
    program finds its span on the device, so that one captured launch serves every length.
    """
    sequences, kv_heads, dim = len(batch.context_lens), kv.shape[1], kv.shape[-1]
    heads = queries.shape[1] // dim
    # Even a full batch is split, or its one long context would finish long after the others.
    splits = min(max(16 * processors // (sequences * kv_heads), 4), MAX_SPLITS)
    min_span = 128 if sequences * kv_heads < processors else 512
    partial = queries.new_empty((sequences, heads, splits, dim), dtype=torch.float32)
    log_sums = queries.new_empty((sequences, heads, splits), dtype=torch.float32)
    tiles = _tiles(heads // kv_heads, padded(dim) * queries.element_size())
    arguments = shared_arguments(queries, kv, batch, scoring, tiles)
    _decode[(kv_heads, sequences, splits)](partial, log_sums, min_span, **arguments)
    starts = batch.query_starts
    merge(out, partial, log_sums, starts, scoring.value_scale, scoring.sinks, by_sequence=True)


def _tiles(group: int, key_bytes: int) -> Tiles:
    # 16 KiB of keys a turn leaves room for several programs on a multiprocessor.
    return Tiles(padded(group), min(max(16384 // key_bytes, 16), 64), num_warps=4, num_stages=3)


@triton.jit(do_not_specialize=["min_span", "window"], do_not_specialize_on_alignment=BATCH_TENSORS)
def _decode(
    partial,
    log_sums,
    min_span,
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
    kv_head, sequence, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    heads, splits = tl.num_programs(0) * GROUP, tl.num_programs(2)
    token = tl.load(query_starts + sequence)
    context = tl.load(context_lens + sequence)
    table = block_table + tl.load(table_starts + sequence)
    if tl.load(query_starts + sequence + 1) - token != 1:
        return

    rows, dims = tl.arange(0, ROWS), tl.arange(0, PADDED_DIM)
    head = kv_head * GROUP + rows
    results = (sequence.to(tl.int64) * heads + head) * splits + split
    visible = tl.minimum(context, window)
    span = tl.maximum(tl.cdiv(visible, splits * KEYS) * KEYS, min_span)
    first_key = context - visible + split * span
    if first_key >= context:
        tl.store(log_sums + results, -float("inf"), mask=rows < GROUP)
        return

    real = (rows < GROUP)[:, None] & (dims < DIM)
    q = tl.load(queries + (token.to(tl.int64) * heads + head[:, None]) * DIM + dims, real, 0.0)
    attended, log_sum = attend(
        q,
        tl.zeros_like(rows) + context - 1,
        context - 1,
        context - 1,
        kv + kv_head.to(tl.int64) * head_stride,
        table,
        first_key,
        tl.minimum(first_key + span, context),
        block_stride,
        scale,
        window,
        softcap,
        CAPPED,
        BLOCK_SIZE,
        DIM,
        KEYS,
    )
    tl.store(partial + results[:, None] * DIM + dims, attended, mask=real)
    tl.store(log_sums + results, log_sum, mask=rows < GROUP)
