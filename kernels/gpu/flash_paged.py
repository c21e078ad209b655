"""flash-attn 3 and 4 on the pool as it lies, for prompts and decoding alike."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..backend import Batch
from .attention import BATCH_TENSORS

# From here a block may hold a whole tile of keys, which is then loaded with its unused slots.
MAX_BLOCK_SIZE = 63
_FEW_TOKENS = 512

StepKind = Literal["a few streams", "many streams", "a short chunk", "a long prompt"]


def kind_of(batch: Batch, kv_heads: int, processors: int) -> StepKind:
    """From what a captured step knows too."""
    tokens = len(batch.token_ids)
    if batch.max_query_len == 1:
        return "a few streams" if tokens * kv_heads < processors else "many streams"
    return "a short chunk" if tokens <= _FEW_TOKENS else "a long prompt"


class PagedAttention(NamedTuple):
    function: Callable[..., Any]
    lengths: str  # its name for the contexts' lengths

    def __call__(self, queries: Tensor, kv: Tensor, batch: Batch, **scoring: Any) -> Any:
        sequences, (block_size, dim) = len(batch.context_lens), kv.shape[-2:]
        width = -(-batch.max_context_len // block_size)
        pages = batch.block_table.new_empty((sequences, width))
        lengths = batch.block_table.new_empty(sequences)
        # For every layer anew: a table kept from a graph's rehearsal would be missing from it.
        tensors = (getattr(batch, name) for name in BATCH_TENSORS)
        _page_table[(sequences,)](pages, lengths, width, *tensors, BLOCK_SIZE=block_size, TILE=1024)
        return self.function(
            queries.unflatten(1, (-1, dim)),
            *kv.transpose(1, 3).unbind(2),  # keys and values, each [block, token, head, dim]
            page_table=pages,
            cu_seqlens_q=batch.query_starts,
            max_seqlen_q=batch.max_query_len,
            # 0 lets it choose. Splits of a large step would need memory that no rehearsal has seen.
            num_splits=int(len(queries) > _FEW_TOKENS),
            **{self.lengths: lengths},
            **scoring,
        )


@triton.jit(do_not_specialize=["width"], do_not_specialize_on_alignment=BATCH_TENSORS)
def _page_table(
    pages,
    lengths,
    width,
    query_starts,
    context_lens,
    table_starts,
    block_table,
    BLOCK_SIZE: tl.constexpr,
    TILE: tl.constexpr,
):
    """A row for each sequence. A spare one has an older step's length, and gets none."""
    sequence = tl.program_id(0)
    is_spare = tl.load(query_starts + sequence) == tl.load(query_starts + sequence + 1)
    length = tl.where(is_spare, 0, tl.load(context_lens + sequence))
    tl.store(lengths + sequence, length)
    table, used = block_table + tl.load(table_starts + sequence), tl.cdiv(length, BLOCK_SIZE)
    # Zeros follow, for a library that looks a tile ahead.
    for start in range(0, tl.minimum(used + TILE, width), TILE):
        entries = start + tl.arange(0, TILE)
        blocks = tl.load(table + entries, mask=entries < used, other=0)
        tl.store(pages + sequence * width + entries, blocks, mask=entries < width)
