"""A backend's kernels for latent attention, and their trials for the self-check."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..checkpoint.latent import LatentConfig
from .backend import FP8, Backend
from .cpu.backend import CpuBackend
from .cpu.latent import CpuLatentKernels
from .latent import EXPANDS_FROM, LatentKernels, Norm, Rotary
from .scattered import scattered_batch

_CONTEXTS = EXPANDS_FROM + 11, 35, 1
_STEPS = {"prefill": _CONTEXTS, "a mixed batch": (7, 1, 1), "decode": (1, 1, 1)}
_TOP_K = 24
_FEWEST_INDEX_HEADS = 16  # with fewer, many tokens tie at a score of zero


def latent_kernels(backend: Backend[Any]) -> LatentKernels:
    if isinstance(backend, CpuBackend):
        return CpuLatentKernels(backend)
    if backend.name == "reference":
        return LatentKernels(backend)
    from .gpu.latent import TritonLatentKernels  # only a GPU's install has Triton

    return TritonLatentKernels(backend)


def latent_trials(
    backend: Backend[Any],
    c: LatentConfig,
    block_size: int,
    kv_dtype: torch.dtype,
    values: Callable[..., Tensor],
    activations: Callable[[int, int], Tensor],
) -> Iterator[tuple[str, Tensor]]:
    """`values` makes a host tensor in the model's dtype."""
    ops, device, s, heads = latent_kernels(backend), backend.device, c.latent, c.num_attention_heads
    dims, rank = (s.qk_nope_head_dim, s.v_head_dim), s.kv_lora_rank
    shrink = 2 ** -round(math.log2(rank) / 2)  # a power of two rounds nothing
    matrices = ops.pack(*(values(heads, dim, rank) * shrink for dim in dims))
    angles = values(max(_CONTEXTS), c.rotary_dim // 2).float().to(device)
    cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1)
    gains = 1 + angles[:, 0].abs() / 4 if c.query_growth else None
    of_queries = Rotary(cos_sin, c.interleaved, c.head_dim, s.qk_nope_head_dim, gains)
    of_keys, scale = Rotary(cos_sin, c.interleaved, s.width, rank), c.head_dim**-0.5
    blocks = scattered_batch([(each, 1) for each in _CONTEXTS], block_size)[1]

    def empty_cache(dim: int) -> Tensor:
        shape = blocks, 2, block_size, dim
        return torch.full(shape, math.nan, dtype=kv_dtype, device=device)[:, 1]

    latents = empty_cache(s.width)
    for name, new_tokens in _STEPS.items():
        lengths = list(zip(_CONTEXTS, new_tokens, strict=True))
        batch, rows = scattered_batch(lengths, block_size, device=device)[0], sum(new_tokens)
        ops.store(activations(rows, s.width), Norm(rank, 1e-6), of_keys, latents, batch)
        queries = ops.turn(activations(rows, heads * c.head_dim), of_queries, batch)
        yield f"latent rotary in {name}", queries
        yield f"latent attention in {name}", ops.attend(queries, matrices, latents, batch, scale)
        if i := c.indexer:
            keys, turning = empty_cache(i.dim), Rotary(cos_sin, i.interleaved, i.dim, 0)
            norm = Norm(i.dim, 1e-6, values(2, i.dim).float().to(device))
            ops.store(activations(rows, i.dim), norm, turning, keys, batch)
            yield f"index keys in {name}", keys.float().flatten(0, 1)[batch.slots]
            count = max(i.heads, _FEWEST_INDEX_HEADS)
            asking, weights = activations(rows, count * i.dim), activations(rows, count)
            yield f"index rotary in {name}", ops.turn(asking, turning, batch)
            # Values that no backend rounds, so that all choose the same tokens.
            keys.copy_(values(*keys.shape).to(FP8).to(kv_dtype))
            chosen = ops.choose(asking, weights, keys, batch, _TOP_K)
            attended = ops.attend(queries, matrices, latents, batch, scale, chosen)
            yield f"sparse attention in {name}", attended
