"""Qwen3.5 and Qwen3-Next: gated delta rule layers, with gated attention in every few."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from torch import Tensor

from ..checkpoint.config import ModelConfig
from ..checkpoint.hybrid import HybridConfig, qwen_config
from ..layers.gated_attention import GatedAttention
from ..layers.linear import Pass
from ..layers.loader import Loader, Target
from ..layers.mlp import Mixture, Mlp
from ..layers.norms import RmsNorm
from ..layers.recurrent import RecurrentMixer
from ..layers.rotary import rotary_table
from ..layers.weights import Weights
from .decoder import Block, Decoder


class Qwen35(Decoder):
    config: HybridConfig

    @classmethod
    def configure(cls, config: Any) -> ModelConfig:
        return qwen_config(config)

    def __init__(self, config: ModelConfig, weights: Weights, target: Target) -> None:
        weights.skip(r"(^|\.)(mtp|visual)\.")  # a head that drafts, and the tower
        super().__init__(config, weights, target)

    @cached_property
    def _angles(self) -> Tensor:
        c = self.config
        table = rotary_table(c.rope_parameters, c.rotary_dim or c.head_dim, self._max_model_len)
        return table.to(self.backend.device)

    def block(self, loader: Loader, index: int) -> Block:
        c, name = self.config, f"model.layers.{index}"
        before_mixer = RmsNorm(loader, c, f"{name}.input_layernorm")
        mixer: Callable[[Tensor, Any, Pass], Tensor]
        if c.kinds[index] == "linear_attention":
            mixer = RecurrentMixer(loader, c, f"{name}.linear_attn")
        else:
            mixer = GatedAttention(loader, c, f"{name}.self_attn", self._angles)
        before_mlp = RmsNorm(loader, c, f"{name}.post_attention_layernorm")
        mlp = (
            Mixture(loader, c, c.experts, f"{name}.mlp")
            if c.experts and index in c.experts.layers
            else Mlp(loader, c, f"{name}.mlp")
        )

        def block(residual: Tensor, update: Tensor | None, kv: Any, step: Pass) -> Tensor:
            update = mixer(before_mixer(residual, step, add=update), kv, step)
            return mlp(before_mlp(residual, step, add=update), step)

        return block
