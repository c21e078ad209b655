"""Latent attention, and the indexer that chooses which tokens it attends to."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..checkpoint.latent import LatentConfig
from ..kernels.latent import Norm, Rotary
from ..kernels.latent_choice import latent_kernels
from .linear import ALL, Part, Pass
from .loader import Loader

_EPS = 1e-6  # of the norms inside attention, whatever the config's is


@dataclass
class Choice:
    """The tokens that the last indexer chose in this step, for the layers that have none."""

    tokens: Tensor | None = None


class LatentAttention:
    """Ranks share out the heads. Each computes and keeps the whole latent."""

    def __init__(
        self, loader: Loader, config: LatentConfig, index: int, rotary: Rotary, choice: Choice
    ) -> None:
        c, s, name = config, config.latent, f"model.layers.{index}.self_attn"
        self._shard, self._ops = loader.shard, latent_kernels(loader.backend)
        hidden, heads, rank = c.hidden_size, c.num_attention_heads, s.q_lora_rank

        def whole(matrix: str, outputs: int) -> Part:
            return Part(f"{name}.{matrix}", outputs, hidden, ALL, ALL)

        self._narrow = None
        if rank:
            self._narrow = loader.projection(whole("q_a_proj", rank), has_bias=c.qkv_bias)
            self._narrow_gains = loader.floats(f"{name}.q_a_layernorm.weight", rank)
        queries, values = heads * c.head_dim, heads * s.v_head_dim
        q = f"{name}.q_b_proj" if rank else f"{name}.q_proj"
        self._q = loader.projection(
            Part(q, queries, rank or hidden, self._shard.span(queries), ALL)
        )
        self._latent = loader.projection(whole("kv_a_proj_with_mqa", s.width), has_bias=c.qkv_bias)
        self._heads = self._ops.pack(*_keys_and_values(loader, c, name))
        out = Part(f"{name}.o_proj", hidden, values, ALL, self._shard.span(values))
        self._out = loader.projection(out, has_bias=c.attention_out_bias)
        self._indexer = None
        if c.indexer and index in c.indexer.layers:
            self._indexer = Indexer(loader, c, f"{name}.indexer", rotary.cos_sin)
        self._of_queries, self._norm, self._choice = rotary, Norm(s.kv_lora_rank, _EPS), choice
        self._of_keys = Rotary(rotary.cos_sin, c.interleaved, s.width, s.kv_lora_rank)
        self._scale = c.attention_multiplier or c.head_dim**-0.5

    def __call__(self, x: Tensor, kv: Tensor | tuple[Tensor, Tensor], step: Pass) -> Tensor:
        (_, batch, project), ops, narrow = step, self._ops, x
        if self._narrow:
            narrow = step.ops.rms_norm(project(x, self._narrow), self._narrow_gains, _EPS)
        if self._indexer:
            kv, keys = kv
            self._choice.tokens = self._indexer(x, narrow, keys[:, 0, 0], step)
        assert isinstance(kv, Tensor)
        latents = kv[:, 0, 0]
        ops.store(project(x, self._latent), self._norm, self._of_keys, latents, batch)
        queries = ops.turn(project(narrow, self._q), self._of_queries, batch)
        mixed = ops.attend(queries, self._heads, latents, batch, self._scale, self._choice.tokens)
        return self._shard.sum(project(mixed, self._out))


def _keys_and_values(loader: Loader, c: LatentConfig, name: str) -> tuple[Tensor, ...]:
    """This rank's heads of `kv_b_proj`. Absorbing multiplies it by columns, so it is dequantised.

    It takes in the gains of the latent's norm. What is cached is then of size one, which suits FP8.
    """
    s, dtype = c.latent, loader.target.dtype
    rows = c.num_attention_heads * (width := s.qk_nope_head_dim + s.v_head_dim)
    whole = loader.weights.matrix(f"{name}.kv_b_proj.weight", rows, s.kv_lora_rank, dtype)
    span = loader.shard.span(rows)
    own = whole[span].float() if isinstance(whole, Tensor) else whole.rows(span).dequantize()
    gains = loader.weights.take(f"{name}.kv_a_layernorm.weight", s.kv_lora_rank)
    by_head = (own * gains).to(dtype).unflatten(0, (-1, width))
    loader.packer.nbytes += by_head.nbytes
    return torch.tensor_split(by_head, [s.qk_nope_head_dim], dim=1)


class Indexer:
    """Every rank runs all of it, and so chooses the same tokens without asking the others."""

    def __init__(self, loader: Loader, c: LatentConfig, name: str, cos_sin: Tensor) -> None:
        i, rank = c.indexer, c.latent.q_lora_rank
        assert i and rank

        def whole(matrix: str, outputs: int, inputs: int = c.hidden_size) -> Part:
            return Part(f"{name}.{matrix}", outputs, inputs, ALL, ALL)

        self._queries = loader.fixed_projection(whole("wq_b", i.heads * i.dim, rank))
        self._keys = loader.fixed_projection(whole("wk", i.dim))
        self._weights = loader.fixed_projection(whole("weights_proj", i.heads), use="router")
        affine = [loader.floats(f"{name}.k_norm.{each}", i.dim) for each in ("weight", "bias")]
        self._norm = Norm(i.dim, _EPS, torch.stack(affine))
        self._rotary = Rotary(cos_sin, i.interleaved, i.dim, 0)
        self._ops, self._top_k = latent_kernels(loader.backend), i.top_k

    def __call__(self, x: Tensor, narrow: Tensor, keys: Tensor, step: Pass) -> Tensor | None:
        (_, batch, project), ops = step, self._ops
        ops.store(project(x, self._keys), self._norm, self._rotary, keys, batch)
        queries = ops.turn(project(narrow, self._queries), self._rotary, batch)
        return ops.choose(queries, project(x, self._weights), keys, batch, self._top_k)
