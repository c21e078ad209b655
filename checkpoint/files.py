"""Finding a model's files, in a folder, in a bucket or on the Hugging Face hub."""

import glob
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..common.errors import StartupError
from .bucket import SCHEMES, BucketFolder
from .hub import HubRepo

TOKENIZER_FILES = [
    "*config.json",
    "tokenizer*",
    "*.jinja",
    "chat_template.json",
    "*tokens*.json",
    "vocab.json",
    "merges.txt",
]
# What transformers builds a tokenizer from, where there is no tokenizer.json.
VOCABULARY_FILES = ["*.model", "*.spm", "*.tiktoken", "*vocab*", "*.codes", "tekken.json"]
# In the order of preference, which is also transformers'.
_WEIGHT_FILES = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
]


class ModelFiles:
    """A folder, a bucket or a hub name. Each method downloads one part and returns the folder."""

    def __init__(
        self, name: str, revision: str | None = None, download_dir: str | None = None
    ) -> None:
        # pathlib would raise for a user or a folder out of reach.
        self._folder = os.path.expanduser(name)
        self._repo: HubRepo | BucketFolder | None = None
        if name.startswith(SCHEMES):
            self._repo = BucketFolder(name, revision, download_dir)
            return
        if os.path.isdir(self._folder):
            return
        if os.path.exists(self._folder) or name.startswith(("/", ".", "~")):
            raise StartupError(f"{name} does not exist or is not a readable folder")
        self._repo = HubRepo(name, revision, download_dir or None)

    def fetch(self, *patterns: str) -> Path:
        return self._repo.fetch(list(patterns)) if self._repo else Path(self._folder)

    def first_of(self, names: Iterable[str]) -> Path | None:
        """The later ones are not downloaded."""
        return next(filter(Path.exists, (self.fetch(name) / name for name in names)), None)

    def tokenizer(self) -> Path:
        folder = self.fetch(*TOKENIZER_FILES)
        return folder if (folder / "tokenizer.json").exists() else self.fetch(*VOCABULARY_FILES)

    def weights(self, *, only_safetensors: bool = False) -> Path:
        path = self.first_of(n for n in _WEIGHT_FILES if "safetensors" in n or not only_safetensors)
        if only_safetensors and not path:
            raise StartupError(f"--load-format safetensors: {self._folder} has none")
        shards = _shard_names(path) if path and path.suffix == ".json" else []
        return self.fetch("config.json", *map(glob.escape, shards))


def find_model(model: str, revision: str | None = None, *, weights: bool) -> Path:
    """The folder of `model`, downloaded if it is a hub name."""
    files = ModelFiles(model, revision)
    folder = files.tokenizer()
    return files.weights() if weights else folder


def weight_files(folder: Path) -> list[Path]:
    first = next((folder / name for name in _WEIGHT_FILES if (folder / name).exists()), None)
    if first is None:
        raise StartupError(f"{folder} has no weights: none of {', '.join(_WEIGHT_FILES)}")
    if first.suffix != ".json":
        return [first]
    paths = [folder / name for name in _shard_names(first)]
    for path in paths:
        if not path.exists():
            raise StartupError(f"{path} is missing; {first.name} lists it")
    return paths


def _shard_names(index: Path) -> list[str]:
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise StartupError(f"{index} has no weight_map")
    return sorted(set(map(str, shards.values())))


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
