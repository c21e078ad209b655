"""A tensor that stands for quantised matrices, so that a class can load and run them unwidened.

transformers renames, stacks and splits a checkpoint's tensors as it loads them. A stand-in follows
that by keeping, for each of its rows, which row of which matrix it is. Any other operation gets
its values, which are computed for that one use.
"""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ...kernels.quantized import Quantized, Weight

Source = Callable[[], Quantized]

_aten = torch.ops.aten
_MOVING_ROWS = {  # unless they are applied to the last axis
    getattr(_aten, name)
    for name in (
        *("alias", "cat", "chunk", "clone", "contiguous", "detach", "select", "slice", "split"),
        *("split_with_sizes", "stack", "transpose", "unbind"),
    )
}
_ROWS = 2**32  # a row's id is its matrix's key times this, plus its place there
_WIDENED_AT_ONCE = 2**19  # values, since `dequantize` makes three float32 copies of them
_keys = count()


class StandIn(Tensor):
    ids: Tensor  # of its own shape, with one column
    sources: dict[int, Source]

    @staticmethod
    def __new__(cls, ids: Tensor, sources: dict[int, Source], like: Tensor, **changes: Any) -> Self:
        settings: dict[str, Any] = {"dtype": like.dtype, "device": like.device} | changes
        shape = *ids.shape[:-1], like.shape[-1]
        self: Self = Tensor._make_wrapper_subclass(cls, shape, **settings)
        self.ids, self.sources = ids, sources
        return self

    @classmethod
    def of(cls, matrices: Sequence[Source], shape: Sequence[int], dtype: torch.dtype) -> "StandIn":
        """One matrix, or one for each expert."""
        sources = {next(_keys): matrix for matrix in matrices}
        ids = torch.tensor(list(sources))[:, None] * _ROWS + torch.arange(shape[-2])
        return cls(ids.view(*shape[:-1], 1), sources, torch.empty(0, shape[-1], dtype=dtype))

    def pieces(self) -> list[Quantized]:
        """Its rows, in runs that come from one matrix."""
        ids, found = self.ids.flatten(), []
        keys, heights = (ids // _ROWS).unique_consecutive(return_counts=True)
        for key, rows in zip(keys.tolist(), (ids % _ROWS).split(heights.tolist()), strict=True):
            first, is_range = int(rows[0]), bool((rows.diff() == 1).all())
            found.append(
                self.sources[key]().rows(slice(first, first + len(rows)) if is_range else rows)
            )
        return found

    def held(self, device: torch.device) -> tuple["StandIn", int]:
        """Read once and for all, and the bytes that this takes."""
        keys = (self.ids // _ROWS).unique().tolist()
        own = {key: Quantized.stack([self.sources[key]()]).to(device) for key in keys}
        sources = {key: holding(matrix) for key, matrix in own.items()}
        return StandIn(self.ids, sources, self, device=device), sum(m.nbytes for m in own.values())

    def widened(self) -> Tensor:
        pieces, width = self.pieces(), self.shape[-1]
        values = torch.empty(self.ids.numel(), width, dtype=self.dtype, device=self.device)
        step = max(_WIDENED_AT_ONCE // width, 1)
        for piece, own in zip(pieces, values.split([p.shape[0] for p in pieces]), strict=True):
            for rows in (slice(first, first + step) for first in range(0, len(own), step)):
                own[rows] = piece.rows(rows).dequantize()
        return values.view(self.shape)

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, operation = kwargs or {}, func.overloadpacket
        if operation is _aten.embedding:
            table, token_ids = args[:2]
            return cls(table.ids[token_ids.cpu()], table.sources, table).widened()
        # A view of a tensor that was made outside inference mode must be made outside it too.
        with torch.inference_mode(torch.is_inference_mode_enabled() and not func.is_view):
            if operation in (_aten.to, _aten._to_copy):
                result = func(
                    torch.empty(0, dtype=args[0].dtype, device=args[0].device), *args[1:], **kwargs
                )
                return cls(
                    args[0].ids, args[0].sources, args[0], dtype=result.dtype, device=result.device
                )
            if operation in _MOVING_ROWS and (moved := _with_rows_moved(func, args, kwargs)):
                return moved[0]
            args, kwargs = tree_map_only(cls, cls.widened, (args, kwargs))
            return func(*args, **kwargs)


def _with_rows_moved(func: Any, args: Any, kwargs: Any) -> list[Any]:
    """The result in a list, which is empty if the operation does more than move whole rows."""
    given = [each for each in tree_leaves(args) if isinstance(each, Tensor)]
    if not all(isinstance(each, StandIn) for each in given):
        return []
    blank = tree_map_only(StandIn, lambda t: torch.empty(()).expand(t.shape).to("meta"), args)
    shapes = [each.shape for each in tree_leaves(func(*blank, **kwargs))]
    if any(len(shape) < 2 or shape[-1] != given[0].shape[-1] for shape in shapes):
        return []
    ids = func(*tree_map_only(StandIn, lambda t: t.ids, args), **kwargs)
    if [each.shape for each in tree_leaves(ids)] != [(*shape[:-1], 1) for shape in shapes]:
        return []
    stand_ins = [each for each in given if isinstance(each, StandIn)]
    sources = {key: source for each in stand_ins for key, source in each.sources.items()}
    return [tree_map_only(Tensor, lambda own: StandIn(own, sources, given[0]), ids)]


def holding(matrix: Quantized) -> Source:
    return lambda: matrix


def pieces_of(matrix: Tensor) -> Sequence[Weight]:
    return matrix.pieces() if isinstance(matrix, StandIn) else [matrix.detach()]
