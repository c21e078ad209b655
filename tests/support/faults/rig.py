"""Production routers and nodes in virtual time, with tags for KV."""

import asyncio
import logging
from contextlib import ExitStack, closing, nullcontext
from functools import partial, wraps
from random import Random
from types import SimpleNamespace
from unittest.mock import patch

from prometheus_client import CollectorRegistry

from batonkv.cluster.discovery import StaticDiscovery
from batonkv.cluster.index import MemoryIndex
from batonkv.engine.engine import Engine
from batonkv.kvtransfer.settings import FetchSettings
from batonkv.kvtransfer.transport import LocalTransport
from batonkv.node.node import Node
from batonkv.node.settings import NodeSettings
from batonkv.node.storage import Storage
from batonkv.protocol.cluster import Fingerprint
from batonkv.router.contract import Caller
from batonkv.router.finder import NodeFinder
from batonkv.router.fleet import LiveFleet
from batonkv.router.settings import FleetSettings
from batonkv.router.tenancy.bill import Account, Bill
from batonkv.router.tenancy.tenant import Tenant
from batonkv.scheduling.pace import pacer_for
from batonkv.scheduling.settings import SchedulerSettings
from batonkv.scheduling.sizing import with_state_slots
from support.faults.hardware import TagMemory, TagRunner, TagTransport
from support.faults.world import Network, SimProcess, VirtualLoop
from support.tag_drafter import DraftedTagModel
from support.tags import TAG_VOCAB, TagModel, expected_output


