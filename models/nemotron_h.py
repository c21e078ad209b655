"""Nemotron-H and Nemotron 3: each layer is one of Mamba-2, attention, an MLP or experts."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..checkpoint.config import ModelConfig
from ..checkpoint.hybrid import HybridConfig, nemotron_config
from ..layers.attention import Attention
from ..layers.linear import Pass
from ..layers.loader import Loader
from ..layers.mlp import Mixture, Mlp
from ..layers.norms import RmsNorm
from ..layers.recurrent import RecurrentMixer
from .decoder import Block, Decoder


class NemotronH(Decoder):
    config: HybridConfig
    embedding_name, norm_name = "model.embeddings", "model.norm_f"

    @classmethod
    def configure(cls, config: Any) -> ModelConfig:
        return nemotron_config(config)

    def unused_tensors(self) -> str:
        return r"^mtp\."  # a head that drafts

    def block(self, loader: Loader, index: int) -> Block:
        name = f"model.layers.{index}"
        norm = RmsNorm(loader, self.config, f"{name}.norm")
        mixer = self._mixer(loader, self.config.kinds[index], f"{name}.mixer")

        def block(residual: Tensor, update: Tensor | None, kv: Any, step: Pass) -> Tensor:
            return mixer(norm(residual, step, add=update), kv, step)

        return block

    def _mixer(self, loader: Loader, kind: str, name: str) -> Callable[[Tensor, Any, Pass], Tensor]:
        c = self.config
        if kind == "linear_attention":
            return RecurrentMixer(loader, c, name)
        if kind == "full_attention":
            return Attention(loader, c, name, self.cos_sin(None))
        mlp = (
            Mixture(loader, c, c.experts, name)
            if c.experts and kind == "moe"
            else Mlp(loader, c, name, activation="relu2")
        )
        return lambda x, kv, step: mlp(x, step)
