"""`--speculative-config`: what drafts, and where its files are."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from ..common.errors import StartupError
from .checkpoint import Checkpoint
from .eagle3 import is_eagle3
from .files import ModelFiles, read_json
from .fingerprint import tokenizer_digest
from .opening import ModelSettings, Part
from .parallelism import Parallelism
from .quantization import MODELOPT_FILE, QuantizationName
from .reading import ConfigOptions

_METHODS = "ngram", "draft_model", "eagle3", "mtp"
# They tune what a node measures or chooses for itself.
_IGNORED_KEYS = {
    *("prompt_lookup_min", "prompt_lookup_max", "disable_by_batch_size", "draft_sample_method"),
    *("draft_tensor_parallel_size", "disable_padded_drafter_batch", "use_local_argmax_reduction"),
    *("enforce_eager", "attention_backend", "moe_backend"),
}
_SHARED_TOKENS = 0.9  # of a small model's vocabulary, with the same ids in the served model's


class Speculation(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    method: Literal["ngram", "draft_model", "eagle3", "mtp"] | None = None  # None: by the files
    model: str | None = None
    num_speculative_tokens: Annotated[int, msgspec.Meta(ge=1, le=64)] = 4
    quantization: QuantizationName | None = None
    revision: str | None = None
    max_model_len: Annotated[int, msgspec.Meta(ge=2)] | None = None


@contextmanager
def about_the_drafter() -> Iterator[None]:
    """Its errors must not be taken for the served model's."""
    try:
        yield
    except (StartupError, msgspec.ValidationError) as error:
        raise StartupError(f"--speculative-config: {error}") from None


def read_speculation(config: dict[str, Any] | None, ngram_tokens: int = 0) -> Speculation | None:
    """From the values of both flags."""
    if config is None:
        return Speculation("ngram", num_speculative_tokens=ngram_tokens) if ngram_tokens else None
    with about_the_drafter():
        if ngram_tokens:
            raise StartupError("--speculative-tokens asks for n-grams; give only one of the two")
        keys = {k: v for k, v in config.items() if v is not None and k not in _IGNORED_KEYS}
        if keys.get("model") in ("ngram", "[ngram]"):
            keys.setdefault("method", keys.pop("model"))
        if "method" in keys:
            keys["method"] = re.sub(r"^\w+_(?=mtp$)|^\[|\]$|_gpu$", "", str(keys["method"]))
            if keys["method"] not in _METHODS:
                named = config["method"]
                raise StartupError(f"the method {named!r} is none of {', '.join(_METHODS)}")
        found = msgspec.convert(keys, Speculation)
        if found.method not in ("ngram", "mtp") and not found.model:
            raise StartupError('it needs a "model", or the "method" ngram or mtp')
        if found.method in ("ngram", "mtp") and found.model:
            raise StartupError(f'the method {found.method} takes no "model"')
        return found


def fetch_drafter(speculation: Speculation, source: ModelSettings, up_to: Part) -> Path | None:
    """Its folder, if it has one of its own."""
    if not speculation.model:
        return None
    with about_the_drafter():
        files = ModelFiles(speculation.model, speculation.revision, source.download_dir)
        code = ["*.py"] * source.trust_remote_code
        folder = files.fetch("config.json", MODELOPT_FILE, "tokenizer.json", *code)
        if up_to in ("weights", "safetensors"):
            files.weights(only_safetensors=up_to == "safetensors")
        return folder


def check_one_stage(node: Parallelism) -> None:
    """For a drafter with weights. The first stage needs the drafts, and the last has the states."""
    if node.pipeline > 1:
        raise StartupError(f"with --pipeline-parallel-size {node.pipeline}, only n-grams can draft")


def method_of(speculation: Speculation, folder: Path) -> str:
    """`folder` is the drafter's."""
    if speculation.method:
        return speculation.method
    return "eagle3" if is_eagle3(read_json(folder / "config.json")) else "draft_model"


def open_small_model(folder: Path, served: Checkpoint) -> Checkpoint:
    options = ConfigOptions("auto", served.options.trust_remote_code, language_model_only=True)
    if is_eagle3(read_json(folder / "config.json")):
        raise StartupError(f"{folder} is no whole model: its method is eagle3")
    small = Checkpoint.open(folder, options)
    if tokenizer_digest(folder) != tokenizer_digest(served.tokenizer_folder):
        own, wanted = _vocabulary(folder), _vocabulary(served.tokenizer_folder)
        if wanted and len(own & wanted) < _SHARED_TOKENS * len(own):
            raise StartupError(f"{folder} has another tokenizer than the served model")
    return small


def _vocabulary(folder: Path) -> set[str]:
    """Each token with its id. Empty where that is not known."""
    path = folder / "tokenizer.json"
    model = read_json(path).get("model") if path.exists() else None
    pieces = model.get("vocab") if isinstance(model, dict) else None
    if isinstance(pieces, list):  # of pieces and their scores
        return {f"{id} {piece[:1]}" for id, piece in enumerate(pieces) if isinstance(piece, list)}
    return {f"{id} {piece}" for piece, id in pieces.items()} if isinstance(pieces, dict) else set()
