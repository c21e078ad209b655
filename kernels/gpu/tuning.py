"""Where a library and our own kernel can both do a job, this GPU says which one gets it."""

from functools import partial
from itertools import product

import torch
from torch import Tensor

from ...checkpoint.config import ExpertsConfig
from ...checkpoint.latent import LatentConfig
from ...checkpoint.layer_caches import Attended
from ..backend import Experts
from ..reference import PlainMatrix
from ..scattered import scattered_batch
from ..selfcheck import KernelUses, kv_head_sizes
from . import grouped
from .backend import TritonBackend
from .experts import mix_experts
from .flash import FlashBackend
from .flash_paged import MAX_BLOCK_SIZE, kind_of
from .low_rank import GroupedProduct
from .race import is_faster

_EXPERT_TOKENS = 4096, 1024  # each stands for the steps of more than half as many


def tune(
    backend: TritonBackend, uses: KernelUses, dtype: torch.dtype, block_size: int, ranks: int
) -> None:
    """On made-up values, before the weights take the memory."""
    shape = uses.shape
    plain = dtype.itemsize == 2 and not (uses.fp8_kv or uses.softcap or uses.sinks)
    pages = block_size <= MAX_BLOCK_SIZE and not isinstance(shape, LatentConfig)
    if isinstance(backend, FlashBackend) and backend.flash.paged and plain and pages:
        layers = [layer for layer in shape.layer_caches() if isinstance(layer, Attended)]
        for kv_heads, dim in kv_head_sizes(shape):
            windows = {bool(layer.window): layer.window for layer in layers if layer.dim == dim}
            sizes = shape.num_attention_heads, kv_heads, block_size, dim
            steps = _steps(kv_heads, backend.chip.processors) if dim % 8 == 0 and dim <= 256 else []
            for step, window in product(steps, windows.values()):
                _race_attention(backend, dtype, step, window, *sizes)
    if uses.experts and not uses.forms and GroupedProduct.serves(backend.device, dtype):
        _race_experts(backend, dtype, uses.experts, shape.hidden_size, ranks)


def _steps(kv_heads: int, processors: int) -> list[list[tuple[int, int]]]:
    """One of each kind, as contexts and new tokens. No context fills its last block."""
    streams = -(-2 * processors // kv_heads)
    return [[(8191, 1)] * 2, [(2047, 1)] * streams, [(8191, 64)], [(4093, 2048), (509, 1)]]


def _race_attention(
    backend: FlashBackend,
    dtype: torch.dtype,
    step: list[tuple[int, int]],
    window: int | None,
    heads: int,
    kv_heads: int,
    block_size: int,
    dim: int,
) -> None:
    batch, blocks = scattered_batch(step, block_size, device=backend.device)
    kv = _random(backend, dtype, blocks, kv_heads, 2, block_size, dim)
    for (context, _), first in zip(step, batch.table_starts.tolist(), strict=True):
        if used := context % block_size:  # unused slots may hold anything
            kv[batch.block_table[first + context // block_size], :, :, used:] = torch.nan
    queries = 2 * _random(backend, dtype, len(batch.slots), heads * dim)
    kind = kind_of(batch, kv_heads, backend.chip.processors)
    arguments = queries, kv, batch, dim**-0.5, window and min(window, batch.max_context_len // 2)
    paths = (partial(path, *arguments) for path in (backend.paged_attention, backend.attention))
    if is_faster(f"paged flash-attn for {kind}{' in a window' * bool(window)}", *paths):
        backend.paged_cases.add(backend.case_of(queries, kv, batch, window))


def _race_experts(
    backend: TritonBackend, dtype: torch.dtype, config: ExpertsConfig, hidden: int, ranks: int
) -> None:
    count, inner = config.count, config.intermediate_size // ranks
    gate_up, down = (
        PlainMatrix(_random(backend, dtype, count, *sides).mul_(sides[1] ** -0.5), None)
        for sides in [(2 * inner, hidden), (hidden, inner)]
    )
    experts = Experts(gate_up, down, config.per_token, True, "silu")
    for tokens in _EXPERT_TOKENS if grouped.suits(experts) else ():
        x, scores = (_random(backend, dtype, tokens, width) for width in (hidden, count))
        paths = (partial(mix_experts, x, scores, experts, each) for each in (True, False))
        if not is_faster(f"grouped_mm for the experts of {tokens} tokens", *paths):
            break
        backend.groups_past = tokens // 2


def _random(backend: TritonBackend, dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.randn(shape, dtype=dtype, device=backend.device)
