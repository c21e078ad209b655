"""A time-out on a peer's silence, which does not count the time that we ourselves stood still."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

_TICK_S = 0.25


@asynccontextmanager
async def silence_timeout(seconds: float) -> AsyncIterator[Callable[[], None]]:
    """Raises `TimeoutError` unless what it yields is called every `seconds`.

    It counts ticks of the event loop. However long this process is stopped or busy, that is one
    tick, and what the peer sent meanwhile is read before the next.
    """
    loop, ticks = asyncio.get_running_loop(), 0
    timer: asyncio.TimerHandle

    def heard() -> None:
        nonlocal ticks
        ticks = 0

    def tick() -> None:
        nonlocal ticks, timer
        if ticks * _TICK_S >= seconds:
            timeout.reschedule(loop.time())
        else:
            ticks += 1
            timer = loop.call_later(_TICK_S, tick)

    async with asyncio.timeout(None) as timeout:
        timer = loop.call_later(_TICK_S, tick)
        try:
            yield heard
        finally:
            timer.cancel()