class Rig:
    def __init__(self, seed=0, block_size=16, context=1024, one_sided=True, **leases):
        self.seed, self.random = seed, Random(seed)
        self.network = Network(self.random)
        self.lost_index_updates = 0.0  # their share
        self.groups = ()  # of every node's cache
        self.nodes, self.lives, self.routers = {}, [], []
        self._block_size, self._context, self._leases = block_size, context, leases
        self._transports, self._tickets = ["nixl"] * one_sided + ["tcp"], {}

    def boot(self, role, num_blocks, host=None, tier_blocks=0, overlap=True, grace_s=25, **limits):
        max_queued, gap_s = limits.pop("max_queued", 100), limits.pop("stream_gap_s", 0)
        host, size, random = host or f"127.0.1.{len(self.nodes)}", self._block_size, self.random
        limits = {"max_num_seqs": 16, "max_num_batched_tokens": 32, "groups": self.groups} | limits
        limits = with_state_slots(SchedulerSettings(num_blocks, size, self._context, **limits))
        model = TagModel(limits.num_pages + tier_blocks, size, self.groups)
        if limits.drafter != "ngram":
            model = DraftedTagModel(len(model.blocks), limits)
        memory = TagMemory(model, random)
        transports = [
            TagTransport(t, memory, self._tickets, self.network) for t in self._transports
        ]
        engine = Engine(
            config=SimpleNamespace(vocab_size=TAG_VOCAB),
            runner=TagRunner(model, random),
            grammars=None,
            pool=None,
            limits=limits,
            fingerprint=Fingerprint("config", "tokenizer", "weights", "tags", size, "tags"),
            kernels="tags",
            overlap=overlap,
            warm_rates=(rates := (200.0, 0.05)),
        )
        storage = Storage(memory, [LocalTransport(memory), *transports], 2**20, tier_blocks)
        settings = NodeSettings(
            role=role,
            model_name="model",
            secret="secret",
            kv_transport="auto",
            host_cache_gib=0,
            max_queued=max_queued,
            step_timeout_s=120,
            grace_s=grace_s,
            # Routers break ties by it, so it too must follow from the seed.
            boot_id=Random(f"{self.seed} {len(self.lives)}").randbytes(8).hex(),
        )
        listener = SimpleNamespace(getsockname=lambda: (host, 1))
        node = Node(engine, storage, settings, listener, pacer=pacer_for(limits, rates, gap_s))
        node.process, node.pool = SimProcess(host), node.core.store.pool
        node.running = node.process.start(node.run())
        self.nodes[host] = node
        self.lives.append(node)
        return node

    def crash(self, node):
        node.process.die()
        self.network.reset(node.process)

    def stop_for(self, process, seconds):
        """As SIGSTOP and SIGCONT: its overdue timers fire before it reads its sockets."""

        def go_on():
            process.held.sort(key=lambda handle: not isinstance(handle, asyncio.TimerHandle))
            process.thaw()

        process.frozen = True
        asyncio.get_running_loop().call_later(seconds, go_on)

    async def router(self, disaggregate="always", redis=None, **settings):
        settings = FleetSettings(
            "model",
            "tokenizer",
            self._context,
            secret="secret",
            disaggregate=disaggregate,
            **{"node_wait_s": 100} | settings,
        )
        self.routers.append(fleet := LiveFleet(settings, CollectorRegistry(), redis))
        urls = frozenset(f"http://{host}" for host in self.nodes)
        fleet.process = SimProcess("router")

        async def find_home(address, info):
            return fleet.nodes

        fleet.finder = NodeFinder(settings.secret, find_home)
        fleet.process.start(fleet.finder.run(StaticDiscovery(urls)))
        await self.linked()
        return fleet

    def linked(self):
        lives = {node.info.boot_id for node in self.nodes.values()}
        return until(lambda: all({v.boot_id for v in r.nodes.links} == lives for r in self.routers))

    def is_empty(self):
        cores = [node.core for node in self.nodes.values() if not node.process.dead]
        views = [view for fleet in self.routers for view in fleet.nodes.links]
        busy = (not c.idle or c.store.pool.num_active or c.store.tier.num_active for c in cores)
        queues = [fleet.queue.admission for fleet in self.routers]
        if any(queue.shares._levels or queue._rooms for queue in queues):
            return False
        return not any(busy) and not any(
            v.load.sequences or v.load.queued or v.promised for v in views
        )

    async def ask(self, fleet, request, stop_chance=0.0, caller=None, reading_s=0.0):
        """Read a reply, and check every token of it."""
        choices = range(request.sampling.n)
        expected = {choice: expected_output(request, choice, self._context) for choice in choices}
        outputs, ended = {choice: [] for choice in choices}, set()
        with closing(await fleet.start(request, caller or Caller("id", None))) as run:
            async for tokens in run:
                stopped = set()
                for token in (token for token in tokens if token.choice not in stopped):
                    assert token.choice not in ended, "a token came after the end"
                    output = outputs[token.choice]
                    output.append(token.id)
                    assert output == expected[token.choice][: len(output)], "a wrong token"
                    if token.finish_reason:
                        assert output == expected[token.choice], "an early end"
                        ended.add(token.choice)
                    elif self.random.random() < stop_chance:  # as a stop string would
                        run.stop_choice(token.choice)
                        stopped.add(token.choice)
                ended |= stopped
                if reading_s:
                    await asyncio.sleep(reading_s)
        assert ended == set(choices), "a choice never ended"

    def play(self, scenario, limit_s=600):
        """Run `scenario`, then wait for every pool to empty. A failure names the seed."""

        async def run():
            async with asyncio.timeout(limit_s):
                await scenario
                await until(self.is_empty, every_s=0.5)

        with closing(VirtualLoop()) as loop, ExitStack() as stack:
            for stand_in in self._stand_ins():
                stack.enter_context(stand_in)
            logging.disable(logging.WARNING)
            stack.callback(logging.disable, logging.NOTSET)
            try:
                loop.run_until_complete(run())
            except Exception as error:
                loop.errors.append(error)
            errors = list(loop.errors)
            loop.end_every_process()
        if errors:
            raise AssertionError(f"seed {self.seed} failed: {errors[0]!r}") from errors[0]

    def _stand_ins(self):
        def apply(index, *update, apply=MemoryIndex.apply):
            if self.random.random() >= self.lost_index_updates:
                apply(index, *update)

        async def describe(nodes, url, http):
            node = self.nodes[url.removeprefix("http://")]
            if node.process.dead or node.process.frozen:
                raise ConnectionRefusedError
            return node.info

        yield patch("asyncio.open_connection", self.network.open_connection)
        yield patch("asyncio.start_server", self.network.start_server)
        yield patch("batonkv.node.node.FetchSettings", partial(FetchSettings, **self._leases))
        yield patch("httpx.AsyncClient", lambda **_: nullcontext())
        yield patch.object(NodeFinder, "_describe", describe)
        yield patch.object(MemoryIndex, "apply", apply)


def played(scenario):
    @wraps(scenario)
    def test(rig, **parameters):
        rig.play(scenario(rig, **parameters))

    return test


def tenants_caller(name, account=None, **terms):
    """Of one request."""
    return Caller("id", None, bill=Bill(Tenant(name, (), **terms), account or Account()))


async def until(condition, every_s=0.002):
    """Returns the virtual seconds that it took."""
    clock = asyncio.get_running_loop().time
    started = clock()
    while not condition():
        await asyncio.sleep(every_s)
    return clock() - started
