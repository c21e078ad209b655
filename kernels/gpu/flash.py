"""flash-attn: on the pool itself where that has proved faster, and else for prefill on gathered KV.

Version 2 cannot read pages of 16 tokens, and FP8 must be widened. The copy is one pass over a
context that the chunk's queries then read many times. Triton does all the rest.
"""

import importlib
import logging
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from ...common.errors import StartupError
from ..backend import UNSCALED, Batch, KvScales
from .attention import Chip, Scoring, padded
from .backend import TritonBackend
from .flash_paged import PagedAttention, kind_of
from .fp8 import for_triton, widened
from .prefill import splits_of

log = logging.getLogger(__name__)

MIN_QUERY_TOKENS = 32  # fewer do not repay the copy
_SCRATCH_BYTES = 256 * 2**20  # longer contexts are read in place, by the Triton kernel
_GATHERED_PER_PROGRAM = 32
_LONG_PREFIX = 1024  # behind one, a chunk that Triton splits would leave flash-attn's device idle


class FlashAttention(NamedTuple):
    """One version's `flash_attn_varlen_func`."""

    function: Callable[..., Any]
    unbounded: int | None  # how it spells a side of the window that has no limit
    paged: PagedAttention | None = None


# Module, its word for no limit, the GPU generations that it is built for, and its function for
# pages with that one's word for their lengths. The fastest is first: versions 3, 4 and 2.
_VERSIONS = [
    ("flash_attn_interface", -1, range(9, 10), ("flash_attn_with_kvcache", "cache_seqlens")),
    ("flash_attn.cute", None, range(9, 12), ("flash_attn_varlen_func", "seqused_k")),
    ("flash_attn", -1, range(8, 13), None),
]


def find_flash_attention(generation: int) -> FlashAttention | None:
    """The best installed version for a GPU whose compute capability begins with `generation`."""
    for module, unbounded, generations, pages in _VERSIONS:
        if generation in generations:
            try:
                library = importlib.import_module(module)
                function = library.flash_attn_varlen_func
                paged = PagedAttention(getattr(library, pages[0]), pages[1]) if pages else None
            except (ModuleNotFoundError, AttributeError):  # version 4 leaves `flash_attn` empty
                continue
            except Exception as error:  # most often, it was built for another release of torch
                log.warning("%s is installed, but cannot be loaded: %s", module, error)
                continue
            return FlashAttention(function, unbounded, paged)
    return None


