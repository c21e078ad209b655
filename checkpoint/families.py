"""The families of models, each as what it adds to Llama; and what no family may ask for."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .quantization import without_quantization
from .rope import NotTunedError, Rope, YarnRope, parse_rope

Keys = dict[str, Any]

_SHARED_KEYS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "max_position_embeddings"),
    *("rms_norm_eps", "hidden_act", "tie_word_embeddings"),
)
_ROPE_KEYS = "rope_theta", "rope_scaling", "rope_parameters", "original_max_position_embeddings"
# Checkpoints carry all sorts of notes, so an unread key is refused only if it sounds like maths.
_MATHS = re.compile(
    "rope|rotary|alibi|position|attn|attention|window|layer_types|per_layer|norm|bias|activation"
    "|softcap|clip|scal|multiplier|expert|moe|quant|compression|parallel_|residual"
)
_HARMLESS = re.compile(
    "^_|dropout|pdrop|implementation|flash_att|initializer|^(max_window_layers|output_attentions)$"
)
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh"}


@dataclass(frozen=True)
class Family:
    # The keys that it reads besides the shared ones, with what a checkpoint means by omitting one.
    options: Keys
    # From those to the fields of `ModelConfig` that have another name, or no key at all.
    fields: Callable[[Keys], Keys] = lambda keys: {}
    rope_theta: float = 10_000
    shared: Keys = field(default_factory=dict)  # likewise, for shared keys that it may omit


def _windows(keys: Keys, slides: Callable[[int], bool]) -> Keys:
    """Each layer's window, by `layer_types` if the checkpoint lists them."""
    layers, kinds = keys["num_hidden_layers"], keys.get("layer_types")
    kinds = kinds or ["sliding_attention" if slides(i) else "full_attention" for i in range(layers)]
    if unknown := set(kinds) - {"sliding_attention", "full_attention"}:
        raise ValueError(f"layer_types has {unknown.pop()!r}, which is not supported")
    if len(kinds) != layers:
        raise ValueError("layer_types must have num_hidden_layers entries")
    window = keys["sliding_window"] if keys.get("use_sliding_window", True) else None
    return {"windows": [window if kind == "sliding_attention" else None for kind in kinds]}


def layer_windows(keys: Keys) -> tuple[int | None, ...]:
    """From a config that lists `layer_types`."""
    windows = tuple(_windows(keys, lambda layer: False)["windows"])
    if any(window is not None and window < 1 for window in windows):
        raise ValueError("sliding_window must be a positive number")
    return windows


def _llama(keys: Keys) -> Keys:
    return {"qkv_bias": keys["attention_bias"], "attention_out_bias": keys["attention_bias"]}


def _mistral(keys: Keys) -> Keys:
    return _windows(keys, lambda layer: True)


def _qwen2(keys: Keys) -> Keys:
    return _windows(keys, lambda layer: layer >= keys["max_window_layers"]) | {"qkv_bias": True}


def _qwen3(keys: Keys) -> Keys:
    return _qwen2(keys) | _llama(keys) | {"head_norms": True}


def _gemma3(keys: Keys) -> Keys:
    by_kind = keys.get("rope_parameters") or {}
    if set(by_kind) - {"full_attention", "sliding_attention"}:
        raise ValueError("rope_parameters must be given for full_attention and sliding_attention")
    if keys["sliding_window"] is None:  # the model tells its layers' rotary bases apart by it
        raise ValueError("sliding_window must be a positive number")
    full = (by_kind.get("full_attention") or {}) | (keys.get("rope_scaling") or {})
    sliding, trained = by_kind.get("sliding_attention") or {}, keys["max_position_embeddings"]
    return {
        **_llama(keys),
        **_windows(keys, lambda layer: (layer + 1) % keys["sliding_window_pattern"] > 0),
        "rope_parameters": parse_rope(full, keys["rope_theta"], trained),
        "windowed_rope": parse_rope(sliding, keys["rope_local_base_freq"], trained),
        "hidden_act": keys["hidden_activation"],
        "attention_multiplier": keys["query_pre_attn_scalar"] ** -0.5,
        "embedding_multiplier": keys["hidden_size"] ** 0.5,
        "head_norms": True,
        "output_norms": True,
        "norm_offset": 1,
        "overflows_float16": True,
    }


