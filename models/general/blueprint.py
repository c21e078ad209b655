"""Serving a checkpoint on the general tier, if its class proves that it can be.

There are two proofs. The first needs only the config, and is exact: a hollow model in float32. The
second covers the real weights, kernels and ranks, and allows for their rounding.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import transformers

from ...checkpoint.checkpoint import Checkpoint
from ...checkpoint.config import ModelShape
from ...checkpoint.general import GeneralConfig
from ...checkpoint.reading import LINEAGES
from ...common.errors import StartupError
from ...kernels.reference import ReferenceBackend
from ...kernels.selfcheck import KernelUses
from ...layers.linear import Projection
from ...layers.loader import Target
from ...layers.weights import digest_of, renamed
from ..model import Blueprint, Model
from .attention import cache_shape
from .classes import ModelClass, UnservableError
from .hollow import hollow, made_up
from .likeness import as_experts
from .model import GeneralModel
from .proof import Trial, long_past, row_errors, typical_error
from .rounding import round_matrices
from .survey import Survey, survey_of
from .swap import Swap

log = logging.getLogger(__name__)

_HOLLOW_TOLERANCE = 2e-3  # for the worst token
# For the median token, since rounding may send a few to other experts.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.15}


def general_blueprint(checkpoint: Checkpoint, dummy: bool, why_not_tuned: str) -> Blueprint:
    config = checkpoint.config
    assert isinstance(config, GeneralConfig)
    with _refusing(checkpoint, why_not_tuned), _on_one_thread():
        source = ModelClass.of(checkpoint, config.own_code)
        network = hollow(source)
        survey = survey_of(network, config.max_position_embeddings)
        uses = _kernel_uses(network, survey)
        can_split = bool(network.tp_plan)
        _prove_hollow(network, survey, uses.shape)
    release = ".".join(transformers.__version__.split(".")[:2])  # another may order keys otherwise
    build = partial(_build, source, survey, uses.shape, dummy)
    return Blueprint("general", uses, build, f"; transformers {release}", why_not_tuned, can_split)


def _kernel_uses(network: Any, survey: Survey) -> KernelUses:
    shape = cache_shape(survey, intermediate_size=4 * survey.hidden_size)
    mixtures = (
        as_experts(network.get_submodule(path), survey, path) for path in survey.experts_per_token
    )
    capped = any(call.softcap for call in survey.attention)
    for experts, activation in filter(None, mixtures):
        return KernelUses(shape, activation, experts=experts, softcap=capped)
    return KernelUses(shape, softcap=capped)


def _prove_hollow(network: Any, survey: Survey, shape: ModelShape) -> None:
    trial, trunk = Trial(survey), network.get_submodule(survey.trunk)
    expected, past = trial.plain(network), long_past(trunk, survey.length // 2)
    target = Target(ReferenceBackend(torch.device("cpu")), torch.float32, survey.length)
    model = GeneralModel(network, survey, shape, target)
    if (error := row_errors(trial.paged(model), expected).max()) > _HOLLOW_TOLERANCE:
        raise UnservableError(
            f"a prompt in chunks is off by {error:.2g} from its plain forward, so its tokens "
            "depend on more than their positions and the keys and values before them"
        )
    if row_errors(trial.paged(model, **past), expected).max() > _HOLLOW_TOLERANCE:
        raise UnservableError("it takes positions from the length of its cache")


def _build(
    source: ModelClass, survey: Survey, shape: ModelShape, dummy: bool, target: Target
) -> Model:
    trial = Trial(survey)
    with _refusing(source.checkpoint):
        digest = "dummy" if dummy else digest_of(source.checkpoint.folder)
        network = made_up(source, target.dtype) if dummy else source.load(target.dtype)
        if target.rounding:
            round_matrices(network, survey, target.rounding, target.dtype)
        expected = None if dummy else trial.plain(network)
        swap = Swap(network, survey, shape, target)
        model = GeneralModel(network, survey, shape, target)
        model.projections = _adaptable(swap.projections, survey)
        model.weights_digest, model.weight_bytes = digest, swap.weight_bytes
        model.head_name = renamed(survey.head)
        if expected is not None:
            error = typical_error(row_errors(trial.paged(model), expected))
            if error > (allowed := _TOLERANCE[target.dtype]):
                raise UnservableError(
                    f"in {target.dtype} its logits are off by {error:.2g} from its plain forward, "
                    f"where {allowed} is allowed; a wider --dtype may pass"
                )
            log.info("proved on the general tier: logits are within %.2g of transformers'", error)
    return model


def _adaptable(projections: list[Projection], survey: Survey) -> list[Projection]:
    """An adapter finds its requests' rows by their place in the step."""
    names = {renamed(name) for name in survey.takes_each_token}
    return [each for each in projections if all(part.name in names for part in each.parts)]


@contextmanager
def _on_one_thread() -> Iterator[None]:
    """A hollow model's products are tiny, and on a busy machine each would wait for its threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextmanager
def _refusing(checkpoint: Checkpoint, why_not_tuned: str = "") -> Iterator[None]:
    try:
        yield
    except (StartupError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # the class is other people's code
        log.debug("the general tier failed", exc_info=True)
        reason = " ".join(str(error).split())[:300]
        if not isinstance(error, UnservableError):
            reason = f"running its class raised {type(error).__name__}: {reason}"
        if why_not_tuned and checkpoint.architecture in LINEAGES:
            reason += f". It is on the general tier because: {why_not_tuned}"
        raise StartupError(f"{checkpoint.architecture} cannot be served: {reason}") from None
