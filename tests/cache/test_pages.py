"""Packing layers into pages, and what that means for memory."""

from itertools import product

import pytest
import torch

from batonkv.checkpoint.cache_layout import cache_layout
from batonkv.checkpoint.config import ModelShape, parse_config
from batonkv.checkpoint.layer_caches import Attended, Borrowed, Recurrent
from batonkv.kernels.backend import Batch, GroupTables
from batonkv.layers.cache_views import layer_views
from batonkv.layers.sharding import Shard
from batonkv.protocol.generation import Request, Sampling
from batonkv.protocol.groups import pages_a_block, pages_a_snapshot, pages_to_admit, pages_to_run
from batonkv.scheduling.generation import Generations
from batonkv.scheduling.scheduler import Scheduler
from batonkv.scheduling.settings import SchedulerSettings
from batonkv.scheduling.sizing import within
from batonkv.scheduling.step import Sampled
from support.published import GEMMA3_27B

GEMMA = parse_config(GEMMA3_27B)
POOL_BYTES = 17 * 2**30  # about what an H100 has left beside its weights


def limits_of(whole_windows, pool_bytes=POOL_BYTES):
    layout = cache_layout(GEMMA, 16, 2, whole_windows=whole_windows)
    limits = SchedulerSettings(0, 16, 131072, 256, 8192, groups=layout.groups)
    return within(limits, pool_bytes // layout.page_bytes())


def streams_held(limits, length):
    """How many requests of that length generate at once, of more than fit."""
    scheduler = Scheduler(limits)
    generations = Generations(scheduler)
    for index in range(8):
        request = Request(prompt=[index] * (length - 20), sampling=Sampling(max_tokens=20, seed=0))
        scheduler.add(generations.start(str(index), request).leader)
    while True:
        step = scheduler.plan(0.0)
        scheduler.complete()
        if step.num_tokens == len(step.chunks):
            return len(step.chunks)
        generations.accept(Sampled(chunk.sequence, 0) for chunk in step.chunks if chunk.draw)


def test_gemma_3_27b_holds_four_times_the_long_sequences():
    assert streams_held(limits_of(whole_windows=True), 32_000) == 1
    assert streams_held(limits_of(whole_windows=False), 32_000) >= 4


def test_no_length_holds_fewer_and_blocks_mean_what_they_did():
    whole, limits = limits_of(whole_windows=True), limits_of(whole_windows=False)
    assert limits.num_blocks == whole.num_blocks
    assert limits.context_tokens >= whole.context_tokens
    for blocks in range(1, 8193):
        most = pages_to_admit(limits.groups, blocks, limits.chunk_blocks)
        assert pages_to_run(limits.groups, blocks) <= most
        assert limits.num_pages // most >= whole.num_blocks // blocks


def shape_with(*layers):
    class Shape(ModelShape, frozen=True):
        def layer_caches(self):
            return layers

    return Shape(8, 8, 8, len(layers), 8, 8, 8, 4096)


def test_layers_that_are_alike_keep_the_released_layout():
    too_wide = shape_with(Attended(2, 8), Attended(2, 8, window=4096))
    assert cache_layout(too_wide, 16, 2).note == ""
    assert cache_layout(GEMMA, 16, 2, whole_windows=True).note == ""


STATE = Recurrent(4, ((3, 5, 7), (2, 9)))
MIXES = {
    "all windows": [Attended(2, 8, window=40)] * 16,
    "latent": [Attended(1, 36, planes=1, index_dim=8), Attended(1, 36, planes=1)],
    "heads differ": [Attended(4, 8, window=40), Attended(1, 16), Attended(4, 8, 90), Borrowed(1)],
    "hybrid": [STATE, None, Attended(2, 6), STATE, Attended(2, 6, window=9)],
}


@pytest.mark.parametrize(("mix", "ranks"), list(product(MIXES, [1, 2, 4])))
@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e4m3fn])
def test_no_two_layers_of_a_page_or_a_state_overlap(mix, ranks, dtype):
    layout = cache_layout(shape_with(*MIXES[mix]), 3, dtype.itemsize, ranks)
    shard, width = Shard(0, ranks), pages_a_block(layout.groups)
    pages = pages_a_snapshot(layout.groups) + width
    pool = torch.zeros(pages, len(shard.heads(layout.lanes)), layout.lane_values, dtype=dtype)
    assert pool[0].nbytes == layout.page_bytes(ranks)
    one, columns = torch.zeros(1), torch.arange(1, width + 1)[:, None]
    batch = Batch(*[one] * 7, 1, 1, groups=GroupTables(columns, columns, columns, one))
    stored = []
    for layer, (view, own) in zip(MIXES[mix], layer_views(layout, shard, pool, batch), strict=True):
        if isinstance(layer, Attended | Recurrent):
            page = 0 if isinstance(layer, Recurrent) else pages - 1 - int(own.slots)
            for part in view if isinstance(view, tuple) else [view]:
                assert part.shape[1] == len(shard.heads(layer.heads))
                stored.append(part[page].view(torch.uint8).fill_(len(stored) + 1))
    assert all((part == mark).all() for mark, part in enumerate(stored, 1))


def test_live_states_leave_most_of_the_memory_to_the_pool():
    groups = cache_layout(shape_with(*MIXES["hybrid"]), 3, 2).groups
    for pages in range(200, 20_000, 997):
        limits = within(SchedulerSettings(0, 3, 4096, 256, 64, groups=groups), pages)
        assert pages / 2 < limits.num_pages < limits.arena_pages <= pages
        assert limits.max_num_seqs < limits.state_slots
