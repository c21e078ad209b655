"""Finding a model's files, in a folder or on the Hugging Face hub."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..common.errors import StartupError

_SMALL_FILES = [
    "*config.json",
    "tokenizer*",
    "*.jinja",
    "*tokens*.json",
    "vocab.json",
    "merges.txt",
]
_WEIGHT_FILES = ["model*.safetensors", "model.safetensors.index.json"]


def find_model(model: str, revision: str | None = None, *, weights: bool) -> Path:
    """The folder of `model`, downloaded if it is a hub name. A full cache needs no network."""
    patterns = _SMALL_FILES + _WEIGHT_FILES * weights
    return _find(model, revision, patterns, lambda folder: _is_complete(folder, weights))


def find_config(model: str, revision: str | None = None) -> Path:
    """A folder with the config.json of `model`. Nothing else is downloaded."""
    return _find(model, revision, ["config.json"], lambda folder: (folder / "config.json").exists())


def _find(
    model: str, revision: str | None, patterns: list[str], is_complete: Callable[[Path], bool]
) -> Path:
    folder = os.path.expanduser(model)  # pathlib would raise for a user or a folder out of reach
    if os.path.isdir(folder):
        return Path(folder)
    if os.path.exists(folder) or model.startswith(("/", ".", "~")):
        raise StartupError(f"model folder {model} does not exist or is not a readable folder")

    from huggingface_hub import snapshot_download

    def snapshot(offline: bool) -> Path:
        found = snapshot_download(
            model, revision=revision, allow_patterns=patterns, local_files_only=offline
        )
        return Path(str(found))

    try:
        cached = snapshot(offline=True)
        if is_complete(cached):
            return cached
    except (OSError, ValueError, StartupError):
        pass
    try:
        return snapshot(offline=False)
    except Exception as error:  # the hub client raises errors of several HTTP libraries
        reason = next((line for line in str(error).splitlines() if line), type(error).__name__)
        raise StartupError(
            f"{model} is not a folder, and the hub did not give it: {reason}"
        ) from None


def _is_complete(folder: Path, weights: bool) -> bool:
    needed = [folder / name for name in ("config.json", "tokenizer.json", "tokenizer_config.json")]
    return all(path.exists() for path in needed + (weight_files(folder) if weights else []))


def weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if (single := folder / "model.safetensors").exists():
        return [single]
    if not index.exists():
        raise StartupError(f"{folder} has no model.safetensors and no {index.name}")
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise StartupError(f"{index} has no weight_map")
    paths = sorted({folder / str(name) for name in shards.values()})
    for path in paths:
        if not path.exists():
            raise StartupError(f"{path} is missing; {index.name} lists it")
    return paths


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())  # from bytes, a BOM and UTF-16 are recognised
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return value
