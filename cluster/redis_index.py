"""The index in Redis: one set for each life of each node, which expires unless the node renews it.

So Redis holds no more than the nodes do, and a dead node's entries go without a scan.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import count

from msgspec import msgpack
from redis import RedisError

from .index import KEY_BYTES, Probes, TailProbes
from .journal import Journal
from .redis_client import FAILURES, Client, HurriedClient

EXPIRY_S = 15
_RENEW_S = 1.0
_BATCH_S = 0.01
_KEYS_PER_COMMAND = 4096

# For each set, a binary search for the first key that it lacks; -1 if there is no such set.
# Most nodes hold nothing of a prompt or the same start of it, so the last answer is tried first.
_LOOKUP = f"""
local call, keys, found, last = redis.call, {{}}, {{}}, 1
for key in ARGV[1]:gmatch('{"." * KEY_BYTES}') do keys[#keys + 1] = key end
local all_exist = #KEYS <= {_KEYS_PER_COMMAND} and call('EXISTS', unpack(KEYS)) == #KEYS
for node, set in ipairs(KEYS) do
  local low, high, probe = 0, #keys, last
  while low < high do
    if call('SISMEMBER', set, keys[probe]) == 1 then low = probe else high = probe - 1 end
    if low == last then probe = low + 1
    elseif low == 0 then probe = 1
    else probe = math.ceil((low + high) / 2) end
  end
  if low > 0 then last = low elseif not all_exist and call('EXISTS', set) == 0 then low = -1 end
  found[node] = low
end
return cmsgpack.pack(found)
"""
# For each set, how many of its own keys come before the first that it has.
_FIRST_HELD = f"""
local found = {{}}
for node, set in ipairs(KEYS) do
  found[node] = 0
  for key in ARGV[node]:gmatch('{"." * KEY_BYTES}') do
    if redis.call('SISMEMBER', set, key) == 1 then break end
    found[node] = found[node] + 1
  end
end
return found
"""


def set_name(fingerprint: str, boot_id: str) -> str:
    return f"batonkv:1:{fingerprint}:{boot_id}"


class RedisIndex:
    """A router's side."""

    def __init__(self, url: str) -> None:
        self._client = HurriedClient(url, "the index")

    @property
    def up(self) -> bool:
        return self._client.up

    async def lookup(
        self, probes: Probes, fingerprint: str, boot_ids: Sequence[str]
    ) -> dict[str, int]:
        """How many leading tokens each node holds, in one round trip.

        It leaves out the nodes that have no set, and all of them if Redis fails.
        """

        async def call() -> dict[str, int]:
            found = await self._ask(fingerprint, tuple(boot_ids), b"".join(probes.keys))
            if max(found) < 0:  # it is full, or a replica that has lost its primary
                raise RedisError("it has no node's blocks")
            pairs = zip(boot_ids, found, strict=True)
            return {node: probes.tokens[keys] for node, keys in pairs if keys >= 0}

        return await self._client.attempt(call) or {}

    async def resumable(
        self, probes: TailProbes, fingerprint: str, held: dict[str, int]
    ) -> dict[str, int]:
        """What is left of each `lookup`, up to a tail that the node has. Empty if Redis fails."""
        depths = {node: probes.depths(tokens) for node, tokens in held.items() if tokens}
        keys = {tried: b"".join(map(probes.key, tried)) for tried in set(depths.values())}

        async def call() -> dict[str, int]:
            sets = (set_name(fingerprint, node) for node in depths)
            words = "EVAL", _FIRST_HELD, len(depths), *sets, *map(keys.get, depths.values())
            found = await self._client.redis.execute_command(*words)
            return {
                node: [*tried, 0][missed] * probes.block_size
                for (node, tried), missed in zip(depths.items(), found, strict=True)
            }

        return (await self._client.attempt(call) or {}) if depths else {}

    async def _ask(self, fingerprint: str, boot_ids: tuple[str, ...], keys: bytes) -> list[int]:
        pool = self._client.redis.connection_pool
        connection = await pool.get_connection()
        try:
            await connection.send_packed_command(_lookup_start(fingerprint, boot_ids) + _bulk(keys))
            return msgpack.decode(
                await connection.read_response(disable_decoding=True), type=list[int]
            )
        finally:
            await pool.release(connection)


@lru_cache(maxsize=16)
def _lookup_start(fingerprint: str, boot_ids: tuple[str, ...]) -> bytes:
    """The command but for its last word. Encoding it takes the client as long as Redis takes."""
    words = "EVAL", _LOOKUP, str(len(boot_ids)), *(set_name(fingerprint, b) for b in boot_ids)
    return b"*%d\r\n" % (len(words) + 1) + b"".join(_bulk(word.encode()) for word in words)


def _bulk(word: bytes) -> bytes:
    return b"$%d\r\n%b\r\n" % (len(word), word)


class RedisPublisher:
    """A node's side."""

    def __init__(self, url: str) -> None:
        self._client = Client(url, "the index")
        self._changed = asyncio.Event()
        self._journal: Journal | None = None

    @property
    def up(self) -> bool:
        return self._client.up

    def notify(self) -> None:
        if self._journal:
            self._changed.set()

    async def run(self, journal: Journal, fingerprint: str, boot_id: str) -> None:
        self._journal, name, whole = journal, set_name(fingerprint, boot_id), True
        for batch in count(1):
            self._changed.clear()
            try:
                whole = not await self._publish(journal, name, batch, whole)
                self._client.worked()
            except FAILURES as error:
                whole = True
                await self._client.failed(error)
            await asyncio.sleep(_BATCH_S if self.up else _RENEW_S)
            if not whole:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._changed.wait(), _RENEW_S)

    async def _publish(self, journal: Journal, name: str, batch: int, whole: bool) -> bool:
        """Whether the set is now right. Its last batch's number shows up a flush or a rollback."""
        if not self.up:
            await self._client.redis.unlink(name)  # a full Redis allows it; routers then ask us
            # Listing every block holds up steps, so first see that it takes a write.
            await self._client.redis.set(f"{name}:trial", "", px=1)
        commands = self._client.redis.pipeline(transaction=True)
        if whole:
            journal.restart()
            commands.unlink(name)
        else:
            commands.srem(name, f"after batch {batch - 1}")
        changes = journal.take()
        stored = [f"after batch {batch}".encode(), *changes.stored]
        for command, keys in ((commands.srem, changes.evicted), (commands.sadd, stored)):
            for start in range(0, len(keys), _KEYS_PER_COMMAND):
                command(name, *keys[start : start + _KEYS_PER_COMMAND])
        commands.expire(name, EXPIRY_S)
        followed_last_batch, *_ = await commands.execute()
        return whole or bool(followed_last_batch)
