"""The Triton kernels of latent attention. Each program takes one row, and finds its sequence."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import Batch
from ..latent import Norm, Rotary
from .attention import BATCH_TENSORS, padded
from .fp8 import for_triton, narrowed, widened
from .merge import MAX_SPLITS, merge

_SCORED_TOKENS = 512  # by one program of the indexer
_SHORTEST_SPAN = tl.constexpr(64)  # of a context, for one program


def turn(x: Tensor, rotary: Rotary, batch: Batch) -> Tensor:
    out, sizes = torch.empty_like(x), {"NORMED": 0, "BLOCK_SIZE": 1, **_turning(rotary, batch)}
    _turn[(len(x), x.shape[1] // rotary.dim)](out, x, None, None, 0, 0.0, **sizes)
    return out


def store(x: Tensor, norm: Norm, rotary: Rotary, cache: Tensor, batch: Batch) -> None:
    sizes = {"NORMED": norm.width, "BLOCK_SIZE": cache.shape[1], **_turning(rotary, batch)}
    _turn[(len(x), 1)](
        for_triton(cache), x, batch.slots, norm.affine, cache.stride(0), norm.eps, **sizes
    )


def index_scores(
    queries: Tensor, weights: Tensor, cache: Tensor, batch: Batch, first: int, rows: int
) -> Tensor:
    """float32 [row, token] for so many rows from `first`. What a row cannot see gets -inf."""
    width, heads, dim = batch.max_context_len, weights.shape[1], cache.shape[2]
    scores = queries.new_empty((rows, width), dtype=torch.float32)
    _score_tokens[(rows, -(-width // _SCORED_TOKENS))](
        *(scores, queries, weights, first, width),
        **_paged(cache, batch),
        HEADS=heads,
        PADDED_HEADS=padded(heads),
        DIM=dim,
        PADDED_DIM=padded(dim),
        SPAN=_SCORED_TOKENS,
        KEYS=64 if queries.element_size() == 2 else 16,
    )
    return scores


def attend(
    asked: Tensor,
    queries: Tensor,
    cache: Tensor,
    batch: Batch,
    scale: float,
    chosen: Tensor | None,
    processors: int,
) -> Tensor:
    """[row, head, latent]. `asked` is [head, row, latent]; `queries` give their turned parts."""
    (heads, rows, rank), is_half = asked.shape, asked.element_size() == 2
    at_once = min(padded(heads), 32 if is_half else 16)
    tiles = -(-heads // at_once)
    splits = min(-(-2 * processors // (rows * tiles)), MAX_SPLITS)
    partial = asked.new_empty((rows, heads, splits, rank))
    log_sums = asked.new_empty((rows, heads, splits), dtype=torch.float32)
    _attend_latents[(rows, tiles, splits)](
        *(partial, log_sums, asked.contiguous(), queries, chosen),
        *(0 if chosen is None else chosen.shape[1], scale * math.log2(math.e)),
        **_paged(cache, batch),
        HEADS=heads,
        AT_ONCE=at_once,
        QUERY_DIM=queries.shape[2],
        RANK=rank,
        PADDED_RANK=padded(rank),
        TURNED=cache.shape[2] - rank,
        PADDED_TURNED=padded(cache.shape[2] - rank),
        KEYS=16 if cache.element_size() != 2 else 32,
        num_warps=8,
        num_stages=2,
        maxnreg=255,  # or the assembler spills, to fit two programs on a multiprocessor
    )
    if splits == 1:
        return partial[:, :, 0]
    out = asked.new_empty((rows, heads, rank))
    merge(out, partial, log_sums, batch.query_starts, by_sequence=False)
    return out


def _turning(rotary: Rotary, batch: Batch) -> dict[str, Any]:
    return {
        "cos_sin": rotary.cos_sin,
        "gains": rotary.gains,
        "positions": batch.positions,
        "DIM": rotary.dim,
        "PADDED_DIM": padded(rotary.dim),
        "START": rotary.start,
        "PAIRS": rotary.cos_sin.shape[1] // 2,
        "INTERLEAVED": rotary.interleaved,
        "num_warps": max(padded(rotary.dim) // 256, 1),
    }


def _paged(cache: Tensor, batch: Batch) -> dict[str, Any]:
    return {
        "cache": for_triton(cache),
        "block_stride": cache.stride(0),
        "sequences": len(batch.context_lens),
        **{name: getattr(batch, name) for name in BATCH_TENSORS},
        "BLOCK_SIZE": cache.shape[1],
    }


@triton.jit
def _normed(values, dims, mean, scale, affine, NORMED: tl.constexpr):
    normed = (values - mean) * scale
    if affine is not None:
        normed *= tl.load(affine + dims, mask=dims < NORMED, other=0.0)
        normed += tl.load(affine + NORMED + dims, mask=dims < NORMED, other=0.0)
    return tl.where(dims < NORMED, normed, values)


@triton.jit(do_not_specialize_on_alignment=["slots", "positions"])
def _turn(
    out,  # or with `slots`, the cache
    x,
    slots,
    affine,
    block_stride,
    eps,
    cos_sin,
    gains,
    positions,
    NORMED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    START: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
):
    row, dims = tl.program_id(0), tl.arange(0, PADDED_DIM)
    first = (row.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * DIM
    turns = (dims >= START) & (dims < START + 2 * PAIRS)
    at = tl.where(turns, dims - START, 0)
    if INTERLEAVED:
        pair, is_second, partners = at // 2, at % 2 == 1, START + (at ^ 1)
    else:
        pair, is_second, partners = at % PAIRS, at >= PAIRS, START + (at + PAIRS) % (2 * PAIRS)
    own = tl.load(x + first + dims, mask=dims < DIM, other=0.0).to(tl.float32)
    other = tl.load(x + first + partners).to(tl.float32)
    if NORMED:
        mean = 0.0
        if affine is not None:
            mean = tl.sum(tl.where(dims < NORMED, own, 0.0)) / NORMED
        centred = tl.where(dims < NORMED, own - mean, 0.0)
        scale = 1 / tl.sqrt(tl.sum(centred * centred) / NORMED + eps)
        own = _normed(own, dims, mean, scale, affine, NORMED)
        other = _normed(other, partners, mean, scale, affine, NORMED)
    position = tl.load(positions + row).to(tl.int64)
    angles = cos_sin + position * (2 * PAIRS) + pair
    turned = own * tl.load(angles) + tl.where(is_second, other, -other) * tl.load(angles + PAIRS)
    own = tl.where(turns, turned, own)
    if gains is not None:
        own *= tl.load(gains + position)
    stored = dims < DIM
    if slots is not None:
        slot = tl.load(slots + row).to(tl.int64)
        first, stored = (
            slot // BLOCK_SIZE * block_stride + slot % BLOCK_SIZE * DIM,
            stored & (slot >= 0),
        )
    tl.store(out + first + dims, narrowed(own, out.dtype.element_ty), mask=stored)


@triton.jit
def _context_of(row, sequences, query_starts, context_lens, table_starts):
    """Where a row's blocks begin in the table, and how many tokens it sees. A spare sees none."""
    sequence, past = 0, sequences
    while past - sequence > 1:
        middle = (sequence + past) // 2
        if tl.load(query_starts + middle) <= row:
            sequence = middle
        else:
            past = middle
    later = tl.load(query_starts + sequence + 1) - 1 - row
    visible = tl.where(later < 0, 0, tl.load(context_lens + sequence) - later)
    return tl.load(table_starts + sequence), visible


