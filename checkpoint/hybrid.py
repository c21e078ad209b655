"""The configs of lineages that have recurrent layers between their attention layers."""

import math
from collections.abc import Callable
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from ..common.errors import StartupError
from .config import ModelConfig, llama_part
from .layer_caches import Attended, LayerCache, Recurrent
from .mixture import MixtureConfig
from .rope import Size

LayerKind = Literal["full_attention", "linear_attention", "mlp", "moe"]


class Recurrence(msgspec.Struct, frozen=True):
    """The sizes of a gated delta rule or of Mamba-2, whose C, B and x are query, key and value."""

    delta_rule: bool
    heads: Size  # of queries and keys
    value_heads: Size
    key_dim: Size
    value_dim: Size
    taps: Size  # of the convolution

    def __post_init__(self) -> None:
        if self.value_heads % self.heads or self.taps < 2:
            raise ValueError(
                "a recurrent layer's value heads must be a multiple of its key heads or groups, "
                "and its convolution must span two tokens or more"
            )

    @property
    def values_a_key(self) -> int:
        return self.value_heads // self.heads

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of one head's query, key and values."""
        return self.key_dim, self.key_dim, self.values_a_key * self.value_dim

    @property
    def norm_span(self) -> int:
        return self.value_dim if self.delta_rule else self.widths[2]

    def cache(self) -> Recurrent:
        state = self.values_a_key, self.key_dim, self.value_dim
        return Recurrent(self.heads, (state, (self.taps - 1, sum(self.widths))))


class HybridConfig(ModelConfig, frozen=True):
    kinds: tuple[LayerKind, ...] = ()  # by layer
    recurrence: Recurrence | None = None
    rotary_dim: int | None = None
    image_pairs: tuple[int, ...] = ()  # of rotary pairs that go by time, by row and by column
    convolution_bias: bool = False
    recurrent_bias: bool = False  # on the products before and after a recurrence

    def layer_caches(self) -> tuple[LayerCache, ...]:
        assert self.recurrence
        caches: dict[str, LayerCache] = {
            "full_attention": Attended(self.num_key_value_heads, self.head_dim),
            "linear_attention": self.recurrence.cache(),
        }
        return tuple(map(caches.get, self.kinds))

    def check_ranks(self, size: int) -> None:
        super().check_ranks(size)
        if self.recurrence and self.recurrence.heads % size:
            raise StartupError(
                f"--tensor-parallel-size {size} cannot split the {self.recurrence.heads} key heads "
                "or groups of the recurrent layers evenly"
            )

    def matrices(self, active: bool = False) -> dict[str, int]:
        """Parameters by module, as they are published. The first expert stands for the others."""
        assert self.recurrence
        is_qwen = self.recurrence.delta_rule
        embedding = "model.embed_tokens" if is_qwen else "backbone.embeddings"
        ends = [embedding, "lm_head"][: 2 - self.tie_word_embeddings]
        rows: dict[str, float] = dict.fromkeys(ends, self.vocab_size)
        for index, kind in enumerate(self.kinds):
            modules = {f"backbone.layers.{index}.mixer": kind}
            if is_qwen:
                layer, sparse = f"model.layers.{index}", self.experts and self.experts.layers
                mixer = "self_attn" if kind == "full_attention" else "linear_attn"
                mlp: LayerKind = "moe" if index in (sparse or ()) else "mlp"
                modules = {f"{layer}.{mixer}": kind, f"{layer}.mlp": mlp}
            for name, each in modules.items():
                rows |= {f"{name}.{key}": n for key, n in self._rows(each, active).items()}
        return {module: round(count * self.hidden_size) for module, count in rows.items()}

    def _rows(self, kind: LayerKind, active: bool) -> dict[str, float]:
        """Of the hidden size. Qwen's attention and MLPs have gates."""
        r = self.recurrence
        assert r
        values, gated = r.value_heads * r.value_dim, r.delta_rule
        if kind == "linear_attention":
            inputs = 2 * (r.heads * r.key_dim + values) + (1 + gated) * r.value_heads
            return {"in_proj": inputs, "out_proj": values}
        if kind == "full_attention":
            q, kv = (
                n * self.head_dim for n in (self.num_attention_heads, self.num_key_value_heads)
            )
            return {"q_proj": (1 + gated) * q, "k_proj": kv, "v_proj": kv, "o_proj": q}
        mlp = ["down_proj", "up_proj", "gate_proj"][: 2 + gated]
        if kind == "mlp" or not self.experts:
            return dict.fromkeys(mlp, self.intermediate_size)
        m = MixtureConfig.of(self.experts)
        width = (m.latent_size or self.hidden_size) / self.hidden_size
        routed = (m.per_token if active else m.count) * m.intermediate_size * width
        shared = "shared_expert" if m.shared_gate else "shared_experts"
        return {
            **{f"experts.0.{name}": routed for name in mlp},
            **{f"{shared}.{name}": m.shared_size for name in mlp},
            **{f"fc{n}_latent_proj": m.latent_size or 0 for n in (1, 2)},
            "gate": m.count + m.shared_gate,
        }


