"""A model's folder, and what its small files say."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ..common.errors import StartupError
from .config import DType, ModelConfig
from .families import architectures
from .files import read_json
from .general import GeneralConfig
from .pooling import Pooling
from .quantization import read_quantization
from .reading import ConfigOptions, read_config, with_own_model_type
from .schemes import Quantization


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: ModelConfig | GeneralConfig
    stored_dtype: str | None
    eos_token_ids: frozenset[int]  # from both config files; the tokenizer may know one more
    generation_config: dict[str, Any]
    options: ConfigOptions
    raw_config: dict[str, Any]  # config.json, with the overrides applied
    tokenizer_folder: Path
    max_output_tokens: int | None = None  # for every request, if the server's flags set it
    quantization: Quantization | None = None
    pooling: Pooling | None = None  # if it gives vectors, and no text
    draft_folder: Path | None = None  # of the model or head that drafts for it

    @classmethod
    def open(cls, folder: Path, options: ConfigOptions | None = None) -> "Checkpoint":
        options = options or ConfigOptions()
        raw = with_own_model_type(options.overridden(read_json(folder / "config.json")))
        generation_path = folder / "generation_config.json"
        generation = read_json(generation_path) if generation_path.exists() else {}
        quantization = read_quantization(folder, raw)
        config = read_config(folder, raw, options)
        eos = eos_ids(raw, folder / "config.json") | eos_ids(generation, generation_path)
        if isinstance(text_config := raw.get("text_config"), dict):  # of a multimodal wrapper
            eos |= eos_ids(text_config, folder / "config.json")
        dtype = raw.get("dtype") or raw.get("torch_dtype")
        return cls(
            folder,
            config,
            dtype,
            eos,
            generation,
            options,
            raw,
            tokenizer_folder=folder,
            quantization=quantization,
        )

    @property
    def architecture(self) -> str:
        return architectures(self.raw_config)[0]

    @property
    def family_config(self) -> ModelConfig:
        """For sums that need every size of the model, and no torch."""
        if isinstance(self.config, GeneralConfig):
            reason = self.config.why_not_tuned or f"{self.architecture} is not one"
            raise StartupError(f"this needs a family that batonkv reads itself: {reason}")
        return self.config

    def resolve_dtype(self, requested: DType | Literal["auto"]) -> DType:
        if self.config.overflows_float16 and requested == "float16":
            raise StartupError("this model's activations overflow --dtype float16; use bfloat16")
        if requested != "auto":
            return requested
        half = self.stored_dtype == "float16" and not self.config.overflows_float16
        return "float16" if half else "bfloat16"

    def resolve_max_model_len(self, requested: int | None) -> int:
        usual = trained = self.config.max_position_embeddings
        if self.pooling:
            usual, trained = self.pooling.usual_tokens, self.pooling.most_tokens
        if requested is not None and requested > trained:
            raise StartupError(f"--max-model-len {requested} is past the model's {trained} tokens")
        return requested or usual


def eos_ids(raw: dict[str, Any], path: Path) -> frozenset[int]:
    ids = raw.get("eos_token_id")
    ids = [] if ids is None else ids if isinstance(ids, list) else [ids]
    if not all(isinstance(token, int) for token in ids):
        raise StartupError(f"{path}: eos_token_id must be a token id or a list of them")
    return frozenset(ids)
