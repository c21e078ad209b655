"""Gemma 4's config. Its layers without a window have heads of their own, and some store no KV."""

from typing import Any

from msgspec.structs import replace

from .config import ModelConfig, ModelShape, llama_part, mlp_rows
from .families import layer_windows
from .layer_caches import Attended, Borrowed, LayerCache
from .mixture import MixtureConfig


class Gemma4Layer(ModelShape, frozen=True):
    turned_pairs: int  # the first of a head. They turn as fast as they would if all did
    source: int  # the layer whose KV it reads
    matrices: tuple[str, ...]  # that give its queries, then any keys and values


class Gemma4Config(ModelConfig, frozen=True):
    layers: tuple[Gemma4Layer, ...] = ()
    per_layer_size: int = 0  # of an embedding that each layer has for itself
    pad_token: int = 0  # stands for an image's tokens in those embeddings
    logit_cap: float | None = None

    @classmethod
    def of(cls, whole: Any) -> "Gemma4Config":
        """From transformers' config, with or without towers."""
        text = whole.get_text_config()
        if text.use_bidirectional_attention == "all":
            raise ValueError("a decoder that attends both ways is not tuned")
        if text.hidden_size_per_layer_input and text.vocab_size_per_layer_input != text.vocab_size:
            raise ValueError("a vocab_size_per_layer_input other than vocab_size is not tuned")
        if not 0 <= text.num_kv_shared_layers < text.num_hidden_layers or not text.sliding_window:
            raise ValueError("Gemma 4 is tuned only with a window, and with layers that store KV")
        keys = text.to_dict() | {"hidden_act": text.hidden_activation, "mlp_bias": None}

        def llama(kind: str) -> Gemma4Config:
            rope, _ = _rope(text, kind)
            return llama_part(keys | {"rope_parameters": rope}, cls)

        return replace(
            base := llama("full_attention"),
            windowed_rope=llama("sliding_attention").rope_parameters,
            windows=layer_windows(keys),
            layers=tuple(_layer(text, base, index) for index in range(text.num_hidden_layers)),
            experts=_experts(text) if text.enable_moe_block else None,
            per_layer_size=text.hidden_size_per_layer_input or 0,
            pad_token=text.pad_token_id or 0,
            logit_cap=text.final_logit_softcapping,
            tie_word_embeddings=whole.tie_word_embeddings,
            embedding_multiplier=text.hidden_size**0.5,
            attention_multiplier=1,
            head_norms=True,
        )

    def of_layer(self, index: int) -> ModelConfig:
        layer = self.layers[index]
        return replace(self, **{name: getattr(layer, name) for name in _BY_LAYER})

    def layer_caches(self) -> tuple[LayerCache, ...]:
        return tuple(
            Attended(layer.num_key_value_heads, layer.head_dim, self.windows[index])
            if layer.source == index
            else Borrowed(layer.source)
            for index, layer in enumerate(self.layers)
        )

    def stage_starts(self) -> list[int]:
        return [] if self.per_layer_size else super().stage_starts()

    def check_ranks(self, size: int) -> None:
        for layer in self.layers:
            layer.check_ranks(size)

    def matrices(self, active: bool = False) -> dict[str, int]:
        width = self.per_layer_size * len(self.layers)
        return super().matrices(active) | {
            "model.embed_tokens_per_layer": 0 if active else self.vocab_size * width,
            "model.per_layer_model_projection": self.hidden_size * width,
        }

    def layer_rows(self, index: int, active: bool) -> dict[str, int]:
        layer = self.layers[index]
        rows = layer.attention_rows(*layer.matrices) | mlp_rows("mlp", layer.intermediate_size)
        rows |= dict.fromkeys(["per_layer_input_gate", "per_layer_projection"], self.per_layer_size)
        if m := self.experts:
            rows |= m.rows("experts", active) | {"router.proj": m.count}
        return rows


_BY_LAYER = "head_dim", "num_key_value_heads", "intermediate_size"


def _rope(text: Any, kind: str) -> tuple[dict[str, Any], float]:
    """As Llama would spell it, and the share of the pairs that turn."""
    rope = dict(text.rope_parameters.get(kind) or text.rope_parameters.get("full_attention") or {})
    if rope.get("rope_type") != "proportional":
        return rope, 1
    if not 0 <= (share := rope.pop("partial_rotary_factor", 1)) <= 1:
        raise ValueError("partial_rotary_factor must be between 0 and 1")
    return {"factor": 1} | rope | {"rope_type": "linear"}, share


def _layer(text: Any, base: ModelConfig, index: int) -> Gemma4Layer:
    own, kinds = text.per_layer_config[index], text.layer_types
    if own.head_dim % 2 or base.num_attention_heads % own.num_key_value_heads:
        raise ValueError(f"layer {index}'s heads must be of even size, and share KV heads evenly")
    source, inner, matrices = index, base.intermediate_size, ["q_proj", "k_proj", "v_proj"]
    if index not in (storing := range(text.num_hidden_layers - text.num_kv_shared_layers)):
        if kinds[index] not in kinds[: len(storing)]:
            raise ValueError(f"layer {index} shares KV, but no layer of its kind stores any")
        source = max(layer for layer in storing if kinds[layer] == kinds[index])
        inner, matrices = inner * (1 + text.use_double_wide_mlp), ["q_proj"]
    elif text.attention_k_eq_v and kinds[index] == "full_attention":
        matrices[2] = "k_proj"
    sizes = {name: getattr(base, name) for name in ModelShape.__struct_fields__}
    sizes |= zip(_BY_LAYER, (own.head_dim, own.num_key_value_heads, inner), strict=True)
    turned = int(_rope(text, kinds[index])[1] * own.head_dim // 2)
    return Gemma4Layer(**sizes, turned_pairs=turned, source=source, matrices=tuple(matrices))


def _experts(text: Any) -> MixtureConfig:
    return MixtureConfig(
        count=text.num_experts or 0,
        per_token=text.top_k_experts or 0,
        intermediate_size=text.moe_intermediate_size or 0,
        renormalize=True,
        layers=tuple(range(text.num_hidden_layers)),
    )
