"""A mixture of experts: what describes one to a backend, and its routing in plain PyTorch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..checkpoint.mixture import MixtureConfig


class Routing(NamedTuple):
    """From a row's scores to its experts and their shares. The tensors are float32 [expert]."""

    sigmoid: bool = False  # in place of a softmax
    correction: Tensor | None = None  # added to those odds, for the choice alone
    groups: int = 1
    kept_groups: int = 1  # only those whose best two experts sum highest may be chosen from
    gains: Tensor | None = None  # multiply the final shares

    @classmethod
    def of(
        cls, config: MixtureConfig, correction: Tensor | None, device: torch.device
    ) -> "Routing":
        scaled = config.scaling != 1
        gains = torch.full([config.count], float(config.scaling), device=device) if scaled else None
        return cls(config.sigmoid, correction, config.groups, config.kept_groups, gains)

    def choose(self, scores: Tensor, per_token: int, renormalize: bool) -> Sequence[Tensor]:
        """The shares and the experts, both [row, choice]."""
        odds = scores.float().sigmoid() if self.sigmoid else scores.float().softmax(-1)
        merits = odds if self.correction is None else odds + self.correction
        if self.kept_groups < self.groups:
            grouped = merits.unflatten(1, (self.groups, -1))
            sums = grouped.sort(descending=True).values[..., :2].sum(-1)
            kept = torch.zeros_like(sums).scatter(1, sums.topk(self.kept_groups).indices, 1)
            merits = grouped.where(kept[..., None] > 0, -torch.inf).flatten(1)
        chosen = merits.topk(per_token).indices
        shares = odds.gather(1, chosen)
        if renormalize:
            shares /= shares.sum(-1, keepdim=True) + 1e-20
        return shares if self.gains is None else shares * self.gains[chosen], chosen


class Clamp(NamedTuple):
    """gpt-oss's gate: g * sigmoid(steepness * g) * (u + 1), with g and |u| at most `limit`."""

    limit: float
    steepness: float

    def __call__(self, x: Tensor) -> Tensor:
        gate, up = x.clamp(max=self.limit).chunk(2, dim=-1)
        return gate * torch.sigmoid(self.steepness * gate) * (up.clamp(min=-self.limit) + 1)
