"""A model of any size in a few megabytes: its class and config, with made-up weights."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from .classes import ModelClass, is_experts, linear_weight

_RANK = 32


def made_up(source: ModelClass, dtype: torch.dtype = torch.float32) -> Any:
    """Each weight is a view, whose rows overlap, of a short run of random values."""
    network, generator = source.without_weights(), torch.Generator().manual_seed(0)
    for module in network.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    network.initialize_weights()  # of which only the buffers have room for values
    for module in network.modules():
        for name, meta in module.named_parameters(recurse=False):
            values = torch.randn(sum(meta.shape) + 1, generator=generator)
            if meta.ndim < 2:  # gains and biases; larger gains would make deep models chaotic
                values = 0.1 * values + (0 if "bias" in name else 0.5)
            elif not isinstance(module, nn.Embedding):
                values *= meta.shape[-1] ** -0.5
            view = values.to(dtype).as_strided(meta.shape, (1,) * meta.ndim)
            setattr(module, name, nn.Parameter(view, requires_grad=False))
    return network


def hollow(source: ModelClass) -> Any:
    """`made_up`, with products that take next to no time."""
    network, generator = made_up(source), torch.Generator().manual_seed(0)

    @cache
    def factor(rows: int, columns: int) -> Tensor:
        return torch.randn(rows, columns, generator=generator).mul_(rows**-0.5)

    def product(turn: Tensor, outputs: int | None, x: Tensor, *_: Any, **__: Any) -> Tensor:
        narrow: Tensor = x @ factor(x.shape[-1], _RANK) @ turn
        return narrow @ factor(_RANK, outputs or x.shape[-1])

    for module in network.modules():
        turn = torch.randn(_RANK, _RANK, generator=generator) * _RANK**-0.5
        if (weight := linear_weight(module)) is not None:
            module.forward = partial(product, turn, len(weight))
        elif is_experts(module):  # all alike, so that rounding cannot tip a choice between them
            module.forward = partial(product, turn, None)
    return network