def _mixtral(keys: Keys) -> Keys:
    experts = {
        "count": keys["num_local_experts"],
        "per_token": keys["num_experts_per_tok"],
        "intermediate_size": keys["intermediate_size"],
        "renormalize": True,
        "layers": list(range(keys["num_hidden_layers"])),
    }
    return _mistral(keys) | {"experts": experts}


def _qwen3_moe(keys: Keys) -> Keys:
    step, dense = keys["decoder_sparse_step"], keys["mlp_only_layers"] or []
    experts = {
        "count": keys["num_local_experts"] or keys["num_experts"],  # transformers writes either
        "per_token": keys["num_experts_per_tok"],
        "intermediate_size": keys["moe_intermediate_size"],
        "renormalize": keys["norm_topk_prob"],
        "layers": [i for i in range(step - 1, keys["num_hidden_layers"], step) if i not in dense],
    }
    return _mistral(keys) | _llama(keys) | {"head_norms": True, "experts": experts}


_BIASES = {"attention_bias": False, "mlp_bias": False}
_OPTIONAL_WINDOW = {"use_sliding_window": False, "sliding_window": 4096}
_QWEN_WINDOWS = _OPTIONAL_WINDOW | {"max_window_layers": 28, "layer_types": None}
_MULTIPLIERS = "embedding_multiplier", "attention_multiplier", "residual_multiplier"
_GEMMA3 = Family(
    options={
        "attention_bias": False,
        "hidden_activation": "gelu_pytorch_tanh",
        "query_pre_attn_scalar": 256,
        "rope_local_base_freq": 10_000,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "layer_types": None,
    },
    fields=_gemma3,
    rope_theta=1_000_000,
    # The checkpoints with a vision tower list only what differs from these.
    shared={
        "vocab_size": 262_208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": True,
    },
)

FAMILIES = {
    "LlamaForCausalLM": Family(_BIASES, _llama),
    "MistralForCausalLM": Family({"sliding_window": 4096, "layer_types": None}, _mistral),
    # Some checkpoints spell out what their family always has: attention_bias, use_qk_norm.
    "Qwen2ForCausalLM": Family(_QWEN_WINDOWS | {"attention_bias": True}, _qwen2),
    "Qwen3ForCausalLM": Family(
        _QWEN_WINDOWS | {"attention_bias": False}, _qwen3, shared={"head_dim": 128}
    ),
    "GraniteForCausalLM": Family(
        _BIASES | dict.fromkeys((*_MULTIPLIERS, "logits_scaling"), 1), _llama
    ),
    "Gemma3ForCausalLM": _GEMMA3,
    "Gemma3ForConditionalGeneration": _GEMMA3,
    "MixtralForCausalLM": Family(
        {"sliding_window": None, "num_local_experts": 8, "num_experts_per_tok": 2},
        _mixtral,
        rope_theta=1_000_000,
    ),
    "Qwen3MoeForCausalLM": Family(
        _OPTIONAL_WINDOW
        | {
            "attention_bias": False,
            "use_qk_norm": True,
            "num_experts": 128,
            "num_local_experts": None,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
            "norm_topk_prob": False,
            "decoder_sparse_step": 1,
            "mlp_only_layers": None,
        },
        _qwen3_moe,
    ),
}


