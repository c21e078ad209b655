import asyncio
import subprocess
from random import Random
from unittest.mock import Mock

import pytest

from batonkv.cache.pool import BlockPool
from batonkv.cluster.index import MemoryIndex, Probes, TailProbes
from batonkv.cluster.journal import Journal
from batonkv.cluster.redis_index import RedisIndex, RedisPublisher, set_name
from batonkv.common.errors import StartupError
from batonkv.kvtransfer.store import BlockStore
from batonkv.protocol.hashing import chain_hashes, root_hash
from batonkv.protocol.messages import Holdings
from support.fleet import eventually, free_port
from support.k8s.forwarder import Forwarder
from support.programs import program
from support.redis import PASSWORD, RedisServer

NAMES = chain_hashes(root_hash(), range(2000), 1)
HELD = {"none": 0, "one": 1, "some": 64, "sampled": 71, "most": 1000, "all": 2000}
FOUND = HELD | {"sampled": 68, "most": 992}  # deep in a prompt, only some blocks are indexed


def store_with(blocks):
    store = BlockStore(BlockPool(2000))
    for depth, block in enumerate(taken := store.pool.allocate(blocks)):
        store.pool.name(block, NAMES[depth], depth)
    store.pool.release(taken)
    return store


def test_the_memory_index_finds_each_nodes_prefix():
    index = MemoryIndex()
    for node, blocks in HELD.items():
        index.apply(node, Journal(store_with(blocks)).take())
    assert index.lookup(Probes.of(NAMES, 1), HELD) == FOUND


@pytest.fixture(params=["redis", "rediss"])
def redis(request, tmp_path):
    certificate = None
    if request.param == "rediss":
        certificate, key = tmp_path / "both.pem", tmp_path / "key.pem"
        command = [
            program("openssl"),
            "req",
            "-x509",
            "-newkey",
            "rsa:2048",
            "-nodes",
            "-keyout",
            key,
        ]
        command += ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
        public = subprocess.run(command, capture_output=True, check=True).stdout
        certificate.write_bytes(public + key.read_bytes())
    with RedisServer(certificate) as server:
        yield server.start()


def test_redis_follows_stores_and_evictions_and_answers_in_one_command(redis):
    stores = {node: store_with(blocks) for node, blocks in HELD.items()}

    async def run():
        index, publishers = (
            RedisIndex(redis.url),
            {node: RedisPublisher(redis.url) for node in HELD},
        )
        tasks = [
            asyncio.create_task(publishers[node].run(Journal(store), "print", node))
            for node, store in stores.items()
        ]

        async def until(expected):
            async with asyncio.timeout(60):
                while await index.lookup(Probes.of(NAMES, 1), "print", list(HELD)) != expected:
                    await asyncio.sleep(0.02)

        await until(FOUND)
        stores["all"].pool.allocate(1990)
        publishers["all"].notify()
        await until(FOUND | {"all": 10})
        assert redis.client.scard(set_name("print", "all")) == 10 + 1  # and its batch number

        for task in tasks:
            task.cancel()
        redis.client.config_resetstat()
        await until(FOUND | {"all": 10})
        assert redis.client.info("commandstats")["cmdstat_eval"]["calls"] == 1

    asyncio.run(run())


def test_both_indexes_cut_a_prefix_back_to_its_last_tail(monkeypatch):
    monkeypatch.setattr("batonkv.cluster.redis_client._CALL_TIMEOUT_S", 60)
    probes, memory = TailProbes(NAMES, 2), MemoryIndex()
    tails = {"none": [5], "some": [], "sampled": [20, 71], "most": [900, 1500]}
    held = {node: 2 * FOUND[node] for node in tails}
    expected = {"none": 0, "some": 0, "sampled": 2 * 71, "most": 2 * 900}
    with RedisServer() as server:
        server.start()
        for node, depths in tails.items():
            keys = [b"after batch 1", *map(probes.key, depths)]
            memory.apply(node, Holdings(stored=keys, evicted=[]))
            server.client.sadd(set_name("print", node), *keys)
        in_redis = asyncio.run(RedisIndex(server.url).resumable(probes, "print", held))
    assert memory.resumable(probes, held) == {"none": 0} | in_redis == expected


