"""Attention for sequences with several new tokens, a tile of queries for each program."""

import triton
import triton.language as tl
from torch import Tensor

from ..backend import Batch
from .attention import BATCH_TENSORS, LOG2_E, Scoring, Tiles, attend, padded, shared_arguments


def prefill_attention(
    out: Tensor,
    queries: Tensor,
    kv: Tensor,
    batch: Batch,
    scoring: Scoring,
    shared_bytes: int,
) -> None:
    """Fill the rows of `out` whose sequences have several new tokens."""
    sequences, kv_heads, dim = len(batch.context_lens), kv.shape[1], kv.shape[-1]
    tiles = _tiles(padded(dim), queries.element_size(), shared_bytes)
    rows = queries.numel() // (kv_heads * dim)
    arguments = shared_arguments(queries, kv, batch, scoring, tiles)
    _prefill[(kv_heads, rows // tiles.rows + sequences)](
        out, sequences, scoring.value_scale, scoring.sinks, **arguments
    )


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
    sequences,
    value_scale,
    sinks,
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
    offsets = ((first_token + rows // GROUP).to(tl.int64) * heads + head)[:, None] * DIM + dims
    real = (rows < tokens * GROUP)[:, None] & (dims < DIM)
    cached = tl.load(context_lens + sequence) - tokens
    lowest = cached + first_row // GROUP
    highest = cached + tl.minimum((first_row + ROWS - 1) // GROUP, tokens - 1)
    attended, log_sum = attend(
        tl.load(queries + offsets, mask=real, other=0.0),
        cached + rows // GROUP,
        lowest,
        highest,
        kv + kv_head.to(tl.int64) * head_stride,
        block_table + tl.load(table_starts + sequence),
        tl.maximum(lowest - window + 1, 0),
        highest + 1,
        block_stride,
        scale,
        window,
        softcap,
        CAPPED,
        BLOCK_SIZE,
        DIM,
        KEYS,
    )
    if sinks is not None:
        attended /= 1 + tl.exp2(tl.load(sinks + head) * LOG2_E - log_sum)[:, None]
    tl.store(out + offsets, attended * value_scale, mask=real)
