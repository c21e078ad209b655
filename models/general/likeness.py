"""Recognising the modules that one of our kernels computes, by what they do to sample values."""

from collections.abc import Callable
from copy import copy
from functools import wraps
from types import SimpleNamespace
from typing import Any, ParamSpec, TypeVar, cast, get_args

import torch
from torch import Tensor, nn

from ...checkpoint.config import ExpertsConfig
from ...kernels.backend import Activation
from ...kernels.reference import ReferenceBackend
from .attention import PAGED, PagedStep
from .classes import attend_with, linear_weight
from .survey import AttentionCall, Survey

GATED_MLP = "gate_proj", "up_proj", "down_proj"
ATTENTION = "q_proj", "k_proj", "v_proj", "o_proj"
_PLAIN = ReferenceBackend(torch.device("cpu"))
_KNOWN_KEYWORDS = "hidden_states", "position_embeddings", "position_ids", "attention_mask"
_Given = ParamSpec("_Given")
_Found = TypeVar("_Found")


def _unlike_if_it_fails(test: Callable[_Given, _Found]) -> Callable[_Given, _Found | None]:
    """A module that cannot take our samples does something else, so it stays the class's."""

    @wraps(test)
    def tried(*arguments: _Given.args, **keywords: _Given.kwargs) -> _Found | None:
        try:
            return test(*arguments, **keywords)
        except Exception:
            return None

    return tried


@_unlike_if_it_fails
def as_rms_norm(module: nn.Module, shape: torch.Size) -> tuple[Tensor, float] | None:
    """Its gains, with whatever the class adds to its weights, and its epsilon.

    `shape` is that of what the class gives it: a row there may be several that are normed apart.
    """
    weights = {name: weight.float() for name, weight in module.named_parameters()}
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if list(weights) != ["weight"] or not isinstance(eps, float):
        return None
    ramp = torch.linspace(-1, 3, shape[-1])
    outlier = ramp + 1000 * (ramp == ramp[0])  # to show a clamp
    kinds = torch.stack([torch.full_like(ramp, 2.0**20), ramp, ramp * eps**0.5, outlier])
    if (count := shape[:-1].numel()) < len(kinds):
        return None
    rows = kinds[torch.arange(count) % len(kinds)]
    normed = torch.func.functional_call(module, weights, rows.view(shape).clone())
    gains = normed.flatten(0, -2)[0].clone()
    return (gains, eps) if _alike(normed, _PLAIN.rms_norm(rows, gains, eps).view(shape)) else None


@_unlike_if_it_fails
def as_gated_mlp(module: nn.Module) -> Activation | None:
    if not _holds_only(module, GATED_MLP):
        return None
    bare = copy(module)  # whose products only pick a half of the row, or pass it on
    products = (lambda x: x.chunk(2, -1)[0]), (lambda x: x.chunk(2, -1)[1]), (lambda x: x)
    vars(bare).update(zip(GATED_MLP, products, strict=True))
    return _activation_of(lambda rows: bare(rows[None])[0])


@_unlike_if_it_fails
def is_rotary_attention(module: nn.Module, call: AttentionCall, survey: Survey) -> bool:
    """Whether it only projects, turns each head's halves by the angles it is given, and attends."""
    keywords = survey.keywords.get(call.module, {})
    if not _holds_only(module, ATTENTION) or not _has_paired_angles(keywords, call.key_dim):
        return False
    # Any other tensor was seen only at the first positions, and a container may be written to.
    others = (value for name, value in keywords.items() if name not in _KNOWN_KEYWORDS)
    if not all(isinstance(value, int | float | str | None) for value in others):
        return False
    tokens, generator = keywords["position_embeddings"][0].shape[1], torch.Generator()
    counts = call.heads, call.kv_heads, call.kv_heads, call.heads
    q, k, v, out = (  # large enough to show a clamp
        torch.rand(1, tokens, count, call.key_dim, generator=generator).sub(0.5).mul(200)
        for count in counts
    )
    angles = torch.rand(1, tokens, call.key_dim // 2, generator=generator).repeat(1, 1, 2)
    cos, sin, seen = angles.cos(), angles.sin(), list[Tensor]()

    def attend(*heads: Tensor) -> Tensor:
        seen.extend(each.transpose(1, 2) for each in heads)
        return out.clone()

    def turned(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * cos[:, :, None] + torch.cat([-second, first], -1) * sin[:, :, None]

    bare, x = copy(module), torch.randn(1, tokens, survey.hidden_size, generator=generator) * 100
    products = [lambda given, y=y: y.flatten(2) * torch.equal(given, x) for y in (q, k, v)]
    vars(bare).update(zip(ATTENTION, [*products, lambda given: given], strict=True))
    far = torch.arange(survey.length - tokens, survey.length)[None]
    changed = {"hidden_states": x.clone(), "position_embeddings": (cos, sin), "position_ids": far}
    attend_with(module, PAGED)
    PagedStep.current.set(cast(PagedStep, SimpleNamespace(attend=attend)))
    result, passed_on = bare(**keywords | changed)
    ours = turned(q), turned(k), v, out.flatten(2)
    return passed_on is None and len(seen) == 3 and all(map(_alike, [*seen, result], ours))


def _has_paired_angles(keywords: dict[str, Any], dim: int) -> bool:
    """Cosines and sines as [1, token, dim], alike in both halves."""
    tables = keywords.get("position_embeddings")
    if not isinstance(tables, tuple) or len(tables) != 2:
        return False
    return all(each.shape[::2] == (1, dim) and torch.equal(*each.chunk(2, -1)) for each in tables)


def _holds_only(module: nn.Module, matrices: tuple[str, ...]) -> bool:
    holders = {name.partition(".")[0] for name, _ in module.named_parameters()}
    return holders == set(matrices) and all(
        linear_weight(module.get_submodule(name)) is not None for name in matrices
    )


@_unlike_if_it_fails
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
