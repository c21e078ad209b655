"""The numbers in which a model's keys and values are kept."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from ..kernels.backend import UNSCALED, KvScales


@dataclass(frozen=True)
class KvFormat:
    """The model's own dtype, or FP8."""

    fp8: bool = False
    scales: Mapping[int, tuple[float, float]] = field(default_factory=dict)  # by layer

    def scales_of(self, module: str) -> KvScales:
        """Without scales FP8 spans 0.002 to 448, and rounds as finely at 0.02 as at 400."""
        numbers = re.findall(r"\.(\d+)\.", f".{module}.")
        return KvScales(*self.scales.get(int(numbers[0]), UNSCALED)) if numbers else UNSCALED

    @property
    def note(self) -> str:
        """For the fingerprint's `kv_layout`. The scales are in its digest of the weights."""
        return "; fp8_e4m3" if self.fp8 else ""
