"""Limits on tokens a minute, in memory and in a real Redis."""

import asyncio

import pytest

from batonkv.cluster.budgets import MemoryBudgets
from batonkv.cluster.redis_budgets import RedisBudgets, budget_name
from support.redis import RedisServer

LIMIT = 6  # so that under a token drains while a test runs


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr("batonkv.cluster.redis_client._CALL_TIMEOUT_S", 60)
    monkeypatch.setattr("batonkv.cluster.redis_client._REST_S", 0)
    with RedisServer() as server:
        yield server.start()


@pytest.mark.parametrize("kind", ["memory", "redis"])
def test_spending_drains_and_a_debt_must_be_worked_off(server, kind):
    now = [0.0]
    budgets = RedisBudgets(server.url) if kind == "redis" else MemoryBudgets(lambda: now[0])

    async def after(seconds, used, asked):
        now[0] += seconds
        if server.client.exists(budget_name("a")):
            server.client.hincrbyfloat(budget_name("a"), "at", -seconds)
        balance = await budgets.spend("a", LIMIT, used, asked)
        return balance.granted, pytest.approx(balance.spent, abs=0.9)

    async def run():
        assert await after(0, 0, 4) == (True, 4)
        assert await after(0, 0, 3) == (False, 4)
        assert await after(0, -2, 3) == (True, 5)  # a refund
        assert await after(0, 10, 1) == (False, 15)
        assert await after(60, 0, 1) == (False, 9)
        assert await after(60, 0, 50) == (False, 3)
        assert await after(600, -5, 50) == (True, 50)  # nothing is saved up; alone, it fits
        assert (await budgets.spend("b", LIMIT, 0, 1)).granted

    asyncio.run(run())


def test_routers_that_race_never_grant_more_than_the_limit(server):
    async def run():
        routers = [RedisBudgets(server.url) for _ in range(3)]
        return await asyncio.gather(*(each.spend("a", LIMIT, 0, 2) for each in routers * 50))

    assert sum(balance.granted for balance in asyncio.run(run())) == 3
    assert 0 < server.client.ttl(budget_name("a")) <= 61


@pytest.mark.parametrize("fault", ["down", "full", "replica"])
def test_a_redis_that_takes_no_writes_gives_no_verdict_until_it_does(server, fault):
    client = server.client
    spoil, mend = {
        "down": (server.stop, server.start),
        "full": [lambda size=size: client.config_set("maxmemory", size) for size in (1, 0)],
        "replica": (
            lambda: client.replicaof("127.0.0.1", server.port),
            lambda: client.replicaof("no", "one"),
        ),
    }[fault]

    async def run():
        budgets = RedisBudgets(server.url)
        assert await budgets.spend("a", LIMIT, 0, 1)
        spoil()
        assert await budgets.spend("a", LIMIT, 0, 1) is None
        mend()
        assert await budgets.spend("a", LIMIT, 0, 1)

    asyncio.run(run())
