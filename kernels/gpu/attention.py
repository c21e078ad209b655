"""Paged attention in Triton.

The query heads that share a KV head are rows of one tile, so that its keys are read once. Sequences
with one new token go to the decode kernel, and the others to the prefill kernel. Each skips what is
not its own, so a step can mix them in any order.

What varies between steps is kept out of Triton's specialisation: nothing compiles after start-up.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import Batch
from .fp8 import for_triton, widened

MAX_SPLITS = 64
_NO_WINDOW = 2**30
_LOG2_E = tl.constexpr(math.log2(math.e))
_BATCH_TENSORS = ["query_starts", "context_lens", "table_starts", "block_table"]


class Scoring(NamedTuple):
    """As in `Backend.attention`. `scale` includes that of the keys."""

    scale: float
    window: int | None
    softcap: float | None
    value_scale: float
    sinks: Tensor | None = None


class Tiles(NamedTuple):
    rows: int
    keys: int
    num_warps: int
    num_stages: int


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
    tiles = _decode_tiles(heads // kv_heads, padded(dim) * queries.element_size())
    arguments = _arguments(queries, kv, batch, scoring, tiles)
    _decode[(kv_heads, sequences, splits)](partial, log_sums, min_span, **arguments)
    _merge[(heads, sequences)](
        out,
        partial,
        log_sums,
        batch.query_starts,
        splits,
        scoring.value_scale,
        scoring.sinks,
        DIM=dim,
        PADDED_DIM=padded(dim),
        MAX_SPLITS=MAX_SPLITS,
        num_warps=max(padded(dim) // 128, 1),
    )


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
    tiles = _prefill_tiles(padded(dim), queries.element_size(), shared_bytes)
    rows = queries.numel() // (kv_heads * dim)
    arguments = _arguments(queries, kv, batch, scoring, tiles)
    _prefill[(kv_heads, rows // tiles.rows + sequences)](
        out, sequences, scoring.value_scale, scoring.sinks, **arguments
    )


def padded(dim: int) -> int:
    """A tile's side is a power of two, and at least 16 in a matrix product."""
    return max(1 << (dim - 1).bit_length(), 16)