def test_a_burst_of_lookups_is_not_taken_for_an_outage(monkeypatch):
    monkeypatch.setattr("batonkv.cluster.redis_client._CALL_TIMEOUT_S", 60)

    async def run(index):
        probes = Probes.of(NAMES[:4], 1)
        return await asyncio.gather(*(index.lookup(probes, "print", ["a"]) for _ in range(150)))

    with RedisServer() as server:
        server.start().client.sadd(set_name("print", "a"), "after batch 1")
        assert asyncio.run(run(RedisIndex(server.url))) == [{"a": 0}] * 150


def lookup_among(server, held):
    """Of nodes that hold so many keys each, or have no set. Also gives Redis's calls for each."""
    probes, commands = Probes.of(NAMES[:64], 1), server.client.pipeline().flushall()
    for node, keys in enumerate(held):
        if keys is not None:
            commands.sadd(set_name("print", str(node)), "after batch 1", *probes.keys[:keys])
    commands.config_resetstat().execute()
    nodes = [str(node) for node in range(len(held))]
    found = asyncio.run(RedisIndex(server.url).lookup(probes, "print", nodes))
    calls = sum(each["calls"] for each in server.client.info("commandstats").values())
    return [found.get(node) for node in nodes], calls / len(held)


def test_a_large_fleets_lookup_is_exact_and_mostly_takes_two_probes_a_node(monkeypatch):
    monkeypatch.setattr("batonkv.cluster.redis_client._CALL_TIMEOUT_S", 60)
    draw = Random(0)
    with RedisServer() as server:
        server.start()
        for lengths, most_calls in ([0], 1.1), ([0] * 100 + [20] * 400 + [64], 2.1):
            found, calls = lookup_among(server, held := draw.choices(lengths, k=1024))
            assert found == held and calls < most_calls
        held = draw.choices([None, 0, 1, 1, 63, 64, *range(65)], k=9000)
        assert lookup_among(server, held)[0] == held


def test_after_a_failover_both_sides_find_the_new_primary():
    async def run(url):
        index, publisher, store = RedisIndex(url), RedisPublisher(url), store_with(64)
        task = asyncio.create_task(publisher.run(Journal(store), "print", "a"))

        async def until(held):
            async with asyncio.timeout(60):
                while await index.lookup(Probes.of(NAMES, 1), "print", ["a"]) != {"a": held}:
                    await asyncio.sleep(0.02)

        await until(64)
        eventually(lambda: second.client.exists(set_name("print", "a")))
        second.client.replicaof("NO", "ONE")
        primary[0] = second  # the address leads there now, but open connections stay
        first.client.replicaof("127.0.0.1", free_port())
        first.client.config_set("replica-read-only", "no")  # for this one command
        first.client.flushall()  # as the sets' expiry would
        first.client.config_set("replica-read-only", "yes")
        store.pool.allocate(1990)
        publisher.notify()
        await until(10)
        assert index.up and publisher.up
        task.cancel()

    with RedisServer() as first, RedisServer() as second:
        first.start().client.config_set("repl-diskless-sync-delay", 0)
        second.start().client.config_set("masterauth", PASSWORD)
        second.client.replicaof("127.0.0.1", first.port)
        primary = [first]
        with Forwarder(lambda: ("127.0.0.1", primary[0].port)) as address:
            asyncio.run(run(first.url.replace(str(first.port), str(address.port))))


@pytest.fixture(params=["down", "full"])
def failing_url(request):
    with RedisServer() as server:
        if request.param == "full":
            server.start().client.config_set("maxmemory", 1)
        yield server.url


def test_a_node_does_not_list_its_blocks_again_and_again_while_redis_fails(
    failing_url, monkeypatch
):
    monkeypatch.setattr("batonkv.cluster.redis_index._RENEW_S", 0.001)
    publisher, journal = RedisPublisher(failing_url), Journal(store_with(9))
    journal.restart = Mock(wraps=journal.restart)
    publisher._client.failed = tries = Mock(wraps=publisher._client.failed)

    async def run():
        task = asyncio.create_task(publisher.run(journal, "print", "a"))
        while tries.call_count < 5 and not task.done():
            await asyncio.sleep(0.001)

    asyncio.run(run())
    assert journal.restart.call_count == 1


@pytest.mark.parametrize(
    "url",
    [
        "localhost:6379",
        "http://:pass@host",
        "redis://:pass/word@host",
        "redis://:/password@host",
        "redis://user:12#password@host",
        "redis://host?no_such_option=1",
    ],
)
def test_a_malformed_url_is_refused_without_quoting_it(url):
    with pytest.raises(StartupError, match="--redis-url must look like") as refusal:
        RedisIndex(url)
    assert url not in str(refusal.value)