def model_fields(raw: Keys) -> Keys:
    """The fields of `ModelConfig` that config.json means. A `ValueError` names what is refused."""
    family = FAMILIES[architectures(raw)[0]]
    if isinstance(text := raw.get("text_config"), dict):
        raw = raw | text
    # Null stands for absent, except that it turns a window off.
    given = {k: v for k, v in raw.items() if v is not None or k == "sliding_window"}
    _refuse_unread_maths(without_quantization(given), family)
    implied = {"hidden_act": "silu", "tie_word_embeddings": False, "rope_theta": family.rope_theta}
    keys: Keys = implied | family.shared | family.options | given
    for name in "hidden_size", "num_attention_heads", "num_hidden_layers":
        if type(keys.get(name)) is not int or keys[name] <= 0:
            raise ValueError(f"{name} must be a positive whole number")
    _refuse_wrong_types(keys, family.options)
    keys.setdefault("num_key_value_heads", keys["num_attention_heads"])
    keys.setdefault("head_dim", keys["hidden_size"] // keys["num_attention_heads"])
    if missing := [name for name in _SHARED_KEYS if name not in keys]:
        raise ValueError(f"{missing[0]} is missing")

    fields = {name: keys[name] for name in (*_SHARED_KEYS, *family.options)} | family.fields(keys)
    if not (activation := _ACTIVATIONS.get(str(fields["hidden_act"]))):
        raise NotTunedError(f"hidden_act {fields['hidden_act']!r} is not tuned")
    trained = keys["max_position_embeddings"]
    rope = fields.get("rope_parameters") or _rope(keys)
    if isinstance(rope, YarnRope):  # people add it to a config, and leave the old length there
        trained = max(trained, int(rope.factor * rope.original_max_position_embeddings))
    return fields | {
        "hidden_act": activation,
        "rope_parameters": rope,
        "max_position_embeddings": trained,
    }


def _rope(keys: Keys) -> Rope:
    saved, theta = keys.get("rope_parameters", {}), keys["rope_theta"]
    if isinstance(saved, dict):  # a `rope_scaling` added by hand stretches the trained base
        theta = saved.get("rope_theta") or theta
    original = keys.get("original_max_position_embeddings")
    trained = original or keys["max_position_embeddings"]
    rope = parse_rope(keys.get("rope_scaling") or saved, theta, trained)
    if original and getattr(rope, "original_max_position_embeddings", original) != original:
        raise ValueError("original_max_position_embeddings is given twice, with different values")
    return rope


def architectures(raw: Keys) -> list[str]:
    """Those that the config names, a family of this table first."""
    if not (named := raw.get("architectures")):
        raise ValueError("architectures: none named")
    names = map(str, named if isinstance(named, list) else [named])
    return sorted(names, key=lambda name: name not in FAMILIES)


def only_llama(keys: Keys) -> Keys:
    known = {name: keys.get(name) for name in (*_SHARED_KEYS, *_ROPE_KEYS, *_BIASES)}
    return known | {"architectures": ["LlamaForCausalLM"]}


def _refuse_unread_maths(given: Keys, family: Family) -> None:
    if given.get("is_causal") is False:
        raise ValueError("is_causal=false is not supported")
    for name in sorted(given.keys() - {*_SHARED_KEYS, *_ROPE_KEYS, *family.options}):
        value = given[name]
        neutral = value == 1 if re.search("(factor|multiplier|scaling)$", name) else not value
        if _MATHS.search(name) and not _HARMLESS.search(name) and not neutral:
            raise ValueError(f"{name}={value!r} would change the maths, and is not supported")


def _refuse_wrong_types(keys: Keys, options: Keys) -> None:
    """Families do sums with their options before `ModelConfig` has checked anything."""
    for name, default in options.items():
        value = keys[name]
        if type(default) is int and value is not None:
            lowest = 0 if name == "max_window_layers" else 1e-9
            if type(value) not in (int, float) or value < lowest:
                raise ValueError(f"{name} must be a positive number, not {value!r}")
        elif type(default) is bool and type(value) is not bool:
            raise ValueError(f"{name} must be true or false, not {value!r}")
