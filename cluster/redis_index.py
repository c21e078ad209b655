"""The index in Redis: one set for each life of each node, which expires unless the node renews it.

So Redis holds no more than the nodes do, and a dead node's entries go without a scan.
"""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from urllib.parse import urlsplit

from redis import RedisError
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from ..common.errors import StartupError
from .index import KEY_BYTES, Probes
from .journal import Journal

log = logging.getLogger(__name__)

EXPIRY_S = 15
_RENEW_S = 1.0
_BATCH_S = 0.01
_LOOKUP_TIMEOUT_S = 0.25
_REST_S = 2.0  # how long a router does without Redis after it has failed
_KEYS_PER_COMMAND = 4096
_LOOKUPS_AT_ONCE = 32  # each takes a connection, and the client refuses to open over a hundred
_FAILURES = (RedisError, OSError)

# For each set, a binary search for the first key that it lacks.
_LOOKUP = f"""
local keys, found = ARGV[1], {{}}
for node, set in ipairs(KEYS) do
  local low, high = 0, #keys / {KEY_BYTES}
  local probe = 0
  while low < high do
    local key = keys:sub(probe * {KEY_BYTES} + 1, (probe + 1) * {KEY_BYTES})
    if redis.call('SISMEMBER', set, key) == 1 then low = probe + 1 else high = probe end
    probe = math.floor((low + high) / 2)
  end
  found[node] = low
end
return found
"""


def set_name(fingerprint: str, boot_id: str) -> str:
    return f"batonkv:1:{fingerprint}:{boot_id}"


class _Client:
    """A connection that logs each outage once, and never the password."""

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            if "@" in parts.path + parts.query + parts.fragment:
                raise ValueError("the password would be taken for the address")
            self._where = f"{parts.hostname or parts.path} port {parts.port or 6379}"
            self.redis = Redis.from_url(
                url, socket_timeout=5, socket_connect_timeout=2, retry=Retry(NoBackoff(), 1)
            )
            self.redis.connection_pool.make_connection()  # opens nothing, but checks the options
        except (ValueError, TypeError, RedisError):  # its text may quote the password
            raise StartupError(
                "--redis-url must look like redis://[:password@]host[:port][/db], or rediss://…; "
                "percent-encode any of / ? # @ in the password"
            ) from None
        self.up = True

    def note(self, error: Exception | None) -> None:
        if error and self.up:
            log.warning("Redis at %s failed, going on without it: %r", self._where, error)
        elif not error and not self.up:
            log.info("Redis at %s is back", self._where)
        self.up = error is None


class RedisIndex:
    """A router's side."""

    def __init__(self, url: str) -> None:
        self._client = _Client(url)
        self._retry_at = 0.0
        self._turns = asyncio.Semaphore(_LOOKUPS_AT_ONCE)

    @property
    def up(self) -> bool:
        return self._client.up

    async def lookup(
        self, probes: Probes, fingerprint: str, boot_ids: Sequence[str]
    ) -> dict[str, int] | None:
        """How many leading tokens each node holds, in one round trip. None if Redis fails."""
        async with self._turns:
            return await self._lookup(probes, fingerprint, boot_ids)

    async def _lookup(
        self, probes: Probes, fingerprint: str, boot_ids: Sequence[str]
    ) -> dict[str, int] | None:
        if not self.up:
            if time.monotonic() < self._retry_at:
                return None
            self._retry_at = time.monotonic() + _REST_S  # one request finds out, not all of them
        sets = [set_name(fingerprint, boot_id) for boot_id in boot_ids]
        try:
            async with asyncio.timeout(_LOOKUP_TIMEOUT_S):
                found = await self._client.redis.eval(
                    _LOOKUP, len(sets), *sets, b"".join(probes.keys)
                )
        except _FAILURES as error:
            self._client.note(error)
            self._retry_at = time.monotonic() + _REST_S
            return None
        self._client.note(None)
        return {boot_id: probes.tokens[keys] for boot_id, keys in zip(boot_ids, found, strict=True)}


class RedisPublisher:
    """A node's side."""

    def __init__(self, url: str) -> None:
        self._client = _Client(url)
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
                self._client.note(None)
            except _FAILURES as error:
                whole = True
                self._client.note(error)
            await asyncio.sleep(_BATCH_S if self.up else _RENEW_S)
            if not whole:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._changed.wait(), _RENEW_S)

    async def _publish(self, journal: Journal, name: str, batch: int, whole: bool) -> bool:
        """Whether the set is now right. Its last batch's number shows up a flush or a rollback."""
        if not self.up:  # listing every block holds up steps, so first see that it can be written
            await self._client.redis.unlink(name)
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
