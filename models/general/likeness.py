"""Recognising the modules that one of our kernels computes, by what they do to sample values."""

from collections.abc import Callable
from copy import copy
from typing import Any, get_args

import torch
from torch import Tensor, nn

from ...checkpoint.config import ExpertsConfig
from ...kernels.backend import Activation
from ...kernels.reference import ReferenceBackend
from .classes import linear_weight
from .survey import Survey

GATED_MLP = "gate_proj", "up_proj", "down_proj"
_PLAIN = ReferenceBackend(torch.device("cpu"))


def as_rms_norm(module: nn.Module) -> tuple[Tensor, float] | None:
    """Its gains, with whatever the class adds to its weights, and its epsilon."""
    weights = {name: weight.float() for name, weight in module.named_parameters()}
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if list(weights) != ["weight"] or weights["weight"].ndim != 1 or not isinstance(eps, float):
        return None
    ramp = torch.linspace(-1, 3, len(weights["weight"]))
    rows = torch.stack([torch.full_like(ramp, 2.0**20), ramp, ramp * eps**0.5])
    normed = torch.func.functional_call(module, weights, rows[None])
    if not isinstance(normed, Tensor):
        return None
    gains = normed[0, 0].clone()
    return (gains, eps) if _alike(normed[0], _PLAIN.rms_norm(rows, gains, eps)) else None


def as_gated_mlp(module: nn.Module) -> Activation | None:
    holders = {name.partition(".")[0] for name, _ in module.named_parameters()}
    if holders != set(GATED_MLP) or any(
        linear_weight(module.get_submodule(name)) is None for name in GATED_MLP
    ):
        return None
    bare = copy(module)  # whose products only pick a half of the row, or pass it on
    products = (lambda x: x.chunk(2, -1)[0]), (lambda x: x.chunk(2, -1)[1]), (lambda x: x)
    vars(bare).update(zip(GATED_MLP, products, strict=True))
    return _activation_of(lambda rows: bare(rows[None])[0])


def as_experts(module: Any, survey: Survey, path: str) -> tuple[ExpertsConfig, Activation] | None:
    if path not in survey.experts_per_token or module.is_transposed:
        return None
    if {name for name, _ in module.named_parameters()} != {"gate_up_proj", "down_proj"}:
        return None
    if not (activation := _activation_of(module._apply_gate)):
        return None
    count, _, inner = module.down_proj.shape
    return ExpertsConfig(count, survey.experts_per_token[path], inner, True, ()), activation


def _activation_of(gate: Callable[[Tensor], Tensor]) -> Activation | None:
    """Over a range that would show a clamp."""
    values = torch.linspace(-3, 3, 64).pow(5)
    rows = torch.cat([values, values.roll(5)])[None]
    names: tuple[Activation, ...] = get_args(Activation)
    return next((n for n in names if _alike(gate(rows), _PLAIN.gated_activation(rows, n))), None)


def _alike(theirs: Tensor, ours: Tensor) -> bool:
    return theirs.shape == ours.shape and torch.allclose(theirs, ours, rtol=1e-4, atol=1e-4)
