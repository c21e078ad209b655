"""The fastest low-rank product that computes, on this device, what the reference does."""

import logging
from typing import Any

import torch
from torch import Tensor

from .backend import Backend
from .cpu.backend import CpuBackend
from .cpu.low_rank import CpuProduct
from .gpu.low_rank import GroupedProduct, MaskedProduct
from .low_rank import Bank, LowRankProduct
from .selfcheck import compare

log = logging.getLogger(__name__)

_TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_RANKS = [[16, 0, 3, 8], [5, 0, 16, 0], [8, 0, 1, 16]]  # [part, slot]
_WIDTHS = [136, 64, 40]
_ROWS = 1, 7, 530  # the last is past what a GPU masks


def checked_product(
    backend: Backend[Any], dtype: torch.dtype, inputs: int
) -> tuple[LowRankProduct, bool]:
    """The product, and whether a faster one has failed."""
    candidates = _candidates(backend, dtype)
    for product in candidates:
        try:
            check_product(product, backend, dtype, inputs)
            return product, product is not candidates[0]
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            log.error(
                "SELF-CHECK FAILED for the adapters' %s products, so slower ones run. %s: %s",
                *(product.name, type(error).__name__, error),
            )
    return LowRankProduct(), bool(candidates)


def _candidates(backend: Backend[Any], dtype: torch.dtype) -> list[LowRankProduct]:
    if isinstance(backend, CpuBackend):
        return [CpuProduct(backend)]
    if backend.name == "reference":
        return []
    grouped = [GroupedProduct()] if GroupedProduct.serves(backend.device, dtype) else []
    return [*grouped, MaskedProduct()]


def check_product(
    product: LowRankProduct, backend: Backend[Any], dtype: torch.dtype, inputs: int
) -> None:
    """Raise `MismatchError` if it is wrong for rows of mixed slots, ranks and parts."""
    generator, slots = torch.Generator().manual_seed(0), len(_RANKS[0])

    def values(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(dtype)

    shape = slots, 16, inputs, _WIDTHS
    ours = Bank.over(torch.zeros(Bank.size(*shape), dtype=dtype, device=backend.device), *shape)
    theirs = Bank.over(torch.zeros(Bank.size(*shape)), *shape)
    for part, ranks in enumerate(_RANKS):
        for slot, rank in enumerate(ranks):
            factors = values(rank, inputs) * inputs**-0.5, values(rank, _WIDTHS[part])
            for bank in ours, theirs:
                bank.write(part, slot, *factors)
    reference = LowRankProduct()
    activations = torch.float32 if isinstance(backend, CpuBackend) else dtype
    for rows in _ROWS:
        slot_of_row = (torch.arange(1, rows + 1, dtype=torch.int32) * 3 % (slots + 1)) - 1
        base, x = values(rows, sum(_WIDTHS)), values(rows, inputs)
        actual = product.add(
            base.to(backend.device, activations, copy=True),
            x.to(backend.device, activations),
            ours,
            product.group(slot_of_row.to(backend.device), slots),
        )
        groups = reference.group(slot_of_row, slots)
        expected = reference.add(base.float(), x.float(), theirs, groups)
        compare(f"a product of {rows} rows", actual, expected, _TOLERANCE[dtype])
