"""The memory that a drafter takes from a node's pool, from configs alone."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.eagle3 import read_eagle3
from ..checkpoint.files import read_json
from ..checkpoint.heads import HeadShape, check_tuned, mtp_names
from ..checkpoint.layer_caches import Attended
from ..checkpoint.quantization import read_quantization, resolve_rounding
from ..checkpoint.speculation import Speculation, method_of, open_small_model
from .plan import ModelSizes


def drafter_sizes(
    speculation: Speculation,
    checkpoint: Checkpoint,
    served: ModelSizes,
    sizes_of: Callable[[Checkpoint], ModelSizes],
) -> ModelSizes:
    folder = checkpoint.draft_folder or Path()
    method, stored = method_of(speculation, folder), checkpoint.quantization
    if method == "mtp":
        sizes = _mtp(checkpoint, served)
    elif method == "eagle3":
        sizes = _eagle3(folder, served)
        stored = read_quantization(folder, read_json(folder / "config.json"))
    else:
        small = open_small_model(folder, checkpoint)
        sizes, stored = replace(sizes_of(small), can_split=False), small.quantization
    if method == "mtp" and not speculation.quantization:
        return sizes
    return sizes.quantised_as(stored, resolve_rounding(speculation.quantization, stored))


def _mtp(checkpoint: Checkpoint, served: ModelSizes) -> ModelSizes:
    """Its block is taken to be like the last that attends."""
    shape, fuse = served.shape, mtp_names(checkpoint, served.shape).fuse
    last = max(i for i, layer in enumerate(shape.layer_caches()) if isinstance(layer, Attended))
    block = {module: n for module, n in served.matrices.items() if f".layers.{last}." in module}
    head = _head(HeadShape.like(shape), block | {fuse: 2 * shape.hidden_size**2})
    return replace(head, schemes=served.schemes)


def _eagle3(folder: Path, served: ModelSizes) -> ModelSizes:
    """With an embedding, since only its weights say whether it shares the served model's."""
    check_tuned("eagle3", served.shape)
    c = read_eagle3(folder, served.shape)
    doubled = "q_proj", "k_proj", "v_proj"  # they read a token and a state
    rows = {
        f"model.layers.0.{module}": count * (1 + module.endswith(doubled))
        for module, count in c.layer_rows(0, active=False).items()
    }
    rows |= {"model.embed_tokens": c.vocab_size, "lm_head": c.draft_vocab_size}
    rows["fc"] = len(c.taps) * served.shape.hidden_size
    return _head(HeadShape.like(c), {module: n * c.hidden_size for module, n in rows.items()})


def _head(shape: HeadShape, matrices: dict[str, int]) -> ModelSizes:
    return ModelSizes(shape, sum(matrices.values()), 0, (None,), matrices=matrices)
