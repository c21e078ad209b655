"""Connections to a Redis that the fleet can do without."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar
from urllib.parse import urlsplit

from redis import RedisError
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from ..common.errors import StartupError

log = logging.getLogger(__name__)

FAILURES = (RedisError, OSError)
_CALL_TIMEOUT_S = 0.25
_REST_S = 2.0  # how long a router does without Redis after it has failed
_CALLS_AT_ONCE = 32  # each takes a connection, and the client refuses to open over a hundred

T = TypeVar("T")


class Client:
    """A connection that logs each outage once, and never the password."""

    def __init__(self, url: str, purpose: str, flag: str = "--redis-url") -> None:
        try:
            parts = urlsplit(url)
            if "@" in parts.path + parts.query + parts.fragment:
                raise ValueError("the password would be taken for the address")
            self.where = f"{parts.hostname or parts.path} port {parts.port or 6379}"
            self.redis = Redis.from_url(
                url, socket_timeout=5, socket_connect_timeout=2, retry=Retry(NoBackoff(), 1)
            )
            self.redis.connection_pool.make_connection()  # opens nothing, but checks the options
        except (ValueError, TypeError, RedisError):  # its text may quote the password
            raise StartupError(
                f"{flag} must look like redis://[:password@]host[:port][/db], or rediss://…; "
                "percent-encode any of / ? # @ in the password"
            ) from None
        self.up, self._purpose = True, purpose

    def worked(self) -> None:
        if not self.up:
            log.info("Redis at %s is back, for %s", self.where, self._purpose)
        self.up = True

    async def failed(self, error: Exception) -> None:
        if self.up:
            message = "Redis at %s failed, going on without it for %s: %r"
            log.warning(message, self.where, self._purpose, error)
        self.up = False
        # After a failover, only a new connection reaches the new primary.
        with suppress(*FAILURES):
            await self.redis.connection_pool.disconnect(inuse_connections=False)


class HurriedClient(Client):
    """For calls that a request waits for."""

    def __init__(
        self, url: str, purpose: str, flag: str = "--redis-url", timeout_s: float | None = None
    ) -> None:
        super().__init__(url, purpose, flag)
        self._retry_at, self._timeout_s = 0.0, timeout_s or _CALL_TIMEOUT_S
        self._turns = asyncio.Semaphore(_CALLS_AT_ONCE)

    async def attempt(self, call: Callable[[], Awaitable[T]]) -> T | None:
        """None if Redis fails, or has just failed."""
        async with self._turns:
            if not self.up:
                if time.monotonic() < self._retry_at:
                    return None
                self._retry_at = time.monotonic() + _REST_S  # one request finds out, not all
            try:
                async with asyncio.timeout(self._timeout_s):
                    answer = await call()
            except FAILURES as error:
                self._retry_at = time.monotonic() + _REST_S
                await self.failed(error)
                return None
        self.worked()
        return answer
