"""Opening a model for an engine. Whatever can refuse it does so before its weights are fetched."""

from dataclasses import replace

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.opening import ModelSettings, Part, open_model
from ..checkpoint.parallelism import ONE_RANK, Parallelism
from ..checkpoint.quantization import resolve_rounding
from ..checkpoint.speculation import fetch_drafter
from ..models.pooling.registry import pooling_blueprint
from ..models.registry import blueprint_of
from .proposers.loading import checked_drafter
from .settings import EngineSettings

_NEEDED: dict[str, Part] = {"auto": "weights", "safetensors": "safetensors", "dummy": "tokenizer"}


def open_for_engine(
    model: str, source: ModelSettings, settings: EngineSettings, node: Parallelism = ONE_RANK
) -> Checkpoint:
    speculation, needed = settings.speculation, _NEEDED[settings.load_format]

    def with_drafter(checkpoint: Checkpoint, up_to: Part) -> Checkpoint:
        if not speculation or checkpoint.pooling:
            return checkpoint
        return replace(checkpoint, draft_folder=fetch_drafter(speculation, source, up_to))

    def before_weights(checkpoint: Checkpoint) -> None:
        checkpoint.resolve_dtype(settings.dtype)
        checkpoint.resolve_max_model_len(settings.max_model_len)
        if checkpoint.pooling:
            resolve_rounding(settings.quantization, checkpoint.quantization)
            pooling_blueprint(checkpoint).check_ranks(node)
        else:
            blueprint = blueprint_of(checkpoint, quantization=settings.quantization)
            blueprint.check_ranks(node)
            checked_drafter(speculation, with_drafter(checkpoint, "config"), blueprint, node)

    return with_drafter(open_model(model, source, needed, before_weights), needed)
