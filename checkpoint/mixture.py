"""How a lineage's mixture of experts differs from Mixtral's."""

from typing import Any, Literal

import msgspec

from .config import ExpertsConfig


class MixtureConfig(ExpertsConfig, frozen=True):
    """Fingerprints hash the fields, so the families that need none of these keep the base."""

    sigmoid: bool = False  # scores each expert by itself, in place of a softmax
    corrected: bool = False  # a stored bias steers the choice, and leaves the shares alone
    groups: int = 1
    kept_groups: int = 1  # a token's experts come from so many groups
    scaling: float = 1.0  # of the routed experts' sum
    shared_size: int = 0  # of an MLP that every token goes through
    shared_gate: bool = False  # which counts by the sigmoid of a score
    activation: Literal["relu2"] | None = None  # without a gate, in place of the model's
    latent_size: int | None = None  # the routed experts work on a narrower projection
    clamp: tuple[float, float] | None = None  # as `kernels.mixture.Clamp`
    biased: bool = False  # the experts' products have biases

    def __post_init__(self) -> None:
        super().__post_init__()
        if min(self.count, self.per_token, self.intermediate_size) < 1:
            raise ValueError("the experts' number, size and number for a token must be positive")
        if self.shared_size < 0 or (self.latent_size is not None and self.latent_size < 1):
            raise ValueError("the shared experts' size, or moe_latent_size, is out of range")
        if not 0 < self.kept_groups <= self.groups or self.count % self.groups:
            raise ValueError("n_group must divide the experts, and be at least topk_group")
        if self.per_token > self.kept_groups * self.count // self.groups:
            raise ValueError("topk_group leaves fewer experts than num_experts_per_tok")

    @classmethod
    def in_every_layer(cls, config: Any, **fields: Any) -> "MixtureConfig":
        """From a config of transformers that has Mixtral's keys."""
        sizes = config.num_local_experts, config.num_experts_per_tok, config.intermediate_size
        return cls(*sizes, True, tuple(range(config.num_hidden_layers)), **fields)

    @classmethod
    def of(cls, experts: ExpertsConfig) -> "MixtureConfig":
        return cls(**msgspec.structs.asdict(experts))
