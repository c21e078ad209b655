"""The configs of lineages that keep one latent for each token, in place of keys and values."""

import math
from typing import Any

import msgspec
from msgspec.structs import replace

from .config import llama_part
from .layer_caches import Attended, LayerCache
from .mixture import MixtureConfig
from .partly_rotary import PartlyRotaryConfig
from .rope import Size, YarnRope

LATENT_ARCHITECTURES = (
    *("DeepseekV3ForCausalLM", "DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM"),
    *("KimiK25ForConditionalGeneration", "Kimi_K25ForConditionalGeneration"),
    *("Mistral4ForCausalLM", "Mistral3ForConditionalGeneration"),
)
_INDEXED = "deepseek_v32", "glm_moe_dsa"
# transformers' classes ignore these keys, and the checkpoints' own code reads them.
_ASSUMED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}


class IgnoredKeyError(ValueError):
    """Maths that transformers' class would leave out too, so the general tier is no way out."""


class LatentSizes(msgspec.Struct, frozen=True):
    kv_lora_rank: Size
    q_lora_rank: Size | None
    qk_nope_head_dim: Size  # the part of a query or a key that does not turn
    qk_rope_head_dim: Size
    v_head_dim: Size

    @property
    def width(self) -> int:
        """Of what is kept: the latent, and the part of a key that turns, which all heads share."""
        return self.kv_lora_rank + self.qk_rope_head_dim


class IndexerSizes(msgspec.Struct, frozen=True):
    heads: Size
    dim: Size
    top_k: Size
    interleaved: bool
    layers: tuple[int, ...]  # each of the others attends to what the last of these chose


class LatentConfig(PartlyRotaryConfig, frozen=True, kw_only=True):
    latent: LatentSizes
    indexer: IndexerSizes | None = None
    interleaved: bool = True  # neighbours turn together, not halves
    # Queries grow by this, times the log of how many trained lengths they have reached.
    query_growth: float = 0

    def layer_caches(self) -> tuple[LayerCache, ...]:
        index_dims = dict.fromkeys(self.indexer.layers, self.indexer.dim) if self.indexer else {}
        return tuple(
            Attended(1, self.latent.width, planes=1, index_dim=index_dims.get(layer, 0))
            for layer in range(self.num_hidden_layers)
        )

    def stage_starts(self) -> list[int]:
        return [i for i in super().stage_starts() if not self.indexer or i in self.indexer.layers]

    def matrix_parameters(self, *, active: bool = False) -> int:
        s, heads = self.latent, self.num_attention_heads
        kv_b_proj = heads * (s.qk_nope_head_dim + s.v_head_dim) * s.kv_lora_rank
        weights_proj = len(self.indexer.layers) * self.indexer.heads if self.indexer else 0
        never_quantised = self.num_hidden_layers * kv_b_proj + weights_proj * self.hidden_size
        return sum(self.matrices(active).values()) + never_quantised

    def matrices(self, active: bool = False) -> dict[str, int]:
        """Parameters by module that may be quantised. The first expert stands for the others."""
        ends = ["model.embed_tokens", "lm_head"][: 2 - self.tie_word_embeddings]
        sizes = dict.fromkeys(ends, self.vocab_size * self.hidden_size)
        for index in range(self.num_hidden_layers):
            layer = f"model.layers.{index}"
            sizes |= {f"{layer}.self_attn.{key}": n for key, n in self._attention(index).items()}
            sizes |= {f"{layer}.{key}": n for key, n in self._mlp(index, active).items()}
        return sizes

    def _attention(self, index: int) -> dict[str, int]:
        s, hidden, heads = self.latent, self.hidden_size, self.num_attention_heads
        sizes = {"kv_a_proj_with_mqa": s.width * hidden, "o_proj": heads * s.v_head_dim * hidden}
        if not (rank := s.q_lora_rank):
            return sizes | {"q_proj": heads * self.head_dim * hidden}
        if (i := self.indexer) and index in i.layers:
            sizes |= {"indexer.wq_b": i.heads * i.dim * rank, "indexer.wk": i.dim * hidden}
        return sizes | {"q_a_proj": rank * hidden, "q_b_proj": heads * self.head_dim * rank}

    def _mlp(self, index: int, active: bool) -> dict[str, int]:
        inner, router = {"mlp": self.intermediate_size}, {}
        if isinstance(m := self.experts, MixtureConfig) and index in m.layers:
            routed = (m.per_token if active else m.count) * m.intermediate_size
            inner = {"mlp.experts.0": routed, "mlp.shared_experts": m.shared_size}
            router = {"mlp.gate": m.count * self.hidden_size}
        return router | {
            f"{module}.{name}_proj": size * self.hidden_size
            for module, size in inner.items()
            for name in ("gate", "up", "down")
        }


