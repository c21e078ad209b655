"""Orders and links that a node or a router does not expect."""

import asyncio
from unittest.mock import Mock, patch

import pytest
from msgspec.structs import replace

from batonkv.cluster.index import Probes
from batonkv.common.errors import RequestError
from batonkv.kvtransfer.settings import FetchSettings
from batonkv.node.core import NodeCore
from batonkv.protocol.cluster import Rates
from batonkv.protocol.generation import Request, Sampling, Token
from batonkv.protocol.hashing import chain_hashes, root_hash
from batonkv.protocol.messages import Address, Cancel, Generate, Output
from batonkv.router.contract import Caller
from batonkv.scheduling.settings import SchedulerSettings
from support.faults.rig import Rig, until
from support.tags import TAG_VOCAB

PROMPT = [1, 2, 3] * 11


@pytest.fixture
def core():
    limits, rates = SchedulerSettings(16, 16, 256, 4, 64), Rates(1, 1, 1)
    address = Address("127.0.0.1", 1, "boot")
    return NodeCore(
        address, limits, FetchSettings(), Mock(), rates, vocab_size=TAG_VOCAB, max_queued=2
    )


def request(**sampling):
    return Request(prompt=PROMPT, sampling=Sampling(**{"max_tokens": 8, "seed": 0} | sampling))


def test_a_choice_that_is_stopped_while_its_grammar_compiles_stays_stopped(core):
    core.handle(Generate("key", request(n=2, grammar="g"), outputs={0: [1], 1: [2]}), 0)
    core.handle(Cancel("key", choice=0), 0)
    core.decode.grammar_is_ready("key", 0)
    assert [sequence.choice for sequence in core.scheduler.waiting] == [1]
    assert core.load().queued == 1


def test_requests_that_wait_for_their_grammars_fill_the_queue(core):
    for key in "abc":
        core.handle(Generate(key, request(grammar="g")), 0)
    assert [o.failure and o.failure.kind for o in core.take_outputs()] == [None, None, "overloaded"]
    assert core.load().queued_tokens == 2 * len(PROMPT)


@pytest.mark.parametrize("token", [-1, TAG_VOCAB])
def test_no_token_id_outside_the_model_reaches_a_step(core, token):
    core.handle(Generate("biased", request(logit_bias={token: 1.0})), 0)
    core.handle(Generate("stopped", request(stop_token_ids=frozenset([2, token]))), 0)
    assert core.take_outputs()[0].failure.param == "logit_bias"
    [chunk] = core.plan(0).chunks
    assert chunk.draw.sampling.stop_token_ids == {2}


def test_a_node_that_is_named_twice_keeps_its_place_in_the_index():
    async def scenario():
        node = rig.nodes["alias"] = rig.boot("both", 16)
        connect = rig.network.open_connection
        host = node.process.host
        with patch("asyncio.open_connection", lambda _, port, **tls: connect(host, port, **tls)):
            fleet = await rig.router()
            await rig.ask(fleet, request())
            await until(lambda: fleet.finder.problems)
            await asyncio.sleep(5)
        probes = Probes.of(chain_hashes(root_hash(), PROMPT, 16), 16)
        assert fleet.nodes.index.lookup(probes, [node.info.boot_id]) == {node.info.boot_id: 32}

    rig = Rig()
    rig.play(scenario())


def test_an_output_too_large_for_a_frame_fails_its_own_request_alone(monkeypatch):
    monkeypatch.setattr("batonkv.protocol.connection._MAX_FRAME_BYTES", 2000)

    async def scenario():
        node = rig.boot("both", 32)
        fleet = await rig.router()
        run = await fleet.start(request(max_tokens=100), Caller("id", None))
        other = asyncio.create_task(rig.ask(fleet, request(max_tokens=100)))
        await until(lambda: len(node.core.decode.generations.active) == 2)
        node.core.decode.outbox.append(Output(run._attempt.key, [Token(0, 0, 0)] * 1000))
        with pytest.raises(RequestError, match="too large"):
            [tokens async for tokens in run]
        run.close()
        await other
        assert not any(counter._value.get() for counter in fleet.metrics.resumes.values())

    rig = Rig()
    rig.play(scenario())


def test_a_request_that_meets_a_drain_while_other_queues_are_full_gets_a_429():
    async def scenario():
        leaving, full = rig.boot("both", 16), rig.boot("both", 16)
        full.core.load = Mock(return_value=replace(full.core.load(), queued=100))
        fleet = await rig.router()
        leaving.core.leaving = True
        leaving._links.report()
        leaving.process.frozen = True  # so that its refusal comes after its report
        asyncio.get_running_loop().call_later(0.1, leaving.process.thaw)
        with pytest.raises(RequestError) as refusal:
            await rig.ask(fleet, request())
        assert refusal.value.status == 429
        del full.core.load

    rig = Rig()
    rig.play(scenario())
