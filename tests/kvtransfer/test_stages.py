"""Pages between nodes whose ranks split them differently, by head and by layer."""

import asyncio
import secrets
from contextlib import aclosing

import pytest
import torch

from batonkv.cache.group import Places
from batonkv.checkpoint.cache_layout import cache_layout
from batonkv.checkpoint.config import ModelShape
from batonkv.checkpoint.layer_caches import Attended, Recurrent
from batonkv.checkpoint.parallelism import Parallelism
from batonkv.common.errors import ProtocolError
from batonkv.common.sockets import listen
from batonkv.engine.execution.groups import snapshot_copies
from batonkv.kernels.backend import Batch, GroupTables
from batonkv.kvtransfer.choice import open_transports
from batonkv.kvtransfer.ranks import OwnRank, Ranks, RankTransport, memory_by_head
from batonkv.layers.cache_views import layer_views
from batonkv.layers.sharding import Shard
from batonkv.protocol.groups import pages_a_block, pages_a_snapshot
from batonkv.scheduling.settings import SchedulerSettings
from batonkv.scheduling.step import Chunk, Step
from support.fleet import NIXL_ON_LOOPBACK

STATE, WINDOW = Recurrent(4, ((3, 5, 7), (2, 9))), Attended(4, 8, window=40)
MIXES = {
    "plain": [Attended(2, 8)] * 6,
    "latent": [Attended(1, 36, planes=1, index_dim=8), Attended(1, 36, planes=1)] * 3,
    "heads differ": [WINDOW, WINDOW, Attended(2, 16)] * 2,
    "hybrid": [STATE, None, Attended(2, 6), STATE, STATE, Attended(2, 6)],
}
WHOLE, EARLY = Parallelism(), Parallelism(tensor=2, pipeline=2, layers=(2, 4))
THIRDS = Parallelism(pipeline=3, layers=(1, 1, 4))


class Side:
    """A node with one page of each kind, and one slot past them."""

    def __init__(self, transport, layers, node):
        class Shape(ModelShape, frozen=True):
            def layer_caches(self):
                return tuple(layers)

        shape = Shape(8, 8, 8, len(layers), 8, 8, 8, 4096)
        whole = cache_layout(shape, 3, 4, node.tensor)
        self._width, snapshot = pages_a_block(whole.groups), pages_a_snapshot(whole.groups)
        self.pages = list(range(self._width + snapshot))
        self._limits = SchedulerSettings(
            1, 3, 9, 1, 9, groups=whole.groups, state_slots=snapshot and 1
        )
        stages = [whole.of_stage(own) for own in node.stages(shape)]
        self._ranks, self._own = [], []
        for rank in range(node.ranks):
            shard, layout = Shard(rank % node.tensor, node.tensor), stages[rank // node.tensor]
            sizes = self._limits.arena_pages, len(shard.heads(whole.lanes)), layout.lane_values
            self._ranks.append((shard, layout, pool := torch.zeros(sizes)))
            memory, listener = memory_by_head(pool, None), listen("127.0.0.1", 0)
            opened = open_transports(transport, memory, listener, secrets.token_hex(4))
            self._own.append(OwnRank(memory, opened))
        ranks = Ranks(self._own, whole.lanes, stages)
        self.transport = RankTransport(self._own[0].transports[transport], ranks)

    def values(self):
        """What each layer reads for each head, with what no other place has."""
        one, columns = torch.zeros(1), torch.arange(1, self._width + 1)[:, None]
        batch = Batch(*[one] * 7, 1, 1, groups=GroupTables(columns, columns, columns, one))
        for shard, layout, pool in self._ranks:
            views = layer_views(layout, shard, pool, batch)
            for index, (view, own) in zip(layout.own, views, strict=True):
                if not (layer := layout.layers[index]):
                    continue
                at = self._limits.first_slot if isinstance(layer, Recurrent) else int(own.slots)
                for number, part in enumerate(view if isinstance(view, tuple) else [view]):
                    for head, held in zip(shard.heads(layer.heads), part[at], strict=True):
                        mark = 10_000 * (1 + index) + 1000 * head + 500 * number
                        yield held, mark + torch.arange(held.numel()).view(held.shape)

    def copy_snapshot(self, which):
        pages = self.pages[self._width :]
        step = Step([Chunk(0, 0, [0], [0], places=Places(writes=[0], load=pages, save=pages))])
        for _, _, pool in self._ranks:
            for copies in snapshot_copies(step, self._limits, pool.shape[1], which):
                sources, targets = torch.tensor(copies).unbind(1)
                pool.flatten(0, 1)[targets] = pool.flatten(0, 1)[sources]

    async def aclose(self):
        for rank in self._own:
            await rank.transports["tcp"].close()


async def fetch(transport, mix, shapes, holder_cuts=True):
    async with (
        aclosing(Side(transport, MIXES[mix], shapes[0])) as holder,
        aclosing(Side(transport, MIXES[mix], shapes[1])) as receiver,
    ):
        for held, marks in holder.values():
            held.copy_(marks)
        holder.copy_snapshot("save")
        theirs = holder.transport.ranks, holder.transport.stages * holder_cuts
        destination = receiver.transport.expect(pages := receiver.pages)
        announced = await receiver.transport.announce(destination, *theirs, kinds=pages)
        await holder.transport.write(pages, announced, "127.0.0.1")
        receiver.copy_snapshot("load")
        arrived = [torch.equal(held, marks.float()) for held, marks in receiver.values()]
        assert arrived and all(arrived)


@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize("shapes", [(WHOLE, EARLY), (EARLY, THIRDS), (THIRDS, WHOLE)], ids=str)
def test_each_rank_receives_its_own_layers_and_heads(mix, shapes):
    asyncio.run(fetch("tcp", mix, shapes))


def test_nixl_cuts_pages_alike(monkeypatch):
    pytest.importorskip("nixl")
    for variable, value in NIXL_ON_LOOPBACK.items():
        monkeypatch.setenv(variable, value)
    asyncio.run(fetch("nixl", "heads differ", (Parallelism(pipeline=2, layers=(4, 2)), WHOLE)))


@pytest.mark.parametrize("shapes", [(WHOLE, THIRDS), (THIRDS, WHOLE)], ids=str)
def test_with_a_release_that_knows_no_stages_a_fetch_is_a_miss(shapes):
    with pytest.raises(ProtocolError):
        asyncio.run(fetch("tcp", "plain", shapes, holder_cuts=False))
