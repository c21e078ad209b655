"""E4M3 numbers in Triton, held as bytes: before Ada, a GPU has no such type."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq


def for_triton(tensor: Tensor) -> Tensor:
    """A kernel takes an 8-bit float as its byte."""
    return tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor


@triton.jit
def widened(stored, dtype: tl.constexpr):
    """Bytes are read as E4M3, exactly."""
    if stored.dtype == tl.uint8:
        if cuda_capability_geq(8, 9):
            stored = stored.to(tl.float8e4nv, bitcast=True).to(tl.float16)
        else:  # moved into a half's places, its bits are a 256th of its value
            bits = (stored.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000
            stored = bits.to(tl.float16, bitcast=True) * 256
    return stored.to(dtype)


@triton.jit
def narrowed(wide, dtype: tl.constexpr):
    """From float32. A byte gets the nearest E4M3, and 448 for what is larger or NaN."""
    if dtype == tl.uint8:
        bits = wide.to(tl.int32, bitcast=True)
        size = tl.minimum(bits & 0x7FFFFFFF, 0x43E00000)
        normal = (size - (120 << 23) + 0x7FFFF + (size >> 20 & 1)) >> 20
        # Beside 2^14, a float's last place is that of a subnormal E4M3.
        small = (size.to(tl.float32, bitcast=True) + 16384).to(tl.int32, bitcast=True) & 15
        wide = tl.where(size < 121 << 23, small, normal) | (bits >> 24 & 128)
    return wide.to(dtype)
