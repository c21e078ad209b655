"""SmolLM3: Llama, except that some layers do not rotate."""

from typing import Any

from msgspec.structs import replace

from ..checkpoint.config import ModelConfig, llama_part
from ..layers.loader import Loader
from .decoder import Block, Decoder
from .llama import LlamaBlock


class SmolLm3Config(ModelConfig, frozen=True):
    rotates: tuple[bool, ...] = ()  # by layer


class SmolLm3(Decoder):
    config: SmolLm3Config

    @classmethod
    def configure(cls, config: Any) -> ModelConfig:
        if set(config.layer_types) != {"full_attention"}:
            raise ValueError("SmolLM3 is tuned only without windows")
        if len(config.no_rope_layers) < config.num_hidden_layers:
            raise ValueError("no_rope_layers must have an entry for each layer")
        llama = llama_part(config.to_dict(), SmolLm3Config)
        return replace(llama, rotates=tuple(map(bool, config.no_rope_layers)))

    def block(self, loader: Loader, index: int) -> Block:
        rope = self.config.rope_parameters if self.config.rotates[index] else None
        return LlamaBlock(loader, self.config, index, self.cos_sin(rope))