class FlashBackend(TritonBackend):
    name = "flash-attn"

    def __init__(
        self,
        device: torch.device,
        chip: Chip | None = None,
        flash: FlashAttention | None = None,
        scratch_bytes: int = _SCRATCH_BYTES,
    ) -> None:
        super().__init__(device, chip)
        if flash is None and device.type != "cpu":
            flash = find_flash_attention(torch.cuda.get_device_capability(device)[0])
        if flash is None:
            raise StartupError(f"no version of flash-attn that runs on {device} is installed")
        self.flash = flash
        # Zeroed, because flash-attn may load rows past a sequence's end and weight them by zero.
        self._scratch = torch.zeros(scratch_bytes, dtype=torch.uint8, device=device)
        self._planned: tuple[Batch, Tensor] | None = None
        self.paged_cases: set[Hashable] = set()  # tuning.py fills it

    def case_of(self, queries: Tensor, kv: Tensor, batch: Batch, window: int | None) -> Hashable:
        kind = kind_of(batch, kv.shape[1], self.chip.processors)
        return queries.shape[1], kv.shape[1:], kv.dtype, kind, bool(window)

    def attention(
        self,
        queries: Tensor,
        kv: Tensor,
        batch: Batch,
        scale: float,
        window: int | None = None,
        softcap: float | None = None,
        kv_scales: KvScales = UNSCALED,
        sinks: Tensor | None = None,
    ) -> Tensor:
        plain = not softcap and sinks is None and kv_scales == UNSCALED
        if plain and self.case_of(queries, kv, batch, window) in self.paged_cases:
            return self.paged_attention(queries, kv, batch, scale, window)
        return super().attention(queries, kv, batch, scale, window, softcap, kv_scales, sinks)

    def paged_attention(
        self, queries: Tensor, kv: Tensor, batch: Batch, scale: float, window: int | None
    ) -> Tensor:
        assert self.flash.paged
        return _rows(self.flash.paged(queries, kv, batch, **self._scoring(scale, window)))

    def _scoring(self, scale: float, window: int | None) -> dict[str, Any]:
        """The versions order their arguments differently, but name them alike."""
        sides = (window - 1, 0) if window else (self.flash.unbounded,) * 2
        return {"softmax_scale": scale, "causal": True, "window_size": sides}

    def _prefill(self, queries: Tensor, kv: Tensor, batch: Batch, scoring: Scoring) -> Tensor:
        _, kv_heads, _, block_size, dim = kv.shape
        sequences = len(batch.context_lens)
        contexts = batch.prefill_context_tokens  # unknown in a step that is being recorded
        rows = sequences + (contexts or 0)
        size = rows * 2 * kv_heads * dim * queries.element_size()
        supported = contexts and queries.element_size() == 2 and dim % 8 == 0 and dim <= 256
        repays = batch.max_query_len >= MIN_QUERY_TOKENS and size <= len(self._scratch)
        if min(contexts or 0, batch.max_context_len) - batch.max_query_len >= _LONG_PREFIX:
            repays = repays and splits_of(queries, kv, batch, scoring, self.chip) == 1
        plain = not scoring.softcap and scoring.sinks is None  # not every build has those
        if not (supported and repays and plain):
            return super()._prefill(queries, kv, batch, scoring)

        keys, values = self._scratch[:size].view(queries.dtype).view(2, rows, kv_heads, dim)
        key_starts = self._key_starts(batch)
        _gather[(math.ceil(rows / _GATHERED_PER_PROGRAM), kv_heads)](
            keys,
            values,
            for_triton(kv),
            key_starts,
            batch.table_starts,
            batch.block_table,
            sequences,
            kv.stride(0),
            kv.stride(1),
            scoring.value_scale,
            BLOCK_SIZE=block_size,
            DIM=dim,
            PADDED_DIM=padded(dim),
            TILE=_GATHERED_PER_PROGRAM,
        )
        result = self.flash.function(
            queries.unflatten(1, (-1, dim)),
            keys,
            values,
            cu_seqlens_q=batch.query_starts,
            cu_seqlens_k=key_starts,
            max_seqlen_q=batch.max_query_len,
            max_seqlen_k=batch.max_context_len,
            **self._scoring(scoring.scale, scoring.window),
        )
        return _rows(result)

    def _key_starts(self, batch: Batch) -> Tensor:
        """Where each sequence's gathered keys begin. Every layer of a step asks for the same."""
        if self._planned is None or self._planned[0] is not batch:
            # The decode kernel fills a lone token's row afterwards, so one key will do for it.
            lengths = torch.where(batch.query_starts.diff() > 1, batch.context_lens, 1)
            self._planned = batch, functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
        return self._planned[1]


def _rows(result: Tensor | tuple[Tensor, ...]) -> Tensor:
    return (result[0] if isinstance(result, tuple) else result).flatten(1).contiguous()


@triton.jit(
    do_not_specialize=["sequences"], do_not_specialize_on_alignment=["table_starts", "block_table"]
)
def _gather(
    keys,
    values,
    kv,
    key_starts,
    table_starts,
    block_table,
    sequences,
    block_stride,
    head_stride,
    value_scale,
    BLOCK_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    TILE: tl.constexpr,
):
    rows, dims = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.arange(0, PADDED_DIM)
    kv_head = tl.program_id(1).to(tl.int64)
    sequence, candidates = tl.zeros_like(rows), sequences
    while candidates > 1:  # a binary search for each row's sequence
        half = candidates // 2
        sequence += tl.where(tl.load(key_starts + sequence + half) <= rows, half, 0)
        candidates -= half
    real = rows < tl.load(key_starts + sequences)
    position = rows - tl.load(key_starts + sequence)
    entry = tl.load(table_starts + sequence) + position // BLOCK_SIZE
    block = tl.load(block_table + entry, mask=real, other=0).to(tl.int64)
    source = kv + (block * block_stride + kv_head * head_stride + position % BLOCK_SIZE * DIM)
    source = source[:, None] + dims
    target = (rows * tl.num_programs(1) + kv_head)[:, None] * DIM + dims
    mask = real[:, None] & (dims < DIM)
    key, value = tl.load(source, mask=mask), tl.load(source + BLOCK_SIZE * DIM, mask=mask)
    tl.store(keys + target, widened(key, keys.dtype.element_ty), mask=mask)
    tl.store(values + target, widened(value, tl.float32) * value_scale, mask=mask)
