"""Slices of a model, and of its KV, for more sizes than there is time to start processes for."""

import asyncio
import secrets
from contextlib import aclosing

import pytest
import torch

from batonkv.bench.architectures.tiny import save_tiny_checkpoint
from batonkv.checkpoint.checkpoint import Checkpoint
from batonkv.common.errors import ProtocolError, StartupError
from batonkv.common.sockets import listen
from batonkv.engine.engine import load_engine
from batonkv.engine.settings import EngineSettings
from batonkv.kernels.cpu.backend import CpuBackend
from batonkv.kvtransfer.choice import open_transports
from batonkv.kvtransfer.ranks import OwnRank, Ranks, RankTransport, memory_by_head
from batonkv.layers.sharding import Shard
from support.families import save_family
from support.fleet import NIXL_ON_LOOPBACK
from support.ranks import assert_ranks_compute_the_whole


@pytest.mark.parametrize("family", ["llama2", "qwen2", "granite", "gemma3", "mixtral"])
def test_four_ranks_hold_a_quarter_each_and_compute_the_whole(tmp_path, monkeypatch, family):
    model = save_family(tmp_path, family)
    # With replicated KV heads.
    assert_ranks_compute_the_whole(Checkpoint.open(model), monkeypatch, 0.35)


@pytest.mark.parametrize("model_type", ["olmo2", "phi3", "gpt_neox", "qwen2_moe", "starcoder2"])
def test_four_ranks_follow_the_plan_of_a_transformers_class(tmp_path, monkeypatch, model_type):
    save_tiny_checkpoint(model_type, tmp_path)
    # With whole embeddings.
    assert_ranks_compute_the_whole(Checkpoint.open(tmp_path), monkeypatch, 0.55)


def load_second_rank(model, shard=Shard):
    settings = EngineSettings(device="cpu", kernels="cpu", threads=1, num_blocks=16)
    return load_engine(Checkpoint.open(model), settings, shard=shard(1, 2))


def fail(*_, **__):
    raise RuntimeError("a fault\nin two lines")


def test_a_rank_does_not_fall_back_to_plainer_kernels_alone(tiny_model, monkeypatch):
    class AmongHealthyRanks(Shard):
        def smallest(self, value):
            return 0

    monkeypatch.setattr("batonkv.engine.engine.check_kernels", fail)
    with pytest.raises(StartupError, match=r"on rank 1 but not on every rank.*--kernels reference"):
        load_second_rank(tiny_model, AmongHealthyRanks)


def test_a_rank_that_cannot_capture_does_not_go_on_alone(tiny_model, monkeypatch):
    monkeypatch.setattr(CpuBackend, "capture", fail)
    with pytest.raises(StartupError, match=r"a fault\); use --enforce-eager$"):
        load_second_rank(tiny_model)


class Side:
    """One node's ranks, each with its own real transport."""

    def __init__(self, name, whole, size):
        heads = whole.shape[1]
        self.shares = [list(Shard(rank, size).heads(heads)) for rank in range(size)]
        self.pools = [whole[:, share].contiguous() for share in self.shares]
        memories = [memory_by_head(pool, None) for pool in self.pools]
        self._own = [
            OwnRank(m, open_transports(name, m, listen("127.0.0.1", 0), secrets.token_hex(4)))
            for m in memories
        ]
        self.transport = RankTransport(self._own[0].transports[name], Ranks(self._own, heads))

    async def aclose(self):
        for rank in self._own:
            await rank.transports["tcp"].close()


@pytest.mark.parametrize(
    ("name", "heads", "holder_ranks", "receiver_ranks"),
    [
        ("tcp", 8, 2, 4),
        ("tcp", 8, 4, 1),
        ("tcp", 6, 2, 3),
        ("tcp", 2, 4, 1),
        ("tcp", 2, 1, 4),
        ("tcp", 2, 8, 4),
        ("nixl", 4, 1, 2),
    ],
)
def test_each_rank_receives_its_own_heads(monkeypatch, name, heads, holder_ranks, receiver_ranks):
    if name == "nixl":
        pytest.importorskip("nixl")
        for variable, value in NIXL_ON_LOOPBACK.items():
            monkeypatch.setenv(variable, value)
    source = torch.randn(6, heads, 40, generator=torch.Generator().manual_seed(0))
    expected = torch.zeros_like(source)
    expected[[5, 0, 1]] = source[[2, 3, 0]]

    async def run():
        async with (
            aclosing(Side(name, source, holder_ranks)) as holder,
            aclosing(Side(name, torch.zeros_like(source), receiver_ranks)) as receiver,
        ):
            destination = receiver.transport.expect([5, 0, 1])
            announced = await receiver.transport.announce(destination, holder_ranks)
            await holder.transport.write([2, 3, 0], announced, "127.0.0.1")
            await receiver.transport.forget(destination)
            for share, pool in zip(receiver.shares, receiver.pools, strict=True):
                assert torch.equal(pool, expected[:, share])

    asyncio.run(run())


def test_no_rank_takes_a_write_that_was_called_off_or_cut_for_other_ranks():
    async def run():
        async with (
            aclosing(Side("tcp", torch.ones(2, 4, 40), 4)) as holder,
            aclosing(Side("tcp", torch.zeros(2, 4, 40), 2)) as receiver,
        ):
            destination = receiver.transport.expect([0])
            announcing = asyncio.create_task(receiver.transport.announce(destination, 4))
            await asyncio.sleep(0)  # the ranks have not answered yet
            await receiver.transport.forget(destination)
            with pytest.raises(ConnectionError):
                await holder.transport.write([1], await announcing, "127.0.0.1")

            miscut = await receiver.transport.announce(receiver.transport.expect([0]), 1)
            with pytest.raises(ProtocolError, match="no rank"):
                await holder.transport.write([1], miscut, "127.0.0.1")
            assert not any(pool.any() for pool in receiver.pools)

    asyncio.run(run())
