"""Each layer's part of the pool, and of a batch, for a model whose layers are not all alike."""

import math
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..checkpoint.cache_layout import STATE, CacheLayout
from ..checkpoint.layer_caches import Attended, Borrowed, Recurrent
from ..kernels.backend import Batch
from ..protocol.groups import pages_a_snapshot
from .sharding import Shard


def layer_views(
    layout: CacheLayout, shard: Shard, pool: Tensor, batch: Batch
) -> Iterator[tuple[Any, Batch]]:
    """An attention layer gets [block, head, plane, token, dim], paired with its indexer's keys if
    it has any. A recurrent layer gets a tuple of [slot, head, ...]. A slot is a run of pages.
    """
    batches = {0: batch}
    for index in layout.own:
        if isinstance(layer := layout.layers[index], Borrowed):
            index, layer = layer.layer, layout.layers[layer.layer]
        if not isinstance(layer, Attended | Recurrent):
            yield None, batch
            continue
        (column, offset), heads = layout.seats[index], len(shard.heads(layer.heads))
        if column not in batches:
            batches[column] = batch.of_state() if column == STATE else batch.of_column(column)
        if isinstance(layer, Recurrent):
            slots = len(pool) // (pages := pages_a_snapshot(layout.groups))
            floats = pool[: slots * pages].view(slots, -1).view(torch.float32)
            yield _parts(floats.view(slots, heads, -1), offset, layer.shapes), batches[column]
        else:
            pages_by_head, size = pool.view(len(pool), heads, -1), layout.block_size
            shapes = (layer.planes, size, layer.dim), (1, size, layer.index_dim)
            parts = _parts(pages_by_head, offset, shapes if layer.index_dim else shapes[:1])
            yield parts if layer.index_dim else parts[0], batches[column]


def _parts(by_head: Tensor, offset: int, shapes: tuple[tuple[int, ...], ...]) -> tuple[Tensor, ...]:
    starts = accumulate(map(math.prod, shapes), initial=offset)
    return tuple(
        by_head.narrow(2, start, math.prod(shape)).unflatten(2, shape)
        for start, shape in zip(starts, shapes, strict=False)
    )
