"""Attention's result, from those of the programs that each took one span of a context."""

import triton
import triton.language as tl
from torch import Tensor

from .attention import LOG2_E, padded

MAX_SPLITS = 64


def merge(
    out: Tensor,
    partial: Tensor,  # [token or sequence, head, span, dim]
    log_sums: Tensor,  # minus infinity for the spans past the last that has keys
    query_starts: Tensor,
    value_scale: float = 1.0,
    sinks: Tensor | None = None,
    *,
    by_sequence: bool,  # and then only for those with one new token
) -> None:
    rows, heads, splits, dim = partial.shape
    _merge[(heads, rows)](
        out,
        partial,
        log_sums,
        query_starts,
        int(by_sequence),
        splits,
        value_scale,
        sinks,
        DIM=dim,
        PADDED_DIM=padded(dim),
        MAX_SPLITS=MAX_SPLITS,
        num_warps=max(padded(dim) // 128, 1),
    )


@triton.jit(
    do_not_specialize=["by_sequence", "splits"], do_not_specialize_on_alignment=["query_starts"]
)
def _merge(
    out,
    partial,
    log_sums,
    query_starts,
    by_sequence,
    splits,
    value_scale,
    sinks,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
):
    """Average one head's spans, each weighted by its share of the softmax."""
    head, row, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(0)
    token = tl.load(query_starts + row, mask=by_sequence != 0, other=row)
    if tl.load(query_starts + row + 1, mask=by_sequence != 0, other=row + 1) - token != 1:
        return

    first = (row.to(tl.int64) * heads + head) * splits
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
        total += tl.exp2(tl.load(sinks + head) * LOG2_E - peak)
    merged *= value_scale / total
    tl.store(out + (token.to(tl.int64) * heads + head) * DIM + dims, merged, mask=dims < DIM)
