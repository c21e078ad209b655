import asyncio
import subprocess
from unittest.mock import Mock

import pytest

from batonkv.cache.pool import BlockPool
from batonkv.cluster.index import MemoryIndex, Probes
from batonkv.cluster.journal import Journal
from batonkv.cluster.redis_index import RedisIndex, RedisPublisher, set_name
from batonkv.common.errors import StartupError
from batonkv.kvtransfer.store import BlockStore
from batonkv.protocol.hashing import chain_hashes, root_hash
from support.fleet import free_port
from support.programs import program
from support.redis import RedisServer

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


def test_a_burst_of_lookups_is_not_taken_for_an_outage(monkeypatch):
    monkeypatch.setattr("batonkv.cluster.redis_index._LOOKUP_TIMEOUT_S", 60)

    async def run(index):
        probes = Probes.of(NAMES[:4], 1)
        return await asyncio.gather(*(index.lookup(probes, "print", ["a"]) for _ in range(150)))

    with RedisServer() as server:
        assert asyncio.run(run(RedisIndex(server.start().url))) == [{"a": 0}] * 150


def test_a_node_does_not_list_its_blocks_again_and_again_while_redis_is_down(monkeypatch):
    monkeypatch.setattr("batonkv.cluster.redis_index._RENEW_S", 0.001)
    publisher, journal = RedisPublisher(f"redis://127.0.0.1:{free_port()}"), Journal(store_with(9))
    journal.restart = Mock(wraps=journal.restart)
    publisher._client.note = tries = Mock(wraps=publisher._client.note)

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
