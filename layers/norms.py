"""RMS norms."""

from torch import Tensor

from ..checkpoint.config import ModelConfig
from .linear import Pass
from .loader import Loader


class RmsNorm:
    def __init__(self, loader: Loader, config: ModelConfig, name: str) -> None:
        self.weight = loader.floats(f"{name}.weight", config.hidden_size) + config.norm_offset
        self._eps = config.rms_norm_eps

    def __call__(self, x: Tensor, step: Pass, add: Tensor | None = None) -> Tensor:
        """`add` goes into `x` first, in place."""
        return step.ops.rms_norm(x, self.weight, self._eps, add)