@triton.jit(
    do_not_specialize=["first_row", "width", "sequences"],
    do_not_specialize_on_alignment=BATCH_TENSORS,
)
def _score_tokens(
    scores,
    queries,
    weights,
    first_row,
    width,
    cache,
    block_stride,
    sequences,
    query_starts,
    context_lens,
    table_starts,
    block_table,
    BLOCK_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    SPAN: tl.constexpr,
    KEYS: tl.constexpr,
):
    row, first = first_row + tl.program_id(0), tl.program_id(1) * SPAN
    scores += tl.program_id(0).to(tl.int64) * width
    table, visible = _context_of(row, sequences, query_starts, context_lens, table_starts)
    span = first + tl.arange(0, SPAN)
    tl.store(scores + span, -float("inf"), mask=(span >= visible) & (span < width))
    if first >= visible:
        return

    heads, dims = tl.arange(0, PADDED_HEADS), tl.arange(0, PADDED_DIM)
    own = row.to(tl.int64) * HEADS + heads
    q = tl.load(queries + own[:, None] * DIM + dims, (heads < HEADS)[:, None] & (dims < DIM), 0.0)
    shares = tl.load(weights + own, mask=heads < HEADS, other=0.0).to(tl.float32)
    for start in range(first, tl.minimum(first + SPAN, visible), KEYS):
        tokens = start + tl.arange(0, KEYS)
        blocks = tl.load(block_table + table + tokens // BLOCK_SIZE, mask=tokens < visible, other=0)
        offsets = blocks.to(tl.int64) * block_stride + tokens % BLOCK_SIZE * DIM
        k = tl.load(cache + offsets[:, None] + dims, (tokens < visible)[:, None] & (dims < DIM), 0)
        products = tl.dot(widened(k, q.dtype), tl.trans(q), input_precision="ieee")
        tl.store(scores + tokens, tl.sum(tl.maximum(products, 0.0) * shares, 1), tokens < visible)


@triton.jit(do_not_specialize=["top_k", "sequences"], do_not_specialize_on_alignment=BATCH_TENSORS)
def _attend_latents(
    partial,
    log_sums,
    asked,
    queries,
    chosen,
    top_k,
    scale,
    cache,
    block_stride,
    sequences,
    query_starts,
    context_lens,
    table_starts,
    block_table,
    BLOCK_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    AT_ONCE: tl.constexpr,
    QUERY_DIM: tl.constexpr,
    RANK: tl.constexpr,
    PADDED_RANK: tl.constexpr,
    TURNED: tl.constexpr,
    PADDED_TURNED: tl.constexpr,
    KEYS: tl.constexpr,
):
    row, split, splits = tl.program_id(0), tl.program_id(2), tl.num_programs(2)
    table, visible = _context_of(row, sequences, query_starts, context_lens, table_starts)
    count = visible
    if chosen is not None:
        count = tl.minimum(visible, top_k)
    span = tl.maximum(tl.cdiv(count, splits * KEYS) * KEYS, _SHORTEST_SPAN)
    end = tl.minimum((split + 1) * span, count)

    heads = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    dims, turning = tl.arange(0, PADDED_RANK), tl.arange(0, PADDED_TURNED)
    own, real = row.to(tl.int64) * HEADS + heads, (heads < HEADS)[:, None]
    asked += (heads.to(tl.int64) * tl.num_programs(0) + row)[:, None] * RANK
    q = tl.load(asked + dims, mask=real & (dims < RANK), other=0.0)
    queries += own[:, None] * QUERY_DIM + (QUERY_DIM - TURNED)
    turned_q = tl.load(queries + turning, mask=real & (turning < TURNED), other=0.0)
    peak = tl.full([AT_ONCE], -1e30, tl.float32)
    total, weighted = tl.zeros([AT_ONCE], tl.float32), tl.zeros(q.shape, tl.float32)
    for start in range(split * span, end, KEYS):
        tokens = start + tl.arange(0, KEYS)
        used = tokens < end
        if chosen is not None:
            listed = tl.load(chosen + row.to(tl.int64) * top_k + tokens, mask=used, other=0)
            tokens = tl.where(visible > top_k, tl.minimum(listed, visible - 1), tokens)
        blocks = tl.load(block_table + table + tokens // BLOCK_SIZE, mask=used, other=0)
        offsets = blocks.to(tl.int64) * block_stride + tokens % BLOCK_SIZE * (RANK + TURNED)
        stored = cache + offsets[:, None]
        latents = widened(tl.load(stored + dims, used[:, None] & (dims < RANK), 0), q.dtype)
        turned = tl.load(stored + RANK + turning, used[:, None] & (turning < TURNED), 0)
        scores = tl.dot(turned_q, tl.trans(widened(turned, q.dtype)), input_precision="ieee")
        scores = tl.dot(q, tl.trans(latents), scores, input_precision="ieee")
        scores = tl.where(used, scores * scale, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shares, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total, peak = total * decay + tl.sum(shares, 1), new_peak
        weighted *= decay[:, None]
        weighted = tl.dot(shares.to(q.dtype), latents, weighted, input_precision="ieee")
    results, total = own * splits + split, tl.maximum(total, 1e-30)
    weighted *= (1 / total)[:, None]
    tl.store(partial + results[:, None] * RANK + dims, weighted, mask=real & (dims < RANK))
    log_sum = tl.where(split * span < end, peak + tl.log2(total), -float("inf"))
    tl.store(log_sums + results, log_sum, mask=heads < HEADS)
