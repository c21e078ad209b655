"""MiniMax-M2: one norm over all queries and one over all keys, partial rotary, sigmoid routing."""

from typing import Any

import torch
from torch import Tensor

from ..checkpoint.config import ModelConfig
from ..checkpoint.partly_rotary import PartlyRotaryConfig, minimax_m2_config
from ..layers.attention import Attention
from ..layers.linear import Pass
from ..layers.loader import Loader
from ..layers.mlp import Mixture
from ..layers.norms import RmsNorm
from .decoder import Block, Decoder


class AcrossHeads:
    """The norms of the queries and of the keys. Each spans the heads of every rank."""

    def __init__(self, loader: Loader, config: ModelConfig, name: str) -> None:
        self._shard, self._eps, dim = loader.shard, config.rms_norm_eps, config.head_dim

        def gains(norm: str, heads: int) -> Tensor:
            own = self._shard.heads(heads)
            whole = loader.floats(f"{name}.{norm}.weight", heads * dim)
            return whole[own.start * dim : own.stop * dim].clone()

        self._queries = gains("q_norm", config.num_attention_heads)
        self._keys = gains("k_norm", config.num_key_value_heads)

    def __call__(self, qkv: Tensor, step: Pass) -> Tensor:
        if self._shard.size == 1:
            qkv = step.ops.norm_span(qkv, self._queries, 0, self._eps)
            return step.ops.norm_span(qkv, self._keys, len(self._queries), self._eps)
        q, k, v = qkv.float().split([len(self._queries), *2 * [len(self._keys)]], dim=1)
        # The mean of the ranks' means is right even where several hold the same KV head.
        means = self._shard.sum(torch.stack([x.square().mean(1, keepdim=True) for x in (q, k)]))
        scales = torch.rsqrt(means / self._shard.size + self._eps)
        normed = q * scales[0] * self._queries, k * scales[1] * self._keys, v
        return torch.cat(normed, dim=1).to(qkv.dtype)


class MiniMaxM2Block:
    def __init__(self, loader: Loader, config: ModelConfig, index: int, cos_sin: Tensor) -> None:
        assert config.experts
        name = f"model.layers.{index}"
        norm = AcrossHeads(loader, config, f"{name}.self_attn")
        self._before_attention = RmsNorm(loader, config, f"{name}.input_layernorm")
        self._attention = Attention(loader, config, f"{name}.self_attn", cos_sin, norm=norm)
        self._before_mlp = RmsNorm(loader, config, f"{name}.post_attention_layernorm")
        self._mlp = Mixture(
            loader, config, config.experts, f"{name}.mlp", "e_score_correction_bias"
        )

    def __call__(self, residual: Tensor, update: Tensor | None, kv: Tensor, step: Pass) -> Tensor:
        update = self._attention(self._before_attention(residual, step, add=update), kv, step)
        return self._mlp(self._before_mlp(residual, step, add=update), step)


class MiniMaxM2(Decoder):
    config: PartlyRotaryConfig

    @classmethod
    def configure(cls, config: Any) -> ModelConfig:
        return minimax_m2_config(config)

    def unused_tensors(self) -> str:
        return self.config.draft_tensors

    def block(self, loader: Loader, index: int) -> Block:
        c = self.config
        return MiniMaxM2Block(loader, c, index, self.cos_sin(c.rope_parameters, c.rotary_dim))
