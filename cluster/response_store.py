"""Responses that every router can read, in a Redis that keeps them.

docs/stored-responses.md gives the format. A change that an older router would misread needs a new
version in `_PREFIX`.
"""

import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from prometheus_client import Counter
from redis.exceptions import OutOfMemoryError

from ..common.errors import RequestError
from .redis_client import HurriedClient

log = logging.getLogger(__name__)

RUNNING = "in_progress"
LEASE_S = 5.0
_PREFIX = "batonkv:responses:v1"
_CALL_TIMEOUT_S = 2.0
_EVENTS_A_READ = 512
_FULL_WARNING_GAP_S = 60

T = TypeVar("T")

# Leases go by Redis's clock, so the routers' need not agree.
_COMMON = """
local function now() local clock = redis.call('TIME') return clock[1] + clock[2] / 1e6 end
local function finish(key, status, response)
  redis.call('ZREM', redis.call('HGET', key, 'queue'), key)
  redis.call('HDEL', key, 'queue', 'owner', 'body', 'request', 'cached_tokens', 'history')
  redis.call('DEL', key .. ':tokens')
  redis.call('HSET', key, 'status', status, 'response', response)
end
"""
_LEASE = _COMMON + "redis.call('ZADD', KEYS[2], now() + ARGV[1], KEYS[1])"
_CLAIM = (
    _COMMON
    + """
for _, key in ipairs(redis.call('ZRANGEBYSCORE', KEYS[1], '-inf', now(), 'LIMIT', 0, 100)) do
  if redis.call('HEXISTS', key, 'owner') == 1 then
    redis.call('ZADD', KEYS[1], now() + ARGV[2], key)
    redis.call('HSET', key, 'owner', ARGV[1])
    return {
      key, redis.call('LLEN', key .. ':events'), redis.call('GET', key .. ':tokens') or '',
      redis.call('HMGET', key, 'response', 'body', 'history', 'request', 'cached_tokens')}
  end
  redis.call('ZREM', KEYS[1], key)
end
return {}
"""
)
# Writes only for the owner, and only at the end of what it has written: a write may be repeated
# after a timeout, and a Redis that fails over may have lost the ones before.
_ADVANCE = (
    _COMMON
    + """
local key, events, tokens = KEYS[1], KEYS[1] .. ':events', KEYS[1] .. ':tokens'
if redis.call('HGET', key, 'owner') ~= ARGV[1] then return 0 end
local had_events, had_bytes = redis.call('LLEN', events), redis.call('STRLEN', tokens)
local first_event, first_byte = tonumber(ARGV[3]), tonumber(ARGV[4])
if had_events < first_event or had_bytes < first_byte then return 0 end
redis.call('ZADD', KEYS[2], now() + ARGV[2], key)
redis.call('HSET', key, 'cached_tokens', ARGV[6])
redis.call('APPEND', tokens, string.sub(ARGV[5], had_bytes - first_byte + 1))
redis.call('PEXPIRE', tokens, redis.call('PTTL', key))
for i = 10 + had_events - first_event, #ARGV do redis.call('RPUSH', events, ARGV[i]) end
if ARGV[7] ~= '' then finish(key, ARGV[7], ARGV[8]) end
if ARGV[9] ~= '' then redis.call('HSET', key, 'history', ARGV[9]) end
return 1
"""
)
_CANCEL = (
    _COMMON
    + """
if redis.call('HEXISTS', KEYS[1], 'owner') == 1 then finish(KEYS[1], 'cancelled', ARGV[1]) end
return {redis.call('HGET', KEYS[1], 'response')}
"""
)


@dataclass(frozen=True)
class Ending:
    status: str
    response: bytes
    history: bytes = b""  # if a later response can follow this one


@dataclass
class Lease:
    """The right to write one background response, and how much of it has been written."""

    key: str
    owner: str = field(default_factory=lambda: secrets.token_hex(8))
    events: int = 0
    token_bytes: int = 0

    @property
    def tenant(self) -> str:
        return self.key.split(":")[-2]

    @property
    def response_id(self) -> str:
        return self.key.split(":")[-1]


@dataclass(frozen=True)
class Unfinished:
    """What any router needs to go on with a background response."""

    response: bytes
    body: bytes
    history: bytes
    request: bytes
    cached_tokens: int = 0
    tokens: Sequence[int] = ()


