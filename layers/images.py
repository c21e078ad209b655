"""Attention in a step with images, whose tokens may also see those after them."""

from bisect import bisect_right
from typing import Any

import torch
from torch import Tensor

from ..kernels.backend import Backend, Batch, KvScales
from ..kernels.reference import attend


def attention(
    ops: Backend[Any],
    queries: Tensor,
    kv: Tensor,
    batch: Batch,
    scale: float,
    window: int | None,
    softcap: float | None,
    kv_scales: KvScales,
    sinks: Tensor | None = None,  # no lineage with them takes images
) -> Tensor:
    """`Backend.attention`. The kernels are causal, so such an image's rows are done again."""
    out = ops.attention(queries, kv, batch, scale, window, softcap, kv_scales, sinks)
    if batch.images is None or not (window or batch.images.in_full_attention):
        return out
    kv_heads, _, block_size, dim = kv.shape[1:]
    for row, count in batch.images.both_ways:
        start, blocks = _place_of(row, batch, block_size)
        rows, end = slice(row, row + count), start + count
        reach = window or end
        skipped = max(start + 1 - reach, 0) // block_size
        stored = ops.read_kv(kv, blocks[skipped:])
        keys, values = stored[:, :, : end - skipped * block_size]
        positions = torch.arange(skipped * block_size, end, device=ops.device)
        visible = positions[start - end :, None] - positions < reach
        # The heads that share keys go as one head with more queries, so no key is copied.
        own = queries[rows].view(end - start, kv_heads, -1, dim).permute(1, 2, 0, 3).float()
        visible = visible.repeat(own.shape[1], 1)
        attended = attend(own.flatten(1, 2), keys, values, visible, scale * kv_scales.key, softcap)
        out[rows] = attended.reshape(own.shape).permute(2, 0, 1, 3).flatten(1) * kv_scales.value
    return out


def _place_of(row: int, batch: Batch, block_size: int) -> tuple[int, Tensor]:
    """Its place in its sequence's table, and that table, which a window may have shortened."""
    ends = batch.query_starts[1:].tolist()
    sequence = bisect_right(ends, row)
    context, first = int(batch.context_lens[sequence]), int(batch.table_starts[sequence])
    blocks = batch.block_table[first : first - (-context // block_size)]
    return context - (ends[sequence] - row), blocks.long()
