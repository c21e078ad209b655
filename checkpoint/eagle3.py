"""The config of an EAGLE-3 head, in its authors' form or in that of the speculators library."""

from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from ..common.errors import StartupError
from .config import ModelConfig, ModelShape, llama_part
from .files import read_json
from .rope import Size

_TAPS = "eagle_aux_hidden_state_layer_ids"


class _Options(msgspec.Struct):
    draft_vocab_size: Size | None = None
    target_hidden_size: Size | None = None
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False


class Eagle3Config(ModelConfig, frozen=True):
    draft_vocab_size: int = 0  # it scores only the commonest tokens
    taps: tuple[int, ...] = ()  # the served model's layers whose inputs it reads
    norm_before_residual: bool = False
    norm_before_fc: bool = False  # one norm over all the taps
    fc_norm: bool = False  # one for each
    norm_output: bool = False  # a draft hands its state on after the last norm


def is_eagle3(raw: dict[str, Any]) -> bool:
    return "draft_vocab_size" in raw or "eagle3" in str(raw.get("architectures")).lower()


def read_eagle3(folder: Path, served: ModelShape) -> Eagle3Config:
    raw = read_json(path := folder / "config.json")
    try:
        return _parsed({key: value for key, value in raw.items() if value is not None}, served)
    except (msgspec.ValidationError, ValueError, TypeError) as error:
        raise StartupError(f"{path}: {error}") from None


def _parsed(raw: dict[str, Any], served: ModelShape) -> Eagle3Config:
    if (kind := raw.get("speculators_model_type", "eagle3")) != "eagle3":
        raise ValueError(f"speculators_model_type is {kind!r}, and only eagle3 is supported")
    layer, nested = (
        msgspec.convert(raw.get(key, absent), dict[str, Any])
        for key, absent in (("transformer_layer_config", raw), ("eagle_config", {}))
    )
    implied = {"norm_before_residual": "transformer_layer_config" in raw}
    options = msgspec.convert(implied | nested | raw, _Options)
    config = llama_part(layer, Eagle3Config)
    if config.num_hidden_layers != 1 or nested.get("use_aux_hidden_state") is False:
        raise ValueError("an EAGLE-3 head has one layer, and reads several of the served model's")
    if raw.get("parallel_drafting") or layer.get("kv_lora_rank"):
        raise ValueError("heads with parallel_drafting or latent attention are not supported")
    if (width := options.target_hidden_size or config.hidden_size) != served.hidden_size:
        raise ValueError(
            f"the head is for a model whose hidden_size is {width}, not {served.hidden_size}"
        )
    return replace(
        config,
        draft_vocab_size=options.draft_vocab_size or config.vocab_size,
        taps=_taps(raw, nested, served.num_hidden_layers),
        norm_before_residual=options.norm_before_residual,
        norm_before_fc=options.norm_before_fc,
        fc_norm=options.fc_norm,
        norm_output=options.norm_output,
    )


def _taps(raw: dict[str, Any], nested: dict[str, Any], layers: int) -> tuple[int, ...]:
    """The trainers that write `eagle_config` name a layer for its output."""
    inputs, outputs = (msgspec.convert(keys.get(_TAPS) or [], list[int]) for keys in (raw, nested))
    taps = sorted(inputs or [layer + 1 for layer in outputs] or [2, layers // 2, layers - 3])
    if len(set(taps)) < len(taps) or not 0 <= taps[0] <= taps[-1] < layers:
        raise ValueError(f"the head reads the layers {taps}, but the served model has {layers}")
    return tuple(taps)
