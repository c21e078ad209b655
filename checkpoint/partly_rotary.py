"""The configs of GLM-4.5 and MiniMax-M2, which turn only the start of each head."""

from typing import Any

from msgspec.structs import replace

from .config import ModelConfig, llama_part, mlp_rows
from .mixture import MixtureConfig


class PartlyRotaryConfig(ModelConfig, frozen=True):
    rotary_dim: int = 0
    draft_layers: int = 0  # stored after the others, to predict several tokens

    @classmethod
    def of(cls, config: Any, **fields: Any) -> "PartlyRotaryConfig":
        """From transformers' config. Of Llama's biases it has only those in `fields`."""
        rope = dict(config.rope_parameters)
        share = rope.pop("partial_rotary_factor", 1)
        keys = config.to_dict() | {
            "rope_parameters": rope,
            "attention_bias": None,
            "mlp_bias": None,
        }
        llama = llama_part(keys, cls)
        if (turned := int(llama.head_dim * share)) % 2 or not 0 < turned <= llama.head_dim:
            raise ValueError(f"partial_rotary_factor {share} does not turn whole pairs of a head")
        return replace(llama, rotary_dim=turned, **fields)

    @property
    def draft_tensors(self) -> str:
        """A pattern for their names."""
        layers = range(self.num_hidden_layers, self.num_hidden_layers + self.draft_layers)
        return rf"^model\.layers\.({'|'.join(map(str, layers))})\."

    def layer_rows(self, index: int, active: bool) -> dict[str, int]:
        rows = super().layer_rows(index, active)
        if isinstance(m := self.experts, MixtureConfig) and index in m.layers:
            rows |= mlp_rows("mlp.shared_experts", m.shared_size)
        return rows


def glm4_moe_config(config: Any) -> PartlyRotaryConfig:
    experts = MixtureConfig(
        count=config.n_routed_experts,
        per_token=config.num_experts_per_tok,
        intermediate_size=config.moe_intermediate_size,
        renormalize=config.norm_topk_prob,
        layers=tuple(range(config.first_k_dense_replace, config.num_hidden_layers)),
        sigmoid=True,
        corrected=True,
        groups=config.n_group,
        kept_groups=config.topk_group,
        scaling=config.routed_scaling_factor,
        shared_size=config.moe_intermediate_size * config.n_shared_experts,
    )
    return PartlyRotaryConfig.of(
        config,
        experts=experts,
        qkv_bias=config.attention_bias,
        head_norms=config.use_qk_norm,
        draft_layers=config.num_mtp_layers,
    )


def minimax_m2_config(config: Any) -> PartlyRotaryConfig:
    experts = MixtureConfig.in_every_layer(config, sigmoid=True, corrected=True)
    if type(drafts := getattr(config, "num_mtp_modules", None) or 0) is not int:
        raise ValueError("num_mtp_modules must be a whole number")
    return PartlyRotaryConfig.of(config, experts=experts, draft_layers=drafts)
