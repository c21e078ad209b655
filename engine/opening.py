"""Opening a model for an engine. Whatever can refuse it does so before its weights are fetched."""

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.opening import ModelSettings, Part, open_model
from ..checkpoint.quantization import resolve_rounding
from ..models.pooling.registry import pooling_blueprint
from ..models.registry import blueprint_of
from .settings import EngineSettings

_NEEDED: dict[str, Part] = {"auto": "weights", "safetensors": "safetensors", "dummy": "tokenizer"}


def open_for_engine(
    model: str, source: ModelSettings, settings: EngineSettings, ranks: int = 1
) -> Checkpoint:
    def before_weights(checkpoint: Checkpoint) -> None:
        checkpoint.resolve_dtype(settings.dtype)
        checkpoint.resolve_max_model_len(settings.max_model_len)
        if checkpoint.pooling:
            resolve_rounding(settings.quantization, checkpoint.quantization)
            pooling_blueprint(checkpoint).check_ranks(ranks)
        else:
            blueprint_of(checkpoint, quantization=settings.quantization).check_ranks(ranks)

    return open_model(model, source, _NEEDED[settings.load_format], before_weights)
