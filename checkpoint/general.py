"""A checkpoint outside the families that batonkv reads itself. transformers' classes read it."""

import json
from hashlib import sha256
from pathlib import Path
from typing import Any

import msgspec

from .families import Keys, architectures
from .rope import Size

# What remote code calls them. transformers' own classes know their aliases.
_VOCAB_KEYS = "padded_vocab_size", "vocab_size"
_LENGTH_KEYS = "max_position_embeddings", "n_positions", "max_seq_len", "seq_length"
_USUAL_LENGTH = 2048
_NOTES = "transformers_version", "_name_or_path", "dtype", "torch_dtype"
_OTHER_NAMES = {"kimi_k2": "deepseek_v3"}  # of model types
_OVERFLOW_FLOAT16 = "gemma2", "gemma3", "gemma4", "glm4"  # the beginnings of their model types


class GeneralConfig(msgspec.Struct, frozen=True):
    """What a router needs. A node learns the rest from a run of the model's class."""

    vocab_size: Size
    max_position_embeddings: Size
    overflows_float16: bool
    digest: str  # of the config and of the checkpoint's own code
    own_code: bool  # it runs the checkpoint's class, not transformers'
    why_not_tuned: str = ""  # if that is known before the registry is asked


def read_general(
    folder: Path, raw: Keys, trusted: bool, is_tuned: bool, why_not_tuned: str
) -> GeneralConfig:
    """Runs none of the checkpoint's code. A `ValueError` names what is refused."""
    import transformers

    for key in "text_config", "rope_parameters", "rope_scaling":
        _object(raw, key)
    name, has_code = architectures(raw)[0], own_class(raw) is not None
    has_class = name in dir(transformers) and _model_type(raw) in transformers.CONFIG_MAPPING
    native = is_tuned or has_class  # transformers spells the name of Kimi K2.5 otherwise
    if has_code and not native and not trusted:
        raise ValueError(f"{name} is the checkpoint's own code, and needs --trust-remote-code")
    if not has_code and not native:
        raise ValueError(
            f"transformers {transformers.__version__} has no architecture {name} "
            f"with model_type {raw.get('model_type')!r}"
        )
    # A tuned lineage's recipes pass the flag for its tokenizer, or for code older than the class.
    own_code = has_code and trusted and not is_tuned
    keys = raw | _object(raw, "text_config") if own_code else _text_keys(raw)
    if keys.get("is_encoder_decoder") or raw.get("is_encoder_decoder"):
        raise ValueError(f"{name} is an encoder-decoder; only decoders are served")
    fields = {
        "vocab_size": next(filter(None, map(keys.get, _VOCAB_KEYS)), None),
        "max_position_embeddings": _context_length(keys),
        "overflows_float16": str(raw.get("model_type")).startswith(_OVERFLOW_FLOAT16),
        "digest": _digest(raw, sorted(folder.glob("*.py")) if own_code else []),
        "own_code": own_code,
        "why_not_tuned": why_not_tuned or ("it has its own code" if own_code else ""),
    }
    return msgspec.convert(fields, GeneralConfig)


def own_class(raw: Keys) -> str | None:
    """Where the checkpoint's own model class is, as `module.Class`."""
    classes = raw.get("auto_map")
    return classes.get("AutoModelForCausalLM") if isinstance(classes, dict) else None


def transformers_config(raw: Keys) -> Any:
    from transformers import CONFIG_MAPPING

    try:
        model_type = _model_type(raw)
        return CONFIG_MAPPING[model_type].from_dict(decoded(raw) | {"model_type": model_type})
    except Exception as error:  # its validators raise errors of several libraries
        raise ValueError(f"transformers refuses it: {' '.join(str(error).split())}") from None


def decoded(raw: Keys) -> Any:
    """A copy, with infinities in place of what transformers writes for them."""
    return json.loads(
        json.dumps(raw), object_hook=lambda d: float(d["__float__"]) if "__float__" in d else d
    )


def _model_type(raw: Keys) -> str:
    given = str(raw.get("model_type"))
    return _OTHER_NAMES.get(given, given)


def _object(keys: Keys, name: str) -> Keys:
    if not isinstance(value := keys.get(name) or {}, dict):
        raise ValueError(f"{name} must be an object")
    return value


def _text_keys(raw: Keys) -> Keys:
    """With the class's defaults, and of the text model if it has a wrapper."""
    config = transformers_config(raw)
    text = config if config.is_encoder_decoder else config.get_text_config(decoder=True)
    keys: Keys = text.to_dict()
    return keys | {alias: keys.get(key) for alias, key in text.attribute_map.items()}


def _context_length(keys: Keys) -> Any:
    length = next(filter(None, map(keys.get, _LENGTH_KEYS)), _USUAL_LENGTH)
    rope = _object(keys, "rope_parameters") or _object(keys, "rope_scaling")
    kind, original = rope.get("rope_type"), rope.get("original_max_position_embeddings")
    if kind == "longrope":  # past it, every position turns otherwise, and stored keys are wrong
        return min(length, original or keys.get("original_max_position_embeddings") or length)
    if kind == "yarn" and original:  # people add it to a config, and leave the old length there
        return max(length, int((rope.get("factor") or 0) * original))
    return length


def _digest(raw: Keys, code: list[Path]) -> str:
    maths = {key: value for key, value in raw.items() if key not in _NOTES}
    digest = sha256(json.dumps(maths, sort_keys=True).encode())
    for path in code:
        digest.update(b"".join(path.read_bytes().splitlines()))
    return digest.hexdigest()
