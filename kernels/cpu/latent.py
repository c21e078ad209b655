"""The kernels of latent attention in C++, `src/latent.cpp`."""

from typing import Any

import torch
from torch import Tensor

from ..backend import Batch
from ..latent import EXPANDS_FROM, LatentKernels, Norm, Rotary
from .backend import _DTYPES, CpuBackend, _dense, _floats, _optional
from .library import Argument


class CpuLatentKernels(LatentKernels):
    """`choose` holds its int32 in a float32 tensor, like every other kernel's output."""

    def __init__(self, backend: CpuBackend) -> None:
        super().__init__(backend)
        self._call = backend._call

    def pack(self, keys: Tensor, values: Tensor) -> tuple[Any, ...]:
        return tuple(map(self._backend.pack_experts, (keys, keys.mT, values)))

    def turn(self, x: Tensor, rotary: Rotary, batch: Batch) -> Tensor:
        rows, width = len(x), x.shape[1] // rotary.dim * rotary.dim
        arguments = _floats(x, rows, width), width, *_rotary(rotary, batch, rows)
        return self._call("turn", rows, width, *arguments)

    def store(self, x: Tensor, norm: Norm, rotary: Rotary, cache: Tensor, batch: Batch) -> None:
        rows = len(x)
        self._call(
            "store_latents",
            rows,
            1,
            _floats(x, rows, rotary.dim),
            *(norm.width, float(norm.eps), _optional(norm.affine, 2, norm.width)),
            *_rotary(rotary, batch, rows),
            _dense(batch.slots, torch.int32, rows),
            *_cache(cache),
        )

    def choose(
        self, queries: Tensor, weights: Tensor, cache: Tensor, batch: Batch, top_k: int
    ) -> Tensor:
        (rows, heads), sequences = weights.shape, len(batch.context_lens)
        asking = _floats(queries, rows, heads * cache.shape[2]), _floats(weights, rows, heads)
        arguments = *asking, heads, top_k, *_tables(batch), *_cache(cache)
        return self._call("choose_tokens", rows, top_k, *arguments, sequences=sequences)

    def attend(
        self,
        queries: Tensor,
        matrices: tuple[Any, ...],
        cache: Tensor,
        batch: Batch,
        scale: float,
        chosen: Tensor | None = None,
    ) -> Tensor:
        (keys, _, values), rows = matrices, len(queries)
        heads, top_k = len(keys.panels), 0 if chosen is None else chosen.shape[1]
        return self._call(
            "attend_latents",
            rows,
            heads * values.outputs,
            _floats(queries, rows, heads * (keys.outputs + cache.shape[2] - keys.inputs)),
            *(each.panels for each in matrices),
            *(heads, float(scale), EXPANDS_FROM, _optional(chosen, rows, top_k), top_k),
            *_tables(batch),
            *_cache(cache),
            sequences=len(batch.context_lens),
        )


def _rotary(r: Rotary, batch: Batch, rows: int) -> tuple[Argument, ...]:
    """`Rotary` in latent.h, and likewise below."""
    length, turned = r.cos_sin.shape
    tables = _floats(r.cos_sin, length, turned), _optional(r.gains, length)
    positions = _dense(batch.positions, torch.int32, rows)
    return *tables, positions, length, turned, int(r.interleaved), r.dim, r.start


def _tables(batch: Batch) -> tuple[Argument, ...]:
    sequences, blocks = len(batch.context_lens), len(batch.block_table)
    return (
        _dense(batch.query_starts, torch.int32, sequences + 1),
        _dense(batch.context_lens, torch.int32, sequences),
        _dense(batch.table_starts, torch.int32, sequences),
        _dense(batch.block_table, torch.int32, blocks),
        blocks,
    )


def _cache(cache: Tensor) -> tuple[Argument, ...]:
    first = _dense(cache[0], cache.dtype, *cache.shape[1:])
    return first, _DTYPES[cache.dtype], *cache.shape, cache.stride(0)
