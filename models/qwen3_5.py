"""Qwen3.5 and Qwen3-Next: gated delta rule layers, with gated attention in every few."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..checkpoint.config import ModelConfig
from ..checkpoint.hybrid import HybridConfig, LayerKind, qwen_config
from ..layers.gated_attention import GatedAttention
from ..layers.linear import Pass
from ..layers.loader import Loader
from ..layers.mlp import Mixture, Mlp
from ..layers.norms import RmsNorm
from ..layers.recurrent import RecurrentMixer
from .decoder import Block, Decoder


class Qwen35(Decoder):
    config: HybridConfig

    @classmethod
    def configure(cls, config: Any) -> ModelConfig:
        return qwen_config(config)

    def unused_tensors(self) -> str:
        return r"(^|\.)(mtp|visual)\."  # a head that drafts, and the tower

    def block(self, loader: Loader, index: int) -> Block:
        c = self.config
        is_sparse = bool(c.experts and index in c.experts.layers)
        return self._block(loader, f"model.layers.{index}", c.kinds[index], is_sparse)

    def mtp_block(self, loader: Loader) -> Block:
        return self._block(loader, "mtp.layers.0", "full_attention", is_sparse=True)

    def _block(self, loader: Loader, name: str, kind: LayerKind, is_sparse: bool) -> Block:
        c = self.config
        before_mixer = RmsNorm(loader, c, f"{name}.input_layernorm")
        mixer: Callable[[Tensor, Any, Pass], Tensor]
        if kind == "linear_attention":
            mixer = RecurrentMixer(loader, c, f"{name}.linear_attn")
        else:
            mixer = GatedAttention(
                loader, c, f"{name}.self_attn", self.cos_sin(c.rope_parameters, c.rotary_dim)
            )
        before_mlp = RmsNorm(loader, c, f"{name}.post_attention_layernorm")
        mlp = (
            Mixture(loader, c, c.experts, f"{name}.mlp")
            if c.experts and is_sparse
            else Mlp(loader, c, f"{name}.mlp")
        )

        def block(residual: Tensor, update: Tensor | None, kv: Any, step: Pass) -> Tensor:
            update = mixer(before_mixer(residual, step, add=update), kv, step)
            return mlp(before_mlp(residual, step, add=update), step)

        return block
