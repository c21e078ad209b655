"""DeepSeek-V3 and V3.2, Kimi K2, GLM-5 and Mistral 4: latent attention, and shared experts."""

from functools import cached_property
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from ..checkpoint.config import ModelConfig
from ..checkpoint.latent import LatentConfig, latent_config
from ..checkpoint.rope import YarnRope
from ..kernels.latent import Rotary
from ..layers.latent import Choice, LatentAttention
from ..layers.linear import Pass
from ..layers.loader import Loader
from ..layers.mlp import Mixture, Mlp
from ..layers.norms import RmsNorm
from .decoder import Block, Decoder


class Deepseek(Decoder):
    config: LatentConfig

    @classmethod
    def configure(cls, config: Any) -> ModelConfig:
        return latent_config(config)

    def unused_tensors(self) -> str:
        c = self.config
        own = c.indexer.layers if c.indexer else range(c.num_hidden_layers)
        sharing = "|".join(str(i) for i in range(c.num_hidden_layers) if i not in own)
        return rf"{c.draft_tensors}|\bmm_projector\.|\.({sharing})\.self_attn\.indexer\."

    @cached_property
    def _choice(self) -> Choice:
        return Choice()

    @cached_property
    def _rotary(self) -> Rotary:
        """Of the queries."""
        c, rope, gains = self.config, self.config.rope_parameters, None
        cos_sin = self.cos_sin(rope, c.rotary_dim)
        if c.query_growth and isinstance(rope, YarnRope):
            lengths = torch.arange(len(cos_sin)) // rope.original_max_position_embeddings
            gains = (1 + c.query_growth * lengths.float().log1p()).to(cos_sin.device)
        return Rotary(cos_sin, c.interleaved, c.head_dim, c.latent.qk_nope_head_dim, gains)

    def block(self, loader: Loader, index: int) -> Block:
        return self._block(loader, self.config, index, self._choice)

    def mtp_block(self, loader: Loader) -> Block:
        """It has experts, and an indexer of its own if any layer has one."""
        c, only = self.config, (self.config.num_hidden_layers,)
        experts = c.experts and replace(c.experts, layers=only)
        indexer = c.indexer and replace(c.indexer, layers=only)
        return self._block(loader, replace(c, experts=experts, indexer=indexer), *only, Choice())

    def _block(self, loader: Loader, c: LatentConfig, index: int, choice: Choice) -> Block:
        name = f"model.layers.{index}"
        before_attention = RmsNorm(loader, c, f"{name}.input_layernorm")
        attention = LatentAttention(loader, c, index, self._rotary, choice)
        before_mlp = RmsNorm(loader, c, f"{name}.post_attention_layernorm")
        mlp = (
            Mixture(loader, c, c.experts, f"{name}.mlp")
            if c.experts and index in c.experts.layers
            else Mlp(loader, c, f"{name}.mlp")
        )

        def block(residual: Tensor, update: Tensor | None, kv: Any, step: Pass) -> Tensor:
            update = attention(before_attention(residual, step, add=update), kv, step)
            return mlp(before_mlp(residual, step, add=update), step)

        return block
