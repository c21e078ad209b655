"""Gated MLPs: a plain one, and a mixture of experts."""

from torch import Tensor

from ..checkpoint.config import ExpertsConfig, ModelConfig
from ..kernels.backend import Experts
from .linear import ALL, Part, Pass
from .loader import Loader


class Mlp:
    def __init__(self, loader: Loader, config: ModelConfig, name: str) -> None:
        self._gate_up, self._down = (
            loader.projection(*parts, has_bias=config.mlp_bias)
            for parts in _parts(loader, name, config.hidden_size, config.intermediate_size)
        )
        self._activation, self._shard = config.hidden_act, loader.shard

    def __call__(self, x: Tensor, step: Pass) -> Tensor:
        gated = step.ops.gated_activation(step.project(x, self._gate_up), self._activation)
        return self._shard.sum(step.project(gated, self._down))


class Mixture:
    """Every rank holds a slice of every expert, so each has the same work to do."""

    def __init__(
        self, loader: Loader, config: ModelConfig, experts: ExpertsConfig, name: str
    ) -> None:
        hidden, inner = config.hidden_size, experts.intermediate_size
        each = [_parts(loader, f"{name}.experts.{i}", hidden, inner) for i in range(experts.count)]
        gate_up, down = map(loader.experts, zip(*each, strict=True))
        self._experts = Experts(
            gate_up, down, experts.per_token, experts.renormalize, config.hidden_act
        )
        router = Part(f"{name}.gate", experts.count, hidden, ALL, ALL)
        self._router, self._shard = loader.fixed_projection(router, use="router"), loader.shard

    def __call__(self, x: Tensor, step: Pass) -> Tensor:
        scores = step.ops.linear(x, self._router.matrix)
        return self._shard.sum(step.ops.mix_experts(x, scores, self._experts))


def _parts(loader: Loader, name: str, hidden: int, inner: int) -> tuple[list[Part], list[Part]]:
    own = loader.shard.span(inner)
    gate_up = [Part(f"{name}.{half}_proj", inner, hidden, own, ALL) for half in ("gate", "up")]
    return gate_up, [Part(f"{name}.down_proj", hidden, inner, ALL, own)]
