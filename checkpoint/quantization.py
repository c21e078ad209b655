"""How a checkpoint's matrices are quantised, or are to be."""

import json
import re
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal, cast, get_args

from msgspec import ValidationError

from ..common.errors import StartupError
from .files import read_json
from .methods import METHODS, Keys
from .schemes import Quantization, Scheme

Rounding = Literal["fp8", "int8", "int4"]  # what a 16-bit checkpoint can become as it loads
FormatName = Literal[  # vLLM's, for a checkpoint's own format
    "awq",
    "awq_marlin",
    "compressed-tensors",
    "fbgemm_fp8",
    "gptq",
    "gptq_marlin",
    "modelopt",
    "modelopt_fp4",
    "modelopt_mixed",
    "moe_wna16",
    "mxfp4",
]
QuantizationName = Literal[Rounding, FormatName]

MODELOPT_FILE = "hf_quant_config.json"
CONFIG_KEYS = "quantization_config", "compression_config", "quantization"
ROUNDED: dict[Rounding, Scheme] = {
    "fp8": Scheme("fp8"),
    "int8": Scheme("int8", 32, scales="half"),
    "int4": Scheme("int4", 32, scales="half"),
}
_METHODS_MEANT = {
    "awq_marlin": ["awq"],
    "fbgemm_fp8": ["fp8"],
    **{name: ["gptq", "gptq_v2"] for name in ("gptq", "gptq_marlin")},
    **{name: ["modelopt"] for name in ("modelopt_fp4", "modelopt_mixed")},
    "moe_wna16": ["awq", "gptq", "gptq_v2"],
}


def read_quantization(folder: Path, raw: Keys) -> Quantization | None:
    """`raw` is config.json. A scheme that batonkv lacks is refused by name."""
    holders = [keys for keys in (raw, raw.get("text_config")) if isinstance(keys, dict)]
    found = [(key, keys[key]) for key in CONFIG_KEYS for keys in holders if keys.get(key)]
    if found:
        place, keys = f"{folder / 'config.json'}: {found[0][0]}", found[0][1]
    elif (path := folder / MODELOPT_FILE).exists():
        place, keys = str(path), read_json(path) | {"quant_method": "modelopt"}
    else:
        return None
    try:
        quantization = _parsed(keys)
    except (ValueError, ValidationError, re.error) as error:
        raise StartupError(f"{place}: {error}") from None
    digest = sha256(json.dumps(keys, sort_keys=True).encode()).hexdigest()
    return replace(quantization, digest=digest)


def _parsed(keys: Any) -> Quantization:
    if not isinstance(keys, dict):
        raise ValueError("it must be an object")
    named = keys.get("quant_method") or ("modelopt" if "quant_algo" in keys else None)
    method = re.sub("^(modelopt)_.*", r"\1", str(named).lower())
    if method not in METHODS:
        raise ValueError(f"quant_method {named!r} is not supported, only {', '.join(METHODS)}")
    try:
        return METHODS[method](keys | {"quant_method": method})
    except (ValueError, ValidationError) as error:
        raise ValueError(f"{method}: {error}") from None


def resolve_rounding(
    requested: QuantizationName | None, stored: Quantization | None
) -> Rounding | None:
    """What `--quantization` leaves to do. It may also just name what the checkpoint is."""
    if not requested:
        return None
    if not stored or not stored.schemes:
        if requested in get_args(Rounding):
            return cast(Rounding, requested)
    elif all(requested in (scheme.element, str(scheme)) for scheme in stored.schemes):
        return None
    if not stored:
        raise StartupError(
            f"--quantization {requested}: the checkpoint is not quantised; "
            "fp8, int8 and int4 round one as it loads"
        )
    if stored.method not in _METHODS_MEANT.get(requested, [requested]):
        raise StartupError(f"--quantization {requested}: the checkpoint is {stored}; leave it out")
    return None


def nearest_rounding(stored: Quantization) -> Rounding | None:
    """For made-up weights that take about as much memory as the checkpoint's."""
    element = next((scheme.element for scheme in stored.schemes), None)
    return "int4" if element == "fp4" else element


def schemes_of(stored: Quantization | None, rounding: Rounding | None) -> list[Scheme]:
    return [ROUNDED[rounding]] if rounding else stored.schemes if stored else []


def without_quantization(raw: Keys) -> Keys:
    return {key: value for key, value in raw.items() if key not in CONFIG_KEYS}