def latent_config(whole: Any) -> LatentConfig:
    """From transformers' config, which may be a multimodal wrapper's."""
    c = whole.get_text_config(decoder=True)
    if c.model_type not in ("deepseek_v3", "mistral4", *_INDEXED):
        raise ValueError(f"batonkv has no code of its own for {c.model_type} in {whole.model_type}")
    keys, rope = c.to_dict(), dict(c.rope_parameters)
    sizes = msgspec.convert(keys, LatentSizes)
    if sizes.qk_rope_head_dim % 2:
        raise ValueError("qk_rope_head_dim must be even")
    growth = rope.pop("llama_4_scaling_beta", None) or 0
    if type(sharpens := rope.pop("apply_yarn_scaling", True)) is not bool:  # vLLM's key
        raise ValueError("apply_yarn_scaling must be true or false")
    for note in "partial_rotary_factor", "max_position_embeddings":
        rope.pop(note, None)
    keys |= {"rope_parameters": rope, "rope_scaling": None, "mlp_bias": None}
    keys |= {"num_key_value_heads": 1, "head_dim": sizes.qk_nope_head_dim + sizes.qk_rope_head_dim}
    llama = llama_part(keys, PartlyRotaryConfig)
    scale = llama.head_dim**-0.5
    if isinstance(yarn := llama.rope_parameters, YarnRope):
        strength = sharpens * (yarn.mscale_all_dim or 0)
        scale *= (1 + 0.1 * strength * math.log(max(yarn.factor, 1))) ** 2
    elif growth or rope.get("mscale_all_dim"):
        raise ValueError("llama_4_scaling_beta and mscale_all_dim are tuned only with YaRN")
    if type(drafts := getattr(c, "num_nextn_predict_layers", 1) or 0) is not int:
        raise ValueError("num_nextn_predict_layers must be a whole number")
    llama = replace(
        llama,
        tie_word_embeddings=c.tie_word_embeddings or whole.tie_word_embeddings,
        attention_multiplier=scale,
        experts=_experts(c),
        rotary_dim=sizes.qk_rope_head_dim,
        draft_layers=drafts,
    )
    return LatentConfig(
        **msgspec.structs.asdict(llama),
        latent=sizes,
        indexer=_indexer(c) if c.model_type in _INDEXED else None,
        interleaved=bool(getattr(c, "rope_interleave", True)),
        query_growth=float(growth),
    )


def _experts(c: Any) -> MixtureConfig:
    if sigmoid := c.model_type != "mistral4":
        for key, assumed in _ASSUMED.items():
            if (given := getattr(c, key, assumed)) != assumed:
                raise IgnoredKeyError(
                    f"{key}={given!r} is not tuned, and transformers' class ignores it; "
                    "--trust-remote-code runs a checkpoint's own class"
                )
    layers = tuple(range(c.first_k_dense_replace or 0, c.num_hidden_layers))
    if c.model_type in _INDEXED:
        layers = _layers_of(c, "mlp_layer_types", "sparse", "dense")
    return MixtureConfig(
        count=c.n_routed_experts,
        per_token=c.num_experts_per_tok or 0,
        intermediate_size=c.moe_intermediate_size,
        renormalize=bool(c.norm_topk_prob),
        layers=layers,
        sigmoid=sigmoid,
        corrected=sigmoid,
        groups=c.n_group or 1,
        kept_groups=c.topk_group or 1,
        scaling=c.routed_scaling_factor,
        shared_size=c.moe_intermediate_size * c.n_shared_experts,
    )


def _indexer(c: Any) -> IndexerSizes:
    is_glm = c.model_type == "glm_moe_dsa"
    every = range(c.num_hidden_layers)
    layers = _layers_of(c, "indexer_types", "full", "shared") if is_glm else every
    if 0 not in layers:
        raise ValueError("indexer_types must begin with a layer that has an indexer")
    if min(c.index_n_heads, c.index_topk) < 1 or c.index_head_dim < c.qk_rope_head_dim:
        raise ValueError(
            "index_n_heads and index_topk must be positive, "
            "and index_head_dim at least qk_rope_head_dim"
        )
    interleaved = bool(getattr(c, "indexer_rope_interleave", is_glm))
    return IndexerSizes(c.index_n_heads, c.index_head_dim, c.index_topk, interleaved, (*layers,))


def _layers_of(c: Any, key: str, kind: str, other: str) -> tuple[int, ...]:
    if len(kinds := getattr(c, key)) < c.num_hidden_layers:
        raise ValueError(f"{key} must have num_hidden_layers entries")
    if unknown := set(kinds) - {kind, other}:
        raise ValueError(f"{key} has {min(unknown)!r}, which is neither {kind} nor {other}")
    return tuple(index for index in range(c.num_hidden_layers) if kinds[index] == kind)
