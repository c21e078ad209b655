"""What an encoder needs besides a backend's products, for each kind of backend."""

from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .backend import Backend
from .cpu.backend import CpuBackend
from .cpu.library import Call, Library
from .device import upload
from .selfcheck import compare

_TRIAL_LENGTHS = [70, 1, 13]


class Spans(NamedTuple):
    """Texts that follow each other on one axis of tokens, with no padding."""

    lengths: list[int]
    starts: Tensor  # [texts + 1] int32, on the model's device

    @classmethod
    def of(cls, lengths: list[int], device: torch.device) -> "Spans":
        return cls(lengths, upload(list(accumulate(lengths, initial=0)), torch.int32, device))


class EncoderKernels:
    """In plain PyTorch. Each may overwrite its `x`."""

    def dtype(self, of_weights: torch.dtype) -> torch.dtype:
        """That of activations."""
        return of_weights

    def layer_norm(self, x: Tensor, add: Tensor, affine: Tensor, eps: float) -> Tensor:
        """The norm of `x + add`. `affine` is [weight|bias, width]."""
        return functional.layer_norm(x.add_(add), x.shape[1:], affine[0], affine[1], eps)

    def gelu(self, x: Tensor) -> Tensor:
        return functional.gelu(x)

    def attend(self, qkv: Tensor, spans: Spans, heads: int) -> Tensor:
        """Each token attends to all of its own text."""
        attended = []
        for text in qkv.unflatten(1, (3, heads, -1)).split(spans.lengths):
            queries, keys, values = text.permute(1, 2, 0, 3)[:, None]  # [1, head, token, dim]
            mixed = functional.scaled_dot_product_attention(queries, keys, values)
            attended.append(mixed[0].transpose(0, 1))
        return torch.cat(attended).flatten(1)


class _GpuKernels(EncoderKernels):
    def attend(self, qkv: Tensor, spans: Spans, heads: int) -> Tensor:
        if qkv.dtype == torch.float32:  # which FlashAttention lacks
            return super().attend(qkv, spans, heads)
        from torch.nn.attention.varlen import varlen_attn

        queries, keys, values = qkv.unflatten(1, (3, heads, -1)).unbind(1)
        starts, longest = spans.starts, max(spans.lengths)
        mixed: Any = varlen_attn(queries, keys, values, starts, starts, longest, longest)
        return torch.flatten(mixed, 1)


class _CpuKernels(EncoderKernels):
    def __init__(self, library: Library) -> None:
        self._run = library.run_once

    def dtype(self, of_weights: torch.dtype) -> torch.dtype:
        return torch.float32

    def layer_norm(self, x: Tensor, add: Tensor, affine: Tensor, eps: float) -> Tensor:
        rows, width = x.shape
        _require_dense((x, rows, width), (add, rows, width), (affine, 2, width))
        self._run(Call("layer_norm", rows, (x, add, *affine, width, float(eps))))
        return x

    def gelu(self, x: Tensor) -> Tensor:
        rows, width = x.shape
        _require_dense((x, rows, width))
        self._run(Call("gelu", rows, (x, width)))
        return x

    def attend(self, qkv: Tensor, spans: Spans, heads: int) -> Tensor:
        rows, dim = len(qkv), qkv.shape[1] // (3 * heads)
        _require_dense((qkv, rows, 3 * heads * dim))
        out = torch.empty(rows, heads * dim, dtype=torch.float32)
        call = Call("attend_within", rows, (out, qkv, spans.starts, heads, dim))
        self._run(call, len(spans.lengths))
        return out


def _require_dense(*expected: tuple[Tensor, int, int]) -> None:
    for tensor, *shape in expected:
        if (tensor.dtype, [*tensor.shape], tensor.is_contiguous()) != (torch.float32, shape, True):
            raise ValueError(f"expected contiguous float32 of shape {shape}")


def encoder_kernels(backend: Backend[Any]) -> EncoderKernels:
    if isinstance(backend, CpuBackend):
        return _CpuKernels(backend.library)
    is_plain = backend.name == "reference" or backend.device.type == "cpu"
    return EncoderKernels() if is_plain else _GpuKernels()


def check_encoder_kernels(backend: Backend[Any], heads: int, dim: int, dtype: torch.dtype) -> None:
    """Raise `MismatchError` for the first that is wrong at these sizes."""
    dtype = encoder_kernels(backend).dtype(dtype)
    generator, rows, width = torch.Generator().manual_seed(0), sum(_TRIAL_LENGTHS), heads * dim
    shapes = (rows, 3 * width), (rows, width), (rows, width), (2, width)
    values = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]

    def trials(ops: EncoderKernels, device: torch.device, kind: torch.dtype) -> dict[str, Tensor]:
        qkv, x, add, affine = (each.to(device, kind, copy=True) for each in values)
        return {
            "attention both ways": ops.attend(qkv, Spans.of(_TRIAL_LENGTHS, device), heads),
            "layer_norm": ops.layer_norm(x, add, affine, 1e-12),
            "gelu": ops.gelu(qkv),
        }

    expected = trials(EncoderKernels(), torch.device("cpu"), torch.float32)
    for name, actual in trials(encoder_kernels(backend), backend.device, dtype).items():
        compare(name, actual, expected[name], 1e-5 if dtype == torch.float32 else 5e-2)
