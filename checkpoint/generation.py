"""The sampling defaults and the output limit that a server may put in place of a model's."""

from dataclasses import replace
from typing import Any

from ..common.errors import StartupError
from .checkpoint import Checkpoint, eos_ids
from .files import ModelFiles, read_json

_FILE = "generation_config.json"
# transformers has no such settings, so a model's own file does not set them here either.
_ONLY_IF_CHOSEN = "presence_penalty", "frequency_penalty"
_OVERRIDABLE = [
    *("temperature", "top_p", "top_k", "min_p", "repetition_penalty"),
    *(*_ONLY_IF_CHOSEN, "max_new_tokens"),
]


def with_generation_config(
    checkpoint: Checkpoint, origin: str, overrides: dict[str, Any], download_dir: str | None
) -> Checkpoint:
    """`origin` is auto (the model's own), vllm (none), or another model's folder or name."""
    if unknown := sorted(overrides.keys() - _OVERRIDABLE):
        raise StartupError(
            f"--override-generation-config cannot set {', '.join(unknown)}; "
            f"it takes {', '.join(_OVERRIDABLE)}"
        )
    chosen, eos = overrides, checkpoint.eos_token_ids
    if origin not in ("auto", "vllm"):
        path = ModelFiles(origin, download_dir=download_dir).fetch(_FILE) / _FILE
        chosen = read_json(path) | overrides
        eos |= eos_ids(chosen, path)
    # A model's own max_new_tokens is advice to transformers, and would cut replies short.
    limit = chosen.get("max_new_tokens")
    if limit is not None and (type(limit) is not int or limit < 1):
        raise StartupError(f"the generation config's max_new_tokens is {limit!r}, not a count")
    own = checkpoint.generation_config if origin == "auto" else {}
    own = {name: value for name, value in own.items() if name not in _ONLY_IF_CHOSEN}
    return replace(
        checkpoint, generation_config=own | chosen, eos_token_ids=eos, max_output_tokens=limit
    )
