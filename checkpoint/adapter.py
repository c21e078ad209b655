"""A LoRA adapter as PEFT saves it. The router reads these too, so nothing here needs torch."""

import hashlib
import math
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from ..common.errors import StartupError
from .files import ModelFiles, read_json
from .rope import Size

_T = TypeVar("_T")

CONFIG_FILE = "adapter_config.json"
WEIGHT_FILES = "adapter_model.safetensors", "adapter_model.bin"  # PEFT wrote the second until 0.7

# What these decide is either over once training is, or shows in the names of the tensors.
_SETTLED_OPTIONS = {
    *("auto_mapping", "base_model_name_or_path", "revision", "task_type", "peft_version"),
    *("inference_mode", "lora_dropout", "runtime_config", "eva_config", "ensure_weight_tying"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    "modules_to_save",
    "fan_in_fan_out",  # how the base model stores a matrix; A and B are stored as ever
    *("megatron_core", "qalora_group_size"),  # read only if another option is on
}
# The other ways to start an adapter also change the base model's weights.
_PLAIN_VALUES: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}


class LoraConfig(msgspec.Struct, frozen=True):
    """Field names are adapter_config.json's own."""

    r: Size
    lora_alpha: float
    use_rslora: bool = False
    rank_pattern: dict[str, Size] = {}
    alpha_pattern: dict[str, float] = {}

    def __post_init__(self) -> None:
        for pattern in *self.rank_pattern, *self.alpha_pattern:
            try:
                re.compile(pattern)
            except re.error:
                raise ValueError(f"{pattern!r} is not a regular expression") from None

    def rank(self, module: str) -> int:
        return _first_match(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        rank, alpha = self.rank(module), _first_match(self.alpha_pattern, module, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def _first_match(patterns: dict[str, _T], module: str, otherwise: _T) -> _T:
    matching = (v for key, v in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module))
    return next(matching, otherwise)


class AdapterChangedError(StartupError):
    """Its files are gone, or are no longer those that had its digest."""


@dataclass(frozen=True)
class Adapter:
    weights: Path
    size: int  # of that file, in bytes
    config: LoraConfig
    digest: str  # of all that decides its maths, and so not of its name or place

    @classmethod
    def open(
        cls, place: str | Path, download_dir: str | None = None, digest: str = ""
    ) -> "Adapter":
        """A folder, or a name on the hub. A `digest` is taken on trust, until `read`."""
        files = ModelFiles(str(place), download_dir=download_dir)
        config_path = files.fetch(CONFIG_FILE) / CONFIG_FILE
        raw = {key: value for key, value in read_json(config_path).items() if value is not None}
        try:
            _refuse_other_options(raw)
            config = msgspec.convert(raw, LoraConfig)
        except (msgspec.ValidationError, ValueError) as error:
            raise StartupError(f"{config_path}: {error}") from None
        if not (weights := files.first_of(WEIGHT_FILES)):
            raise StartupError(f"{place} has neither {' nor '.join(WEIGHT_FILES)}")
        try:
            with weights.open("rb") as file:
                size = os.fstat(file.fileno()).st_size
                digest = digest or _digest(hashlib.file_digest(file, "sha256"), config)
        except OSError as error:
            raise StartupError(f"cannot read {weights}: {error.strerror}") from None
        return cls(weights, size, config, digest)

    def read(self) -> bytes:
        """Its weights. Other weights would put their KV in the cache under this one's digest."""
        try:
            with self.weights.open("rb") as file:
                data = file.read(self.size)
        except OSError as error:
            raise AdapterChangedError(f"cannot read {self.weights}: {error.strerror}") from None
        if _digest(hashlib.sha256(data), self.config) != self.digest:
            raise AdapterChangedError(f"{self.weights} has changed since it was opened")
        return data


def _digest(of_weights: "hashlib._Hash", config: LoraConfig) -> str:
    of_weights.update(msgspec.json.encode(config))
    return of_weights.hexdigest()[:32]


def _refuse_other_options(raw: dict[str, Any]) -> None:
    for name, value in raw.items():
        known = name in _SETTLED_OPTIONS or name in LoraConfig.__struct_fields__
        if value and not known and value not in _PLAIN_VALUES.get(name, ()):
            raise ValueError(f"the adapter option {name}={value!r} is not supported")


def open_adapters(
    modules: Iterable[str], taken: Iterable[str] = (), download_dir: str | None = None
) -> dict[str, Adapter]:
    """By name, from the values of `--lora-modules`. `taken` are the base model's names."""
    adapters: dict[str, Adapter] = {}
    for module in modules:
        name, _, path = module.partition("=")
        if not name or not path:
            raise StartupError(f"--lora-modules {module} must look like NAME=PATH")
        if name in adapters or name in taken:
            raise StartupError(f"--lora-modules: the name {name} is used twice")
        try:
            adapters[name] = Adapter.open(path, download_dir)
        except StartupError as error:
            raise StartupError(f"--lora-modules {name}: {error}") from None
    return adapters