def _decode_tiles(group: int, key_bytes: int) -> Tiles:
    # 16 KiB of keys a turn leaves room for several programs on a multiprocessor.
    return Tiles(padded(group), min(max(16384 // key_bytes, 16), 64), num_warps=4, num_stages=3)


def _prefill_tiles(dim: int, value_bytes: int, shared_bytes: int) -> Tiles:
    if value_bytes == 4:  # exact float32 products do without the tensor cores
        return Tiles(16, 16, num_warps=4, num_stages=2)
    stages = 3 if shared_bytes >= 160 * 1024 else 2
    if dim <= 128:
        return Tiles(128, 64, num_warps=8, num_stages=stages)
    if dim > 256:
        return Tiles(32, 16, num_warps=8, num_stages=stages)
    # Hopper multiplies straight from shared memory, which leaves registers for twice the rows.
    return Tiles(128 if shared_bytes >= 200 * 1024 else 64, 32, num_warps=8, num_stages=stages)


def _arguments(
    queries: Tensor, kv: Tensor, batch: Batch, scoring: Scoring, tiles: Tiles
) -> dict[str, Any]:
    _, kv_heads, _, block_size, dim = kv.shape
    return {
        "queries": queries,
        "kv": for_triton(kv),
        **{name: getattr(batch, name) for name in _BATCH_TENSORS},
        "block_stride": kv.stride(0),
        "head_stride": kv.stride(1),
        "scale": scoring.scale * math.log2(math.e),  # the kernels exponentiate in base two
        "window": min(scoring.window or _NO_WINDOW, _NO_WINDOW),
        "softcap": (scoring.softcap or 0.0) * math.log2(math.e),
        "CAPPED": bool(scoring.softcap),
        "GROUP": queries.shape[1] // (kv_heads * dim),
        "BLOCK_SIZE": block_size,
        "DIM": dim,
        "PADDED_DIM": padded(dim),
        "ROWS": tiles.rows,
        "KEYS": tiles.keys,
        "num_warps": tiles.num_warps,
        "num_stages": tiles.num_stages,
    }


@triton.jit
def _attend(
    q,  # [rows, padded dim]
    positions,  # [rows], from `lowest` to `highest`
    lowest,
    highest,
    head_kv,
    table,
    first_key,
    end_key,
    block_stride,
    scale,
    window,
    softcap,
    CAPPED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    KEYS: tl.constexpr,
):
    """Each row's attention over a span of keys, and the base-two log of its softmax's sum."""
    dims = tl.arange(0, q.shape[1])
    # Finite, so that a row which sees no key in its first tile does not compute inf - inf.
    peak = tl.full([q.shape[0]], -1e30, tl.float32)
    total = tl.zeros([q.shape[0]], tl.float32)
    weighted = tl.zeros(q.shape, tl.float32)
    keys = first_key + tl.arange(0, KEYS)
    blocks = tl.load(table + keys // BLOCK_SIZE, mask=keys < end_key, other=0)
    for start in range(first_key, end_key, KEYS):
        keys = start + tl.arange(0, KEYS)
        offsets = blocks.to(tl.int64) * block_stride + keys % BLOCK_SIZE * DIM
        # The table is read a turn ahead, which leaves every pipeline stage to keys and values.
        blocks = tl.load(table + (keys + KEYS) // BLOCK_SIZE, mask=keys + KEYS < end_key, other=0)
        pointers = head_kv + offsets[:, None] + dims
        stored = (keys < end_key)[:, None] & (dims < DIM)
        k = widened(tl.load(pointers, mask=stored, other=0), q.dtype)
        v = widened(tl.load(pointers + BLOCK_SIZE * DIM, mask=stored, other=0), q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if CAPPED:  # tanh, from a sigmoid
            scores = (2 * tl.sigmoid(scores * (2 * scale / softcap)) - 1) * (softcap / scale)
        if (start + KEYS - 1 > lowest) | (highest - start >= window):
            distance = positions[:, None] - keys
            scores = tl.where((distance >= 0) & (distance < window), scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        shares = tl.exp2(scores * scale - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(shares, 1)
        weighted = tl.dot(shares.to(v.dtype), v, weighted * decay[:, None], input_precision="ieee")
        peak = new_peak
    total = tl.maximum(total, 1e-30)  # a row past the sequence's end may have seen nothing
    return weighted * (1 / total)[:, None], peak + tl.log2(total)


@triton.jit(do_not_specialize=["min_span", "window"], do_not_specialize_on_alignment=_BATCH_TENSORS)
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
    attended, log_sum = _attend(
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


@triton.jit(do_not_specialize=["splits"], do_not_specialize_on_alignment=["query_starts"])
def _merge(
    out,
    partial,
    log_sums,
    query_starts,
    splits,
    value_scale,
    sinks,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
):
    """Average one head's spans, each weighted by its share of the softmax."""
    head, sequence, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(0)
    token = tl.load(query_starts + sequence)
    if tl.load(query_starts + sequence + 1) - token != 1:
        return

    first = (sequence.to(tl.int64) * heads + head) * splits
    every, dims = tl.arange(0, MAX_SPLITS), tl.arange(0, PADDED_DIM)
    sums = tl.load(log_sums + first + every, mask=every < splits, other=-float("inf"))
    peak = tl.maximum(tl.max(sums), -1e30)
    used = tl.sum((sums != -float("inf")).to(tl.int32))
    merged = tl.zeros([PADDED_DIM], tl.float32)
    for start in range(0, used, 8):
        spans = start + tl.arange(0, 8)[:, None]
        log_sum = tl.load(log_sums + first + spans, mask=spans < used, other=-float("inf"))
        values = tl.load(partial + (first + spans) * DIM + dims, (spans < used) & (dims < DIM), 0.0)
        merged += tl.sum(values * tl.exp2(log_sum - peak), 0)
    total = tl.maximum(tl.sum(tl.exp2(sums - peak)), 1.0)
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + head) * _LOG2_E - peak)
    merged *= value_scale / total
    tl.store(out + (token.to(tl.int64) * heads + head) * DIM + dims, merged, mask=dims < DIM)


@triton.jit(
    do_not_specialize=["sequences", "window"], do_not_specialize_on_alignment=_BATCH_TENSORS
)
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
    attended, log_sum = _attend(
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
        attended /= 1 + tl.exp2(tl.load(sinks + head) * _LOG2_E - log_sum)[:, None]
    tl.store(out + offsets, attended * value_scale, mask=real)