def qwen_config(whole: Any) -> HybridConfig:
    """From transformers' config for Qwen3.5, with or without experts or a tower, or Qwen3-Next."""
    c = whole.get_text_config(decoder=True)
    keys, rope = c.to_dict(), dict(c.rope_parameters)
    rotary_dim = int(c.head_dim * rope.pop("partial_rotary_factor", 1))
    image_pairs = tuple(rope.pop("mrope_section", (11, 11, 10)))
    rope.pop("mrope_interleaved", None)  # the class always interleaves
    if rotary_dim % 2 or not 0 < rotary_dim <= c.head_dim:
        raise ValueError("partial_rotary_factor must leave an even part of a head")
    if c.hidden_act != "silu":
        raise ValueError(f"hidden_act {c.hidden_act!r} is not tuned")
    keys.setdefault("intermediate_size", keys.get("shared_expert_intermediate_size"))
    keys |= {"rope_parameters": rope, "rope_scaling": None}
    heads = c.linear_num_key_heads, c.linear_num_value_heads
    dims = c.linear_key_head_dim, c.linear_value_head_dim
    return replace(
        llama_part(keys, HybridConfig),
        tie_word_embeddings=c.tie_word_embeddings or whole.tie_word_embeddings,
        head_norms=True,
        norm_offset=1,
        experts=_qwen_experts(keys),
        kinds=_kinds(c, {"full_attention", "linear_attention"}),
        recurrence=_recurrence(True, *heads, *dims, c.linear_conv_kernel_dim),
        rotary_dim=rotary_dim,
        image_pairs=image_pairs,
    )


def _qwen_experts(keys: dict[str, Any]) -> MixtureConfig | None:
    if not keys.get("num_experts"):
        return None
    step, dense = keys.get("decoder_sparse_step", 1), keys.get("mlp_only_layers") or ()
    if step < 1:
        raise ValueError("decoder_sparse_step must be positive")
    return MixtureConfig(
        count=keys["num_experts"],
        per_token=keys["num_experts_per_tok"],
        intermediate_size=keys["moe_intermediate_size"],
        renormalize=keys["model_type"] != "qwen3_next" or keys["norm_topk_prob"],
        layers=tuple(i for i in range(step - 1, keys["num_hidden_layers"], step) if i not in dense),
        shared_size=keys["shared_expert_intermediate_size"],
        shared_gate=True,
    )


def nemotron_config(c: Any) -> HybridConfig:
    if (c.mamba_hidden_act, c.mlp_hidden_act) != ("silu", "relu2"):
        raise ValueError("only mamba_hidden_act 'silu' and mlp_hidden_act 'relu2' are tuned")
    if tuple(c.time_step_limit) != (0, math.inf):
        raise ValueError("time_step_limit is not tuned")
    if c.sliding_window or (c.mlp_bias and c.moe_latent_size):
        raise ValueError("sliding_window, and mlp_bias with moe_latent_size, are not tuned")
    kinds = _kinds(c, {"full_attention", "linear_attention", "mlp", "moe"})
    keys = c.to_dict() | {
        "num_hidden_layers": len(kinds),
        "rms_norm_eps": c.layer_norm_epsilon,
        "attention_bias": False,  # the class has none, whatever the config says
    }
    sizes = c.n_groups, c.mamba_num_heads, c.ssm_state_size, c.mamba_head_dim, c.conv_kernel
    return replace(
        llama_part(keys, HybridConfig),
        experts=_nemotron_experts(c) if "moe" in kinds else None,
        kinds=kinds,
        recurrence=_recurrence(False, *sizes),
        convolution_bias=c.use_conv_bias,
        recurrent_bias=c.use_bias,
    )


def _nemotron_experts(c: Any) -> MixtureConfig:
    return MixtureConfig(
        count=c.n_routed_experts,
        per_token=c.num_experts_per_tok,
        intermediate_size=c.moe_intermediate_size,
        renormalize=c.norm_topk_prob,
        layers=tuple(i for i, kind in enumerate(c.layer_types) if kind == "moe"),
        sigmoid=True,
        corrected=True,
        groups=c.n_group,
        kept_groups=c.topk_group,
        scaling=c.routed_scaling_factor,
        shared_size=c.moe_shared_expert_intermediate_size,
        activation="relu2",
        latent_size=c.moe_latent_size,
    )


def _kinds(config: Any, known: set[str]) -> tuple[LayerKind, ...]:
    if unknown := set(config.layer_types) - known:
        raise ValueError(f"layer_types has {min(unknown)!r}, which is not supported")
    if "full_attention" not in config.layer_types:
        raise ValueError("at least one layer must attend")
    return tuple(config.layer_types)


def _recurrence(*fields: int) -> Recurrence:
    return msgspec.convert(dict(zip(Recurrence.__struct_fields__, fields, strict=True)), Recurrence)


QWEN_HYBRIDS = (
    *("Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration", "Qwen3NextForCausalLM"),
    *("Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration"),
)
# For sums where torch is absent, and the models cannot be imported.
HYBRID_CONFIGS: dict[str, Callable[[Any], HybridConfig]] = {
    **dict.fromkeys(QWEN_HYBRIDS, qwen_config),
    "NemotronHForCausalLM": nemotron_config,
}
