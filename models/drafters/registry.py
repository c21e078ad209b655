"""Which model drafts for a checkpoint."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec.structs import replace as with_fields

from ...checkpoint.checkpoint import Checkpoint
from ...checkpoint.config import ModelShape
from ...checkpoint.eagle3 import read_eagle3
from ...checkpoint.files import read_json
from ...checkpoint.heads import HeadShape, check_tuned, mtp_names
from ...checkpoint.layer_caches import Recurrent
from ...checkpoint.quantization import (
    Rounding,
    nearest_rounding,
    read_quantization,
    resolve_rounding,
)
from ...checkpoint.schemes import Quantization
from ...checkpoint.speculation import Speculation, method_of, open_small_model
from ...common.errors import StartupError
from ...kernels.selfcheck import KernelUses
from ...layers.formats.forms import forms_of
from ...layers.loader import Target
from ...layers.weights import RandomWeights, StoredTensors, StoredWeights, Weights, renamed
from ..decoder import Decoder
from ..model import Blueprint, Model
from ..registry import blueprint_of
from .eagle3 import Eagle3Head, scored_tokens
from .mtp import MtpHead


@dataclass(frozen=True)
class DraftBlueprint:
    """What is known of a drafter before its weights are read."""

    name: str  # for people
    shape: ModelShape
    build: Callable[[Model, Target, int], Model]  # beside that model, for steps of so many tokens
    rounding: Rounding | None
    is_head: bool = True  # which every rank holds a part of. A small model is the first's alone
    uses: KernelUses | None = None  # if that is more than the served model does

    def check_ranks(self, size: int) -> None:
        self.shape.check_ranks(size if self.is_head else 1)


def draft_blueprint(
    speculation: Speculation, checkpoint: Checkpoint, served: Blueprint, dummy: bool = False
) -> DraftBlueprint:
    folder = checkpoint.draft_folder or Path(speculation.model or "")
    if (method := method_of(speculation, folder)) == "draft_model":
        return _small_model(speculation, open_small_model(folder, checkpoint), dummy)
    if method == "mtp":
        return _mtp(speculation, checkpoint, served, dummy)
    return _eagle3(speculation, folder, served, dummy)


def _small_model(speculation: Speculation, small: Checkpoint, dummy: bool) -> DraftBlueprint:
    own = blueprint_of(small, dummy, speculation.quantization)
    if any(isinstance(layer, Recurrent) for layer in own.uses.shape.layer_caches()):
        raise StartupError("a model with recurrent layers cannot draft for another")

    def build(model: Model, target: Target, step_tokens: int) -> Model:
        return own.build(target)

    name = f"a small model, {small.architecture}"
    return DraftBlueprint(name, own.uses.shape, build, own.rounding, False, own.uses)


def _mtp(
    speculation: Speculation, checkpoint: Checkpoint, served: Blueprint, dummy: bool
) -> DraftBlueprint:
    names, stored = mtp_names(checkpoint, served.uses.shape), checkpoint.quantization
    if not dummy and _lacks(checkpoint.folder, names.state_norm):
        raise StartupError(f"the checkpoint has no multi-token head: it lacks {names.state_norm}")

    def build(model: Model, target: Target, step_tokens: int) -> Model:
        assert isinstance(model, Decoder)
        return MtpHead(model, names, _weights(checkpoint.folder, stored, dummy), target)

    shape, uses = _long(served.uses.shape, served), None
    rounding = resolve_rounding(speculation.quantization, stored) or served.rounding
    if rounding != served.rounding:
        uses = replace(served.uses, forms=forms_of(stored, checkpoint.stored_dtype, rounding))
    return DraftBlueprint("its multi-token head", shape, build, rounding, uses=uses)


def _lacks(folder: Path, module: str) -> bool:
    """Not before the weights have been fetched. Loading the served model's first may take long."""
    with suppress(StartupError):
        return f"{module}.weight" not in map(renamed, StoredTensors(folder))
    return False


def _eagle3(
    speculation: Speculation, folder: Path, served: Blueprint, dummy: bool
) -> DraftBlueprint:
    check_tuned("eagle3", served.uses.shape)
    config, raw = read_eagle3(folder, served.uses.shape), read_json(folder / "config.json")
    stored = read_quantization(folder, raw)

    def build(model: Model, target: Target, step_tokens: int) -> Model:
        assert isinstance(model, Decoder)
        weights = _weights(folder, stored, dummy)
        # Configs give Qwen3's type to layers with norms on their heads, and to layers without.
        normed = any(weights.has(f"{n}.self_attn.q_norm.weight") for n in ("layers.0", "midlayer"))
        own = with_fields(config, head_norms=normed)
        token_ids = scored_tokens(None if dummy else folder, config)
        return Eagle3Head(own, model, weights, target, token_ids, step_tokens)

    rounding = resolve_rounding(speculation.quantization, stored)
    rounding = rounding or (nearest_rounding(stored) if dummy and stored else None)
    forms = forms_of(stored, raw.get("dtype") or raw.get("torch_dtype"), rounding)
    uses = replace(KernelUses.of(config), head_norms=True, forms=forms)
    return DraftBlueprint("an EAGLE-3 head", _long(config, served), build, rounding, uses=uses)


def _long(shape: ModelShape, served: Blueprint) -> ModelShape:
    """A head's config gives the length that it was trained on, but it is used beyond."""
    positions = served.uses.shape.max_position_embeddings
    return with_fields(HeadShape.like(shape), max_position_embeddings=positions)


def _weights(folder: Path, stored: Quantization | None, dummy: bool) -> Weights:
    return RandomWeights() if dummy else StoredWeights(folder, stored)
