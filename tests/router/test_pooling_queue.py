"""The router's queue of texts, before real nodes' cores whose steps the test runs."""

import asyncio

import numpy as np
import pytest
from prometheus_client import CollectorRegistry

from batonkv.common.errors import RequestError
from batonkv.node.pooling_core import PoolingCore
from batonkv.protocol.cluster import Fingerprint, NodeInfo
from batonkv.protocol.messages import Address, Pool
from batonkv.protocol.pooling import FEATURE, Text
from batonkv.router.contract import Caller
from batonkv.router.fleet import LiveFleet
from batonkv.router.links import Link
from batonkv.router.pooling.queue import Job, PoolingQueue
from batonkv.router.settings import FleetSettings
from batonkv.router.tenancy.bill import Account, Bill
from batonkv.router.tenancy.tenant import Tenant
from batonkv.router.view import NodeView

PART = 512


class Node:
    """A text's vector is its first token and the node's weights."""

    def __init__(self, queue, weights=0, features=(FEATURE,), max_queued=100):
        info = NodeInfo(
            boot_id=str(id(self)),
            role="both",
            peer_port=0,
            fingerprint=Fingerprint("", "", str(weights), "float32", 1, ""),
            num_blocks=PART,
            context_tokens=PART,
            max_num_seqs=8,
            max_queued=max_queued,
            features=list(features),
        )
        self.core, self._weights, self._received = PoolingCore(info, 1000, 1000), weights, 0
        view = NodeView(info.boot_id, Address("", 0, info.boot_id), info, self.core.load())
        self._nodes, self.computed = queue.fleet.nodes, []
        self._link = self._nodes.links[view] = Link(view, self)

    def send(self, message):
        self._received += isinstance(message, Pool)
        self.core.handle(message)

    async def step(self, dies=False):
        await settle()
        firsts = [text.tokens[0] for text in self.core.plan()]
        if not dies:
            self.computed += firsts
            self.core.complete(np.array([[first, self._weights] for first in firsts], "<f4"), 1)
        self._link.view.report(self.core.load(), self._received)
        for output in self.core.take_outputs():
            if listener := self._link.listeners.get(output.key):
                listener.on_output(output)
        if dies:
            del self._nodes.links[self._link.view]
            for listener in list(self._link.listeners.values()):
                listener.on_lost("died")
        await settle()

    async def work_until(self, task):
        while not task.done():
            await self.step()
        return task.result().tolist()


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


def ask(queue, firsts, priority=0, bill=None):
    texts = [Text([first] * PART) for first in firsts]
    return asyncio.create_task(queue.run(Job(texts, priority, Caller("id", None, bill=bill))))


def bill_of(name, weight=1.0):
    return Bill(Tenant(name, (), weight), Account())


def on_a_queue(test=None, **settings):
    def decorate(test):
        async def run():
            fleet = LiveFleet(FleetSettings("m", "", PART, **settings), CollectorRegistry(), None)
            await test(PoolingQueue(fleet))
            await settle()
            assert fleet.queue.admission.waiting == 0

        return lambda: asyncio.run(run())

    return decorate(test) if test else decorate


@on_a_queue
async def test_a_narrow_request_overtakes_a_wide_one_and_an_urgent_one_all(queue):
    node, wide = Node(queue), ask(queue, range(20))
    await settle()
    others = ask(queue, [100]), ask(queue, [200], priority=-1)
    assert await node.work_until(wide) == [[first, 0] for first in range(20)]
    assert node.computed[:6] == [0, 200, 1, 2, 100, 3]
    assert all(task.done() for task in others)


@on_a_queue
async def test_tenants_share_the_nodes_by_weight_however_many_requests_they_send(queue):
    node = Node(queue)
    tasks = [ask(queue, [1] * 20, bill=bill_of("light")) for _ in range(4)]
    tasks.append(ask(queue, [3] * 60, bill=bill_of("heavy", 3)))
    for task in tasks:
        await node.work_until(task)
    assert node.computed[4:44].count(3) in (29, 30, 31)


@on_a_queue
async def test_only_what_a_dead_node_had_is_computed_again_and_is_billed_once(queue):
    dying, other, bill = Node(queue), Node(queue), bill_of("a")
    task = ask(queue, range(10), bill=bill)
    await dying.step()
    await dying.step(dies=True)
    assert await other.work_until(task) == [[first, 0] for first in range(10)]
    assert dying.computed and sorted(dying.computed + other.computed) == list(range(10))
    assert bill.account.prompt_tokens == 10 * PART


@on_a_queue
async def test_a_text_that_two_nodes_died_on_fails_and_those_behind_it_do_not(queue):
    first, fatal, innocent = Node(queue), ask(queue, [1]), ask(queue, [2])
    await first.step(dies=True)
    second = Node(queue)
    queue.fleet.nodes.on_change()
    await second.step(dies=True)
    with pytest.raises(RequestError, match="2 nodes died"):
        await fatal
    assert await Node(queue).work_until(innocent) == [[2, 0]]


@on_a_queue
async def test_one_reply_never_mixes_two_sets_of_weights(queue):
    old, bill = Node(queue, weights=1), bill_of("a")
    task = ask(queue, range(6), bill=bill)
    await old.step()
    new = Node(queue, weights=2)
    await old.step(dies=True)
    assert await new.work_until(task) == [[first, 2] for first in range(6)]
    assert bill.account.prompt_tokens == 6 * PART


@on_a_queue(node_wait_s=0)
async def test_a_node_that_does_not_list_the_feature_is_sent_nothing(queue):
    older = Node(queue, features=())
    with pytest.raises(RequestError, match="no node") as refusal:
        await ask(queue, [1])
    assert refusal.value.status == 503 and older.core.idle


@on_a_queue(queue_timeout_s=0)
async def test_a_full_queue_and_a_long_wait_are_refused_and_a_hang_up_frees_the_node(queue):
    node, wide = Node(queue, max_queued=2), ask(queue, range(20))
    waiting, extra = ask(queue, [1]), ask(queue, [2])
    for task, problem in (extra, "queue is full"), (waiting, "no node had room"):
        with pytest.raises(RequestError, match=problem) as refusal:
            await task
        assert refusal.value.status == 429
    assert not node.core.idle
    wide.cancel()
    await settle()
    assert node.core.idle and node.core.tokens == 0
