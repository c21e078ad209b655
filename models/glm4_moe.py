"""GLM-4.5 to 4.7: partial rotary, sigmoid routing in groups, and shared experts."""

from typing import Any

from msgspec.structs import replace

from ..checkpoint.config import ModelConfig
from ..checkpoint.partly_rotary import PartlyRotaryConfig, glm4_moe_config
from ..layers.loader import Loader
from .decoder import Block, Decoder
from .llama import LlamaBlock


class Glm4Moe(Decoder):
    config: PartlyRotaryConfig

    @classmethod
    def configure(cls, config: Any) -> ModelConfig:
        return glm4_moe_config(config)

    def unused_tensors(self) -> str:
        return self.config.draft_tensors

    def block(self, loader: Loader, index: int) -> Block:
        c = self.config
        return LlamaBlock(loader, c, index, self.cos_sin(c.rope_parameters, c.rotary_dim))

    def mtp_block(self, loader: Loader) -> Block:
        c, index = self.config, self.config.num_hidden_layers
        sparse = replace(c, experts=c.experts and replace(c.experts, layers=(index,)))
        return LlamaBlock(loader, sparse, index, self.cos_sin(c.rope_parameters, c.rotary_dim))
