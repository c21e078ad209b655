"""A checkpoint's tensors for its class to load, with a stand-in for each quantised matrix."""

import logging
import re
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...checkpoint.checkpoint import Checkpoint
from ...common.errors import StartupError
from ...common.garbage import release_freed_memory
from ...kernels.quantized import Quantized
from ...layers.formats.base import WeightFormat
from ...layers.formats.finding import FOR_ACTIVATIONS, quantised_matrices
from ...layers.formats.fp8 import Fp8, TransposedFp8
from ...layers.weights import StoredTensors, stored_tensors
from .stand_in import StandIn

log = logging.getLogger(__name__)

_CHANGES_A_MATRIX = re.compile(r"(scale|scales|scale_inv|scale_2|zeros|zero_point|g_idx)$")


class StoredState:
    """A quantised matrix is read from its file whenever it is needed, so none is held twice."""

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype) -> None:
        folder, self._quantization, self._dtype = checkpoint.folder, checkpoint.quantization, dtype
        self._was_read: set[str] = set()
        matrices = []
        if self._quantization:
            found = quantised_matrices(StoredTensors(folder), self._quantization)
            matrices = [_as_the_class_holds(each, checkpoint.raw_config) for each in found]
        taken = {name for matrix in matrices for name in matrix.stored_names()}
        self.tensors = stored_tensors(folder, taken) | {
            m.weight: self._stand_in(m) for m in matrices
        }

    def _stand_in(self, matrix: WeightFormat) -> Tensor:
        *experts, outputs, inputs = shape = matrix.shape()
        each = [replace(matrix, expert=i) for i in range(experts[0])] if experts else [matrix]
        sources = [partial(self._read, one, outputs, inputs) for one in each]
        stand_in = StandIn.of(sources, shape, self._dtype)
        return stand_in.mT if matrix.TRANSPOSED else stand_in

    def _read(self, matrix: WeightFormat, outputs: int, inputs: int) -> Quantized:
        self._was_read.add(matrix.weight)
        release_freed_memory()  # of the matrix before, which the proof widens
        return matrix.read(outputs, inputs, self._dtype)

    def check_loaded(self, unexpected: Iterable[str]) -> list[str]:
        """Once the class has taken its tensors. Returns those that it was expected to use."""
        self.tensors = {}
        unused = sorted(name for name in unexpected if not FOR_ACTIVATIONS.search(name))
        if self._quantization and (name := next(filter(_CHANGES_A_MATRIX.search, unused), None)):
            raise StartupError(f"the checkpoint has a tensor that batonkv does not use: {name}")
        if widened := self._was_read:
            log.warning(
                "%d quantised matrices are held unquantised, since the class reshapes them or "
                "joins them with unquantised ones, such as %r",
                *(len(widened), min(widened)),
            )
        return unused


def _as_the_class_holds(matrix: WeightFormat, raw: dict[str, Any]) -> WeightFormat:
    """Qwen3-VL's experts are published transposed. The class would turn them, and so widen them."""
    scheme, hidden_axis = matrix.scheme, 1 if matrix.weight.endswith("down_proj") else 2
    if raw.get("model_type") != "qwen3_vl_moe" or not isinstance(matrix, Fp8):
        return matrix
    hidden, shape = (raw.get("text_config") or {}).get("hidden_size"), matrix.shape()
    is_transposed = len(shape) == 3 and shape[hidden_axis] != hidden == shape[3 - hidden_axis]
    in_squares = scheme.group and scheme.rows == scheme.group
    return TransposedFp8(**vars(matrix)) if is_transposed and in_squares else matrix
