"""From a model's name, and the settings that go with it, to its checkpoint."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

from ..common.errors import StartupError
from .checkpoint import Checkpoint
from .files import ModelFiles, weight_files
from .generation import with_generation_config
from .pooling import MODULES_FILE, Convert, Runner, is_pooling, read_pooling
from .quantization import MODELOPT_FILE
from .reading import ConfigOptions

Part = Literal["config", "tokenizer", "weights", "safetensors"]  # the last: no other weights
_DENSE_WEIGHTS = "model.safetensors", "pytorch_model.bin"


@dataclass(frozen=True)
class ModelSettings:
    """Where a model's files come from, and how its configs are read."""

    revision: str | None = None
    download_dir: str | None = None
    tokenizer: str | None = None
    tokenizer_revision: str | None = None
    model_impl: Literal["auto", "batonkv", "vllm", "transformers"] = "auto"
    trust_remote_code: bool = False
    hf_overrides: dict[str, Any] | None = None
    generation_config: str = "auto"
    override_generation_config: dict[str, Any] | None = None
    language_model_only: bool = False
    runner: Runner = "auto"
    convert: Convert = "auto"
    pooler_config: dict[str, Any] | None = None

    @property
    def config_options(self) -> ConfigOptions:
        tier = "batonkv" if self.model_impl == "vllm" else self.model_impl
        overrides = self.hf_overrides or {}
        return ConfigOptions(tier, self.trust_remote_code, overrides, self.language_model_only)


def open_model(
    model: str,
    settings: ModelSettings,
    up_to: Part,
    check: Callable[[Checkpoint], object] = lambda checkpoint: None,
) -> Checkpoint:
    """Downloads in that order. The config, and then `check`, can refuse before the weights."""
    files = ModelFiles(model, settings.revision, settings.download_dir)
    folder = files.fetch(
        "config.json",
        MODULES_FILE,
        MODELOPT_FILE,
        *["generation_config.json"] * (up_to != "config"),
    )
    if settings.trust_remote_code:
        files.fetch("*.py")
    checkpoint = _with_pooling(Checkpoint.open(folder, settings.config_options), files, settings)
    if up_to != "config":
        overrides = settings.override_generation_config or {}
        checkpoint = with_generation_config(
            checkpoint, settings.generation_config, overrides, settings.download_dir
        )
        tokenizer_files = _own_tokenizer(model, settings) or files
        checkpoint = replace(checkpoint, tokenizer_folder=tokenizer_files.tokenizer())
        if tokenizer_files is not files:
            files.fetch("*processor_config.json")
        if settings.trust_remote_code:
            tokenizer_files.fetch("*.py")
    check(checkpoint)
    if up_to in ("weights", "safetensors"):
        files.weights(only_safetensors=up_to == "safetensors")
        for dense in checkpoint.pooling.dense if checkpoint.pooling else ():
            files.first_of(f"{dense.path}/{name}" for name in _DENSE_WEIGHTS)
    return checkpoint


def _with_pooling(checkpoint: Checkpoint, files: ModelFiles, settings: ModelSettings) -> Checkpoint:
    raw, positions = checkpoint.raw_config, checkpoint.config.max_position_embeddings
    if not is_pooling(checkpoint.folder, raw, settings.runner, settings.convert):
        return checkpoint
    overrides = settings.pooler_config or {}
    pooling = read_pooling(files.fetch, raw, positions, settings.convert, overrides)
    return replace(checkpoint, pooling=pooling)


_Settings = TypeVar("_Settings", bound=ModelSettings)


def pinned(settings: _Settings, checkpoint: Checkpoint) -> _Settings:
    """Settings by which another process opens the same files, even if a branch has moved."""
    commit = checkpoint.folder.name  # of a snapshot; a plain folder has no use for it
    return replace(settings, revision=commit, tokenizer=str(checkpoint.tokenizer_folder))


def folder_if_complete(model: str, checkpoint: Checkpoint) -> str:
    """The MODEL for another process. Given a folder, that need not import the hub's client."""
    has_more_weights = checkpoint.pooling and checkpoint.pooling.dense
    with suppress(StartupError):  # beside a .bin, the hub may have safetensors
        if weight_files(checkpoint.folder)[0].suffix == ".safetensors" and not has_more_weights:
            return str(checkpoint.folder)
    return model


def _own_tokenizer(model: str, settings: ModelSettings) -> ModelFiles | None:
    """None if the tokenizer is the one beside the model."""
    name = settings.tokenizer or model
    if name == model and not settings.tokenizer_revision:
        return None
    return ModelFiles(name, settings.tokenizer_revision, settings.download_dir)
