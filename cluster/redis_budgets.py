"""Limits that every router shares: one hash for each name, which expires once it has drained."""

from .budgets import Balance
from .redis_client import HurriedClient

# `MemoryBudgets.spend`, by Redis's clock.
_SPEND = """
local limit, used, asked = tonumber(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3])
local clock, kept = redis.call('TIME'), redis.call('HMGET', KEYS[1], 'spent', 'at')
local now = clock[1] + clock[2] / 1e6
local drained = math.max(now - (tonumber(kept[2]) or now), 0) * limit / 60
local spent = math.max(math.max((tonumber(kept[1]) or 0) - drained, 0) + used, 0)
local granted = spent + math.min(asked, limit) <= limit
if granted then spent = spent + asked end
redis.call('HSET', KEYS[1], 'spent', spent, 'at', now)
redis.call('EXPIRE', KEYS[1], math.ceil(spent * 60 / limit) + 1)
return {granted and 1 or 0, tostring(spent)}
"""


def budget_name(name: str) -> str:
    return f"batonkv:1:budget:{name}"


class RedisBudgets:
    def __init__(self, url: str) -> None:
        self._client = HurriedClient(url, "tenants' limits")

    async def spend(self, name: str, limit: int, used: int, asked: int) -> Balance | None:
        async def call() -> Balance:
            command = "EVAL", _SPEND, 1, budget_name(name), limit, used, asked
            granted, spent = await self._client.redis.execute_command(*command)
            return Balance(bool(granted), float(spent))

        return await self._client.attempt(call)
