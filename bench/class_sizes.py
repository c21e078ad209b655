"""The sizes of a model that only its transformers class knows."""

from collections import Counter
from collections.abc import Iterator

from torch import nn
from transformers import PreTrainedModel

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.config import ModelConfig
from ..checkpoint.general import GeneralConfig
from ..models.general.classes import ModelClass
from ..models.general.hollow import hollow
from ..models.general.survey import Survey, survey_of
from ..models.registry import blueprint_of
from .plan import ModelSizes


def class_sizes(checkpoint: Checkpoint) -> ModelSizes:
    """Refuses what a node would refuse."""
    blueprint, config = blueprint_of(checkpoint), checkpoint.config
    if isinstance(shape := blueprint.uses.shape, ModelConfig):
        return ModelSizes.of(shape)
    assert isinstance(config, GeneralConfig)
    source = ModelClass.of(checkpoint, config.own_code)
    survey = survey_of(hollow(source), config.max_position_embeddings)
    held, per_token = Counter[str](), 0.0
    for path, module in _kept_modules(source.without_weights(), survey):
        for matrix in (each for each in module.parameters(recurse=False) if each.ndim > 1):
            name = f"{path}.0.up_proj" if path in survey.experts_per_token else path
            held[name] += matrix.numel()  # a tied head too, since a node packs a copy of it
            if path in survey.experts_per_token:
                per_token += matrix[0].numel() * survey.experts_per_token[path]
            elif path in survey.used and path != survey.head:
                uses = 0 if isinstance(module, nn.Embedding) else survey.rows_per_token[path]
                per_token += matrix.numel() * uses
    windows = tuple(call.window for call in survey.attention)
    return ModelSizes(
        shape, held.total(), round(per_token), windows, blueprint.can_split, held, survey.head
    )


def _kept_modules(network: nn.Module, survey: Survey) -> Iterator[tuple[str, nn.Module]]:
    """All but the towers for images or sound, which a node drops."""
    towers: tuple[str, ...] = ()
    for path, module in network.named_modules():
        is_used = any(f"{name}.".startswith(f"{path}.") for name in survey.used)
        if path and isinstance(module, PreTrainedModel) and not is_used:
            towers += (f"{path}.",)
        if not f"{path}.".startswith(towers):
            yield path, module
