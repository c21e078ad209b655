"""What the two kernels of paged attention share.

The query heads that share a KV head are rows of one tile, so that its keys are read once. Sequences
with one new token go to decode.py, and the others to prefill.py. Each skips what is not its own,
so a step can mix them in any order.

What varies between steps is kept out of Triton's specialisation: nothing compiles after start-up.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..backend import Batch
from .fp8 import for_triton, widened

_NO_WINDOW = 2**30
LOG2_E = tl.constexpr(math.log2(math.e))
BATCH_TENSORS = ["query_starts", "context_lens", "table_starts", "block_table"]


class Scoring(NamedTuple):
    """As in `Backend.attention`. `scale` includes that of the keys."""

    scale: float
    window: int | None
    softcap: float | None
    value_scale: float
    sinks: Tensor | None = None


class Chip(NamedTuple):
    processors: int
    shared_bytes: int  # the most that one program may use


class Tiles(NamedTuple):
    rows: int
    keys: int
    num_warps: int
    num_stages: int


def padded(dim: int) -> int:
    """A tile's side is a power of two, and at least 16 in a matrix product."""
    return max(1 << (dim - 1).bit_length(), 16)


def shared_arguments(
    queries: Tensor, kv: Tensor, batch: Batch, scoring: Scoring, tiles: Tiles
) -> dict[str, Any]:
    _, kv_heads, _, block_size, dim = kv.shape
    return {
        "queries": queries,
        "kv": for_triton(kv),
        **{name: getattr(batch, name) for name in BATCH_TENSORS},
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
def attend(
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
