"""The numbers in which a model's keys and values are kept, and a checkpoint's scales for them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path

from torch import Tensor

from ..common.errors import StartupError
from ..kernels.backend import UNSCALED, KvScales
from .weights import StoredTensors

# As compressed-tensors, ModelOpt and AutoFP8 spell them.
_SCALE = re.compile(r"\.(k|v|kv)_(?:scale|proj\.output_scale)$")
# Their layers are numbered from 0 too, and keep nothing in the pool.
_OTHER_STACKS = re.compile(r"(^|\.)(visual|vision_\w+|audio_\w+|mtp)\.")
_SMALLEST, _LARGEST = 1e-20, 1e20


@dataclass(frozen=True)
class KvFormat:
    """The model's own dtype, or FP8. Unscaled, FP8 keeps all its precision from 0.016 to 448."""

    fp8: bool = False
    scales: Mapping[int | None, KvScales] = field(default_factory=dict)  # by layer

    def scales_of(self, module: str) -> KvScales:
        return self.scales.get(_layer_of(module), UNSCALED)

    @property
    def note(self) -> str:
        """For the fingerprint's `kv_layout`."""
        if not self.scales:
            return "; fp8_e4m3" if self.fp8 else ""
        scales = sorted(f"{layer} {key} {value}" for layer, (key, value) in self.scales.items())
        return f"; fp8_e4m3, scales {sha256(' '.join(scales).encode()).hexdigest()[:16]}"


def stored_kv_scales(folder: Path) -> dict[int | None, KvScales]:
    scales: dict[int | None, KvScales] = {}
    for name in (tensors := StoredTensors(folder)):
        if (match := _SCALE.search(name)) and not _OTHER_STACKS.search(name):
            scale, (key, value) = (
                _scale(folder, name, tensors[name]),
                scales.get(_layer_of(name), UNSCALED),
            )
            scales[_layer_of(name)] = KvScales(
                scale if "k" in match[1] else key, scale if "v" in match[1] else value
            )
    return scales


def _scale(folder: Path, name: str, tensor: Tensor) -> float:
    """Of scales for each head, the largest keeps every head in range."""
    if not tensor.numel() or tensor.shape[1:].numel() != 1:
        raise StartupError(
            f"{folder}: tensor {name} has shape {list(tensor.shape)}, "
            "but a KV scale is one number, or one for each head"
        )
    if not _SMALLEST < (scale := float(tensor.float().max())) < _LARGEST:
        raise StartupError(f"{folder}: tensor {name} is {scale:g}, which cannot be a KV scale")
    return scale


def _layer_of(name: str) -> int | None:
    return next((int(part) for part in name.split(".") if part.isdecimal()), None)
