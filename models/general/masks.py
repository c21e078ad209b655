"""Reading an attention window from the function that a class makes its mask with."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .classes import UnservableError


def window_of(sees: Callable[..., Tensor], length: int) -> int | None:
    """Asks about positions that no short run would reach. None means the whole context."""
    keys, first = torch.arange(length), torch.tensor(0)

    def visible(position: int) -> Tensor:
        with _MoreOfTheLastToken():
            return sees(first, first, torch.tensor(position), keys).expand(length)

    window = int(visible(length - 1).sum())
    for position in 0, length // 3, length // 2, length - 2, length - 1:
        if not torch.equal(visible(position), (keys <= position) & (keys > position - window)):
            raise UnservableError("its attention mask is neither causal nor a sliding window")
    return window if window < length else None


class _MoreOfTheLastToken(TorchFunctionMode):
    """A mask may look up which tokens belong to an image, in a table as short as the run was."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is Tensor.__getitem__ and args[0].ndim == 2:
            table, (row, token) = args
            return table[row, token.clamp(max=table.shape[1] - 1)]
        return func(*args, **kwargs or {})
