"""Reading config.json for the first tier that can serve it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import msgspec

from ..common.errors import StartupError
from .config import ModelConfig, parse_config


@dataclass(frozen=True)
class ConfigOptions:
    model_impl: Literal["auto", "batonkv", "transformers"] = "auto"
    trust_remote_code: bool = False
    hf_overrides: dict[str, Any] = field(default_factory=dict)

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


def read_config(folder: Path, raw: dict[str, Any], options: ConfigOptions) -> ModelConfig:
    try:
        return parse_config(raw)
    except (msgspec.ValidationError, ValueError, TypeError) as error:
        raise StartupError(f"{folder / 'config.json'}: {error}") from None
