"""Ranks pair their messages by order, so nothing of a later step may follow one that failed."""

import asyncio
import socket
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from batonkv.checkpoint.parallelism import Parallelism
from batonkv.engine.execution.changes import StepWriter
from batonkv.node import followers
from batonkv.node.followers import Follower, follow, link_over
from batonkv.node.rank_link import RankLink
from batonkv.scheduling.step import Chunk, Step, StepResult
from support.parallel import SplitNode


def step():
    return Step([Chunk(0, 0, [1, 2], [0])], num_tokens=2)


@pytest.mark.parametrize("stages", [1, 2])
def test_only_a_lone_rank_goes_on_after_a_step_has_failed(tiny_model, monkeypatch, stages):
    runner = SplitNode(tiny_model, Parallelism(pipeline=stages), monkeypatch).engines[0].runner

    def run_out_of_memory(*_):
        raise RuntimeError("out of memory")

    with monkeypatch.context() as patch:
        patch.setattr(runner, "_hidden", run_out_of_memory)
        assert "out of memory" in str(runner.launch(step()).exception())
    assert (runner.launch(step()).exception() is None) == (stages == 1)


def test_a_follower_that_waits_to_hear_the_cause_reports_no_later_step(monkeypatch):
    monkeypatch.setattr(followers, "_NODE_ENDS_S", 0.05)
    before, failed, after = steps = [Future() for _ in range(3)]
    before.set_result(StepResult([], 1))
    failed.set_exception(RuntimeError("out of memory"))
    after.set_result(StepResult([], 3))
    engine = SimpleNamespace(runner=SimpleNamespace(launch=lambda _: steps.pop(0)))

    async def reported():
        ours, theirs = [RankLink(await link_over(end), "", 60) for end in socket.socketpair()]
        follower, writer = Follower(ours), StepWriter(with_draws=True)
        results = [follower.next_result() for _ in steps]
        for _ in results:
            follower.run(writer.write(step()))
        with pytest.raises(ExceptionGroup):
            await follow(theirs, engine, None, samples=True)
        theirs.connection.close()
        await follower.listen()
        return [each.result().seconds for each in results if each.done()]

    assert asyncio.run(reported()) == [1]