class ResponseStore:
    """Each call raises a `RequestError` of status 503 if Redis fails."""

    def __init__(self, url: str, expiry_s: int, fleet_name: str, errors: Counter) -> None:
        self._client = HurriedClient(url, "stored responses", "--response-store", _CALL_TIMEOUT_S)
        self._redis: Any = self._client.redis
        self._expiry_s, self._errors = expiry_s, errors
        self._queue = f"{_PREFIX}:unfinished:{fleet_name}"  # fleets may share a Redis
        self._warn_at = 0.0

    async def save(self, tenant: str, response_id: str, ending: Ending) -> None:
        key = _key(tenant, response_id)
        writes = self._redis.pipeline().hset(key, mapping=vars(ending)).expire(key, self._expiry_s)
        await self._call(writes.execute)

    async def read(self, tenant: str, response_id: str, *names: str) -> list[bytes | None]:
        key = _key(tenant, response_id)
        return list(await self._call(lambda: self._redis.hmget(key, names)))

    async def events(self, tenant: str, response_id: str, first: int) -> tuple[list[bytes], bool]:
        """Some events from the number `first` on, and whether more may come."""
        key = _key(tenant, response_id)
        reads = self._redis.pipeline().hget(key, "status")
        reads.lrange(f"{key}:events", first, first + _EVENTS_A_READ - 1)
        status, events = await self._call(reads.execute)
        return events, status == RUNNING.encode() or len(events) == _EVENTS_A_READ

    async def cancel(self, tenant: str, response_id: str, response: bytes) -> bytes | None:
        """Returns the response as it now stands: it may have ended meanwhile."""
        answer: list[bytes | None] = await self._run(_CANCEL, [_key(tenant, response_id)], response)
        return answer[0]

    async def delete(self, tenant: str, response_id: str) -> bool:
        key = _key(tenant, response_id)
        names = key, f"{key}:events", f"{key}:tokens"
        return bool(await self._call(lambda: self._redis.delete(*names)))

    async def begin(
        self, tenant: str, response_id: str, work: Unfinished, events: list[bytes]
    ) -> Lease:
        lease = Lease(key := _key(tenant, response_id), events=len(events))
        fields = {name: value for name, value in vars(work).items() if name != "tokens"}
        fields |= {"status": RUNNING, "owner": lease.owner, "queue": self._queue}
        writes = self._redis.pipeline().hset(key, mapping=fields).expire(key, self._expiry_s)
        writes.delete(f"{key}:events").rpush(f"{key}:events", *events)
        writes.expire(f"{key}:events", self._expiry_s).eval(_LEASE, 2, key, self._queue, LEASE_S)
        await self._call(writes.execute)
        return lease

    async def advance(
        self,
        lease: Lease,
        tokens: Sequence[int],
        events: Sequence[bytes],
        cached_tokens: int,
        ending: Ending | None = None,
        lease_s: float = LEASE_S,
    ) -> bool:
        """Add tokens with their events, and renew the lease. False once it is no longer ours."""
        packed = b"".join(token.to_bytes(4, "little") for token in tokens)
        ending = ending or Ending("", b"")
        held = await self._run(
            _ADVANCE,
            [lease.key, self._queue],
            *(lease.owner, lease_s, lease.events, lease.token_bytes, packed, cached_tokens),
            *(ending.status, ending.response, ending.history, *events),
        )
        lease.events += len(events)
        lease.token_bytes += len(packed)
        return bool(held)

    async def claim(self) -> tuple[Lease, Unfinished] | None:
        """A background response whose lease has run out."""
        lease = Lease("")
        if not (found := await self._run(_CLAIM, [self._queue], lease.owner, LEASE_S)):
            return None
        key, lease.events, packed, (response, body, history, request, cached_tokens) = found
        lease.key, lease.token_bytes = key.decode(), len(packed)
        tokens = [int.from_bytes(packed[at : at + 4], "little") for at in range(0, len(packed), 4)]
        return lease, Unfinished(response, body, history, request, int(cached_tokens), tokens)

    async def answers(self) -> bool:
        try:
            return bool(await self._call(self._redis.ping))
        except RequestError:
            return False

    async def warn_if_it_evicts(self) -> None:
        memory: dict[str, Any] = await self._call(lambda: self._redis.info("memory"))
        if memory.get("maxmemory") and (policy := memory.get("maxmemory_policy")) != "noeviction":
            log.warning("--response-store will lose responses when full: its policy is %s", policy)

    async def _run(self, script: str, keys: list[str], *values: object) -> Any:
        return await self._call(lambda: self._redis.eval(script, len(keys), *keys, *values))

    async def _call(self, call: Callable[[], Awaitable[T]]) -> T:
        async def answered() -> list[T]:
            try:
                return [await call()]
            except OutOfMemoryError:  # not an outage: reading and deleting still work
                return []

        if answer := await self._client.attempt(answered):
            return answer[0]
        self._errors.inc()
        if answer is not None and time.monotonic() >= self._warn_at:
            self._warn_at = time.monotonic() + _FULL_WARNING_GAP_S
            log.warning("--response-store is full; give it more memory, or lower --response-expiry")
        problem = "cannot be reached" if answer is None else "is full"
        raise RequestError(f"the response store {problem}", code="store_unavailable", status=503)


def _key(tenant: str, response_id: str) -> str:
    """Neither part has a colon, so no tenant can name another's key."""
    return f"{_PREFIX}:{tenant}:{response_id}"
