"""Which code runs a pooling model: the first tier that works."""

from ...checkpoint.checkpoint import Checkpoint
from ...common.errors import StartupError
from .bert import ENCODERS, bert_blueprint
from .causal import causal_blueprint
from .parts import PoolingBlueprint


def pooling_blueprint(checkpoint: Checkpoint, dummy: bool = False) -> PoolingBlueprint:
    """Reads no weights. With `dummy`, building reads none either, and makes them up."""
    pooling, impl = checkpoint.pooling, checkpoint.options.model_impl
    assert pooling
    is_encoder = checkpoint.raw_config.get("model_type") in ENCODERS
    try:
        if impl == "transformers":
            raise ValueError("--model-impl transformers")
        if getattr(checkpoint.config, "own_code", False):
            raise ValueError("it has its own code")
        return (bert_blueprint if is_encoder else causal_blueprint)(checkpoint, pooling, dummy)
    except ValueError as reason:
        if impl == "batonkv":
            raise StartupError(f"--model-impl batonkv: {reason}") from None
        from .general import general_blueprint  # transformers' models are slow to load

        return general_blueprint(checkpoint, pooling, dummy, str(reason))
