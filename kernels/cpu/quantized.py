"""Laying a quantised matrix out as src/quantized.h describes."""

from collections.abc import Callable
from typing import get_args

import torch
from torch import Tensor
from torch.nn import functional

from ..quantized import ELEMENT_BITS, Element, Quantized
from .library import Library, words
from .memory import HugePages

_ROUND_DEPTH = 32
_PANELS_AT_A_TIME = 8  # so that the copies on the way stay small
_STREAM_GAP_BYTES = 5 * 64  # or the streams' starts would compete for one set of a cache
_SCALE_TYPES = (
    torch.float32,
    torch.bfloat16,
    torch.float16,
    torch.float8_e4m3fn,
    torch.float8_e8m0fnu,
)


def pack_quantized(weight: Quantized, library: Library, memory: HugePages) -> tuple[Tensor, Tensor]:
    """The streams of codes, and a `Quantization`."""
    width, streams = library.panel_width, library.matrix_streams

    def in_panels(rows: Tensor) -> Tensor:
        """[output, n] as [panel, n, column]"""
        if padding := -len(rows) % width:  # by bytes, since E8M0 has no zero
            padded = functional.pad(rows.contiguous().view(torch.uint8), (0, 0, 0, padding))
            rows = padded.view(rows.dtype)
        return torch.unflatten(rows, 0, (-1, width)).mT

    def kept(tensor: Tensor | None, laid_out: Callable[[Tensor], Tensor]) -> Tensor | None:
        if tensor is None:
            return None
        tensor = laid_out(tensor)
        return memory.zeros(tensor.shape, tensor.dtype).copy_(tensor)

    round_bytes = _ROUND_DEPTH * ELEMENT_BITS[weight.element] // 8
    rounds = -(-weight.shape[0] // width) * -(-weight.shape[1] // _ROUND_DEPTH)
    share = round_bytes * width // streams // 4
    panels = memory.zeros([streams, rounds * share + _STREAM_GAP_BYTES // 4], torch.int32)
    unfilled = panels[:, : rounds * share].unflatten(1, (rounds, share)).transpose(0, 1)
    for rows in weight.codes.split(_PANELS_AT_A_TIME * width):
        codes = functional.pad(rows, (0, -rows.shape[1] % round_bytes)).contiguous()
        units = in_panels(codes if weight.element == "fp8" else codes.view(torch.int32))
        shares = units.contiguous().view(torch.int32).view(-1, streams, share)
        unfilled[: len(shares)] = shares
        unfilled = unfilled[len(shares) :]
    fields = (
        get_args(Element).index(weight.element),
        weight.group,
        panels[0].nbytes,
        kept(weight.scales, in_panels),
        _SCALE_TYPES.index(weight.scales.dtype),
        kept(weight.zeros, in_panels),
        kept(weight.row_scales, lambda scales: in_panels(scales[:, None])),
        kept(weight.order, Tensor.int),
    )
    quantization = torch.tensor(words(fields))
    vars(quantization)["keeps_alive"] = fields
    return panels, quantization
