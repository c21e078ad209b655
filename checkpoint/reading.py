"""Reading config.json for the first tier that can serve it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import msgspec

from ..common.errors import StartupError
from .config import ModelConfig, parse_config
from .families import FAMILIES, architectures
from .general import GeneralConfig, own_class, read_general, transformers_config
from .hybrid import HYBRID_CONFIGS
from .lineages import LINEAGE_CONFIGS
from .rope import NotTunedError

LINEAGES: dict[str, Callable[[Any], ModelConfig]] = {**LINEAGE_CONFIGS, **HYBRID_CONFIGS}


@dataclass(frozen=True)
class ConfigOptions:
    model_impl: Literal["auto", "batonkv", "transformers"] = "auto"
    trust_remote_code: bool = False
    hf_overrides: dict[str, Any] = field(default_factory=dict)
    language_model_only: bool = False

    def overridden(self, raw: dict[str, Any]) -> dict[str, Any]:
        """A key replaces config.json's, except that a nested config is changed key by key."""
        nested = {
            key: raw[key] | value
            for key, value in self.hf_overrides.items()
            if key.endswith("_config")
            and isinstance(value, dict)
            and isinstance(raw.get(key), dict)
        }
        return raw | self.hf_overrides | nested


def with_own_model_type(raw: dict[str, Any]) -> dict[str, Any]:
    """A lineage is read by its own class, as on the general tier.

    Early copies of MiniMax-M2 have the type of another model, whose class drops their `rotary_dim`.
    """
    named = raw.get("architectures")
    if not any(named == [name] for name in LINEAGES):
        return raw
    import transformers

    stem, classes = architectures(raw)[0].partition("For")[0], transformers.CONFIG_MAPPING
    given = str(raw.get("model_type"))
    if given not in classes or classes[given].__name__.startswith(stem):
        return raw
    own = getattr(transformers, f"{stem}Config", None)
    return raw | {"model_type": own.model_type} if own else raw


def read_config(
    folder: Path, raw: dict[str, Any], options: ConfigOptions
) -> ModelConfig | GeneralConfig:
    try:
        return _read(folder, raw, options)
    except (msgspec.ValidationError, ValueError, TypeError) as error:
        raise StartupError(f"{folder / 'config.json'}: {error}") from None


def _read(folder: Path, raw: dict[str, Any], options: ConfigOptions) -> ModelConfig | GeneralConfig:
    why_not_tuned = ""
    is_family = architectures(raw)[0] in FAMILIES
    # Elsewhere it is a leftover from before transformers had the class. Here it is a variant.
    if is_family and own_class(raw) and not options.trust_remote_code:
        raise ValueError("auto_map names the checkpoint's own code; it needs --trust-remote-code")
    if options.model_impl == "transformers":
        why_not_tuned = "--model-impl transformers"
    elif is_family and not own_class(raw):
        try:
            return parse_config(raw)
        except NotTunedError as error:
            why_not_tuned = str(error)
    is_tuned = not why_not_tuned and _is_tuned_lineage(raw)
    return read_general(folder, raw, options.trust_remote_code, is_tuned, why_not_tuned)


def _is_tuned_lineage(raw: dict[str, Any]) -> bool:
    try:
        configure = LINEAGES.get(architectures(raw)[0])
        return bool(configure and configure(transformers_config(raw)))
    except ValueError:
        return False
