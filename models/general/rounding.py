"""`--quantization` for a class: stand-ins take the place of its matrices."""

from typing import Any

import torch
from torch import Tensor, nn

from ...checkpoint.quantization import Rounding
from ...checkpoint.schemes import ROUTER
from ...kernels.quantized import Quantized
from ...layers.rounding import Use, rounded
from .classes import linear_weight
from .likeness import as_experts
from .stand_in import StandIn, holding
from .survey import Survey


def round_matrices(network: Any, survey: Survey, rounding: Rounding, dtype: torch.dtype) -> None:
    """Those that will run on our kernels. The embedding is the class's, and stays as it is."""

    def round_one(module: nn.Module, name: str, weight: Tensor, path: str, use: Use) -> None:
        each = [
            rounded(one, path, rounding, use, dtype) for one in weight.view(-1, *weight.shape[-2:])
        ]
        if sources := [holding(one) for one in each if isinstance(one, Quantized)]:
            stand_in = StandIn.of(sources, weight.shape, dtype)
            setattr(module, name, nn.Parameter(stand_in, requires_grad=False))

    for path in sorted(survey.used):
        module = network.get_submodule(path)
        if as_experts(module, survey, path):
            for name in "gate_up_proj", "down_proj":
                round_one(module, name, getattr(module, name), path, "layer")
        elif (weight := linear_weight(module)) is not None and not ROUTER.match(path):
            if not isinstance(module, nn.Linear):  # it holds its matrix transposed
                outputs, inputs = weight.shape
                module, bias = nn.Linear(inputs, outputs, device="meta"), module.bias
                module.weight, module.bias = nn.Parameter(weight, requires_grad=False), bias
                network.set_submodule(path, module)
            round_one(
                module, "weight", weight, path, "vocabulary" if path == survey.head else "layer"
            )
