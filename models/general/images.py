"""Giving a step's image rows to the text model inside a transformers class."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ...kernels.images import ImageRows


@contextmanager
def showing(trunk: Any, images: ImageRows | None) -> Iterator[None]:
    """The class itself would look for their places by a token, which text may hold too."""
    if images is None or (features := images.features) is None:
        yield
        return

    def show(_: nn.Module, arguments: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        embedded = keywords["inputs_embeds"]
        first, *deeper = features.to(embedded.dtype).unbind(1)
        embedded[0, images.rows] = first
        if deeper:  # added to what the first layers put out
            places = torch.zeros_like(embedded[..., 0], dtype=torch.bool)
            places.index_fill_(1, images.rows, True)
            keywords |= {"visual_pos_masks": places, "deepstack_visual_embeds": deeper}
        return arguments, keywords

    with trunk.get_decoder().register_forward_pre_hook(show, with_kwargs=True):
        yield
