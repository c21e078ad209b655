"""MLPs: a plain one, and a mixture of experts."""

from torch import Tensor

from ..checkpoint.config import ExpertsConfig, ModelConfig
from ..checkpoint.mixture import MixtureConfig
from ..kernels.backend import Experts, MlpActivation
from ..kernels.mixture import Routing
from .experts import held_experts, load_experts, mlp_parts
from .linear import ALL, Part, Pass
from .loader import Loader


class Mlp:
    def __init__(
        self,
        loader: Loader,
        config: ModelConfig,
        name: str,
        inner: int | None = None,
        activation: MlpActivation | None = None,
    ) -> None:
        self._activation, self._shard = activation or config.hidden_act, loader.shard
        inner = inner or config.intermediate_size
        sizes = config.hidden_size, inner, loader.shard.span(inner)
        self._gate_up, self._down = (
            loader.projection(*parts, has_bias=config.mlp_bias)
            for parts in mlp_parts(name, *sizes, self._activation)
        )

    def __call__(self, x: Tensor, step: Pass) -> Tensor:
        return self._shard.sum(self.own_term(x, step))

    def own_term(self, x: Tensor, step: Pass) -> Tensor:
        """Of the sum over the ranks."""
        gated = step.ops.mlp_activation(step.project(x, self._gate_up), self._activation)
        return step.project(gated, self._down)


class Mixture:
    """A rank holds a slice of every expert, or some of them whole."""

    def __init__(
        self,
        loader: Loader,
        config: ModelConfig,
        experts: ExpertsConfig,
        name: str,
        correction: str = "gate.e_score_correction_bias",
    ) -> None:
        m, hidden, self._shard = MixtureConfig.of(experts), config.hidden_size, loader.shard
        activation = m.activation or config.hidden_act

        def whole(matrix: str, outputs: int, inputs: int = hidden) -> Part:
            return Part(f"{name}.{matrix}", outputs, inputs, ALL, ALL)

        matrices = load_experts(loader, f"{name}.experts", m, m.latent_size or hidden, activation)
        steering = loader.floats(f"{name}.{correction}", m.count) if m.corrected else None
        routing = Routing.of(m, steering, loader.backend.device)
        choice, held = (m.per_token, m.renormalize), held_experts(loader, m.count)
        self._experts = Experts(*matrices, *choice, activation, routing, held=held)
        self._router = loader.fixed_projection(whole("gate", m.count), use="router")
        self._shared = self._shared_gate = self._narrow = self._widen = None
        if m.shared_size:
            shared = f"{name}.shared_expert" if m.shared_gate else f"{name}.shared_experts"
            self._shared = Mlp(loader, config, shared, m.shared_size, activation)
        if m.shared_gate:
            gate = whole("shared_expert_gate", 1)
            self._shared_gate = loader.fixed_projection(gate, use="router")
        if m.latent_size:
            self._narrow = loader.fixed_projection(whole("fc1_latent_proj", m.latent_size))
            self._widen = loader.fixed_projection(whole("fc2_latent_proj", hidden, m.latent_size))

    def __call__(self, x: Tensor, step: Pass) -> Tensor:
        ops, _, project = step
        given = project(x, self._narrow) if self._narrow else x
        mixed = self._shard.mix(ops, given, ops.linear(x, self._router.matrix), self._experts)
        if self._widen:
            mixed = project(mixed, self._widen)
        if self._shared:
            gates = ops.linear(x, self._shared_gate.matrix) if self._shared_gate else None
            mixed = ops.add(mixed, self._shared.own_term(x, step), gates)
        return self._shard.sum(mixed)
