"""Latent attention on a GPU: cuBLAS for the heads' products, and `latent_kernels` for the pool.

flash-attn cannot read this cache, and FlashMLA needs pages of 64 tokens. So only an expanded
prompt goes to the backend's own attention, and through it to flash-attn.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..backend import Batch
from ..latent import EXPANDS_FROM, LatentKernels, Norm, Rotary
from . import latent_kernels as kernels
from .backend import TritonBackend

_SCRATCH_BYTES = 128 * 2**20  # for the indexer's scores, gathered latents, or expanded heads


class TritonLatentKernels(LatentKernels):
    _backend: TritonBackend

    def turn(self, x: Tensor, rotary: Rotary, batch: Batch) -> Tensor:
        return kernels.turn(x, rotary, batch)

    def store(self, x: Tensor, norm: Norm, rotary: Rotary, cache: Tensor, batch: Batch) -> None:
        kernels.store(x, norm, rotary, cache, batch)

    def choose(
        self, queries: Tensor, weights: Tensor, cache: Tensor, batch: Batch, top_k: int
    ) -> Tensor | None:
        if (width := batch.max_context_len) <= top_k:
            return None
        chosen = queries.new_empty((len(queries), top_k), dtype=torch.int32)
        at_once = max(_SCRATCH_BYTES // (torch.float32.itemsize * width), 1)
        for first in range(0, len(queries), at_once):
            own = chosen[first : first + at_once]
            scores = kernels.index_scores(queries, weights, cache, batch, first, len(own))
            own.copy_(scores.topk(top_k, sorted=False).indices)
        return chosen

    def attend(
        self,
        queries: Tensor,
        matrices: tuple[Any, ...],
        cache: Tensor,
        batch: Batch,
        scale: float,
        chosen: Tensor | None = None,
    ) -> Tensor:
        by_head = queries.unflatten(1, (len(matrices[0]), -1))
        contexts = batch.prefill_context_tokens  # unknown in a step that is being recorded
        fits = contexts and contexts * cache.shape[2] * queries.element_size() <= _SCRATCH_BYTES
        if chosen is not None or batch.max_query_len < EXPANDS_FROM or not fits:
            return self._absorbed(by_head, matrices, cache, batch, scale, chosen)
        is_lone = batch.query_starts.diff() == 1
        out = self._expanded(by_head, matrices, cache, batch, scale, is_lone)
        starts = torch.arange(len(is_lone) + 1, dtype=torch.int32, device=out.device)
        lone = replace(batch, query_starts=starts, context_lens=batch.context_lens * is_lone)
        firsts = batch.query_starts[:-1]
        absorbed = self._absorbed(by_head[firsts], matrices, cache, lone, scale, None)
        out[firsts] = absorbed.where(is_lone[:, None], out[firsts])
        return out

    def _absorbed(
        self,
        queries: Tensor,
        matrices: tuple[Any, ...],
        cache: Tensor,
        batch: Batch,
        scale: float,
        chosen: Tensor | None,
    ) -> Tensor:
        keys, values = matrices
        asked = torch.bmm(queries[:, :, : keys.shape[1]].transpose(0, 1), keys)
        processors = self._backend.chip.processors
        mixed = kernels.attend(asked, queries, cache, batch, scale, chosen, processors)
        return torch.bmm(mixed.transpose(0, 1), values.mT).transpose(0, 1).flatten(1).contiguous()

    def _expanded(
        self,
        queries: Tensor,
        matrices: tuple[Any, ...],
        cache: Tensor,
        batch: Batch,
        scale: float,
        is_lone: Tensor,
    ) -> Tensor:
        """A few heads at a time, from a pool with a block for each token. Lone rows are wrong."""
        (keys, values), (rows, heads, query_dim) = matrices, queries.shape
        (plain, rank), value_dim = keys.shape[1:], values.shape[1]
        latents, flat = _gathered(cache, batch, is_lone)
        narrow, turned = latents.to(queries.dtype).tensor_split([rank], dim=1)
        dim = max(query_dim, value_dim)  # attention has one size for both
        at_once = max(_SCRATCH_BYTES // (2 * len(latents) * dim * queries.element_size()), 1)
        out = queries.new_empty((rows, heads, value_dim))
        for first in range(0, heads, at_once):
            own, count = slice(first, first + at_once), min(at_once, heads - first)
            kv = queries.new_zeros((len(latents), count, 2, dim))
            kv[:, :, 0, :plain] = (narrow @ keys[own].flatten(0, 1).T).view(-1, count, plain)
            kv[:, :, 0, plain:query_dim] = turned[:, None]
            products = narrow @ values[own].flatten(0, 1).T
            kv[:, :, 1, :value_dim] = products.view(-1, count, value_dim)
            asking = functional.pad(queries[:, own], (0, dim - query_dim)).flatten(1).contiguous()
            attended = self._backend.attention(asking, kv[:, :, :, None], flat, scale)
            out[:, own] = attended.view(rows, count, dim)[:, :, :value_dim]
        return out.flatten(1)


def _gathered(cache: Tensor, batch: Batch, is_lone: Tensor) -> tuple[Tensor, Batch]:
    """The prompts' contexts, with one token for each other sequence; and a batch over those."""
    size, count = cache.shape[1], len(is_lone) + (batch.prefill_context_tokens or 0)
    lengths = batch.context_lens.masked_fill(is_lone, 1)
    ends = lengths.cumsum(0, dtype=torch.int32)
    starts, tokens = ends - lengths, torch.arange(count, dtype=torch.int32, device=cache.device)
    real = tokens.minimum(ends[-1:] - 1)  # those to spare repeat the last
    sequences = torch.searchsorted(ends, real, right=True)
    positions = real - starts[sequences]
    blocks = batch.block_table[batch.table_starts[sequences] + positions // size]
    flat = replace(batch, context_lens=lengths, table_starts=starts, block_table=tokens)
    return cache[blocks.long(), positions.long() % size], flat
