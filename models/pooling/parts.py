"""What every kind of pooling model is made of."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...checkpoint.checkpoint import Checkpoint
from ...checkpoint.parallelism import Parallelism
from ...checkpoint.pooling import Activation, Mode
from ...checkpoint.schemes import Scheme
from ...common.errors import StartupError
from ...kernels.backend import Backend
from ...kernels.device import upload
from ...kernels.quantized import Weight
from ...layers.loader import Target
from ...layers.weights import RandomWeights, StoredWeights, Weights
from ...protocol.pooling import Text
from ..model import Tier

Network = Callable[[Sequence[Text]], Tensor]  # a row of float32 for each text

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "relu": torch.relu,
    "gelu": functional.gelu,
}
_OLD_NAMES = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}


@dataclass(frozen=True)
class Room:
    """The most that one step holds. A longer text goes alone."""

    tokens: int
    texts: int


@dataclass(frozen=True)
class PoolingBlueprint:
    tier: Tier
    build: Callable[[Target, Room], Network]
    check_kernels: Callable[[Backend[Any], torch.dtype], None] = lambda backend, dtype: None
    why_not_tuned: str = ""

    def check_ranks(self, node: Parallelism) -> None:
        if node.ranks > 1 or node.experts:
            flag = node.flag_beyond_tensor() or f"--tensor-parallel-size {node.tensor}"
            raise StartupError(f"{flag}: a pooling model runs on one device; add nodes")


class TrunkWeights:
    """A trunk is saved under its own name beside a head, and without that name alone.

    Heads that are not asked for, such as the one that it was trained with, are left.
    """

    def __init__(self, checkpoint: Checkpoint, trunk: str, dummy: bool) -> None:
        folder, quantization = checkpoint.folder, checkpoint.quantization
        self._stored: Weights = RandomWeights() if dummy else StoredWeights(folder, quantization)
        self._trunk = f"{trunk}."

    def has(self, name: str) -> bool:
        return name != "lm_head.weight" and self._stored.has(self._stored_name(name))

    def take(self, name: str, *shape: int) -> Tensor:
        return self._stored.take(self._stored_name(name), *shape)

    def matrix(self, name: str, outputs: int, inputs: int, dtype: torch.dtype) -> Weight:
        return self._stored.matrix(self._stored_name(name), outputs, inputs, dtype)

    def matrices(
        self, name: str, shape: tuple[int, int, int], dtype: torch.dtype, transposed: bool
    ) -> Iterable[Weight]:
        return self._stored.matrices(self._stored_name(name), shape, dtype, transposed)

    def skip(self, pattern: str) -> None:
        pass

    def leave(self, module: str) -> None:
        pass

    def scheme(self, name: str) -> Scheme | None:
        return self._stored.scheme(self._stored_name(name))

    def finish(self) -> str:
        return ""

    def _stored_name(self, name: str) -> str:
        names = [name, name.removeprefix(self._trunk)]
        names += [each.replace(*change) for each in names for change in _OLD_NAMES.items()]
        return next(filter(self._stored.has, names), name)


class HeadLayer:
    """It sees one row a text, so it can afford float32."""

    def __init__(
        self,
        weights: Weights,
        name: str,
        shape: tuple[int, int],
        device: torch.device,
        activation: Activation = "identity",
        has_bias: bool = True,
    ) -> None:
        def take(part: str, *sizes: int) -> Tensor:
            return weights.take(f"{name}.{part}", *sizes).to(device, torch.float32, copy=True)

        self._weight, self._activation = take("weight", *shape), _ACTIVATIONS[activation]
        self._bias = take("bias", shape[0]) if has_bias else None

    def __call__(self, x: Tensor) -> Tensor:
        return self._activation(functional.linear(x, self._weight, self._bias))


def pool(states: Tensor, texts: Sequence[Text], modes: Sequence[Mode]) -> Tensor:
    """From [token, hidden], text after text, to [text, hidden for each mode]."""
    lengths = np.array([len(text.tokens) for text in texts])
    skipped, ends = np.array([text.unpooled for text in texts]), lengths.cumsum()
    starts, counts = ends - lengths, lengths - skipped
    states, device = states.float(), states.device

    def pooled(mode: Mode) -> Tensor:
        if mode in ("cls", "lasttoken"):
            rows = starts + skipped if mode == "cls" else ends - 1
            return states[upload(rows, torch.int64, device)]
        owners, offsets = np.repeat(np.arange(len(texts)), counts), counts.cumsum() - counts
        positions = np.arange(len(owners)) - (offsets - skipped)[owners]
        bags = [upload(each, torch.int64, device) for each in (starts[owners] + positions, offsets)]
        if mode == "max":
            return functional.embedding_bag(bags[0], states, bags[1], mode="max")
        shares = positions + 1.0 if mode == "weightedmean" else np.ones(len(owners))
        totals = np.add.reduceat(shares, offsets) ** (0.5 if mode == "mean_sqrt_len_tokens" else 1)
        weights = upload(shares / totals[owners], torch.float32, device)
        return functional.embedding_bag(
            bags[0], states, bags[1], mode="sum", per_sample_weights=weights
        )

    return torch.cat([pooled(mode) for mode in modes], dim=1)


def token_types(text: Text) -> list[int]:
    first = text.second or len(text.tokens)
    return [0] * first + [1] * (len(text.tokens) - first)
