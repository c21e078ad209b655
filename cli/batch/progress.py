"""How far a batch is, on standard error: in place at a terminal, and as lines in a log."""

import asyncio
import sys
import time
from datetime import timedelta
from typing import NoReturn

from ..logs import one_line
from .results import Tally

_EVERY_S = 10.0


class Progress:
    def __init__(self, tally: Tally) -> None:
        self._tally, self._done_before = tally, tally.done
        self._started, self._waited_at = time.monotonic(), float("-inf")
        self._in_place = sys.stderr.isatty()

    async def follow(self) -> NoReturn:
        while True:
            self._print(self._state() + self._pace(), stays=not self._in_place)
            await asyncio.sleep(0.5 if self._in_place else _EVERY_S)

    def waiting(self, reason: str) -> None:
        if (now := time.monotonic()) - self._waited_at >= _EVERY_S:
            self._waited_at = now
            self._print(f"waiting for the server: {one_line(reason)}")

    def close(self) -> None:
        self._print(self._state())

    def _state(self) -> str:
        tally = self._tally
        return f"{tally.done:,} of {tally.total:,} done, {tally.failed:,} failed"

    def _pace(self) -> str:
        if not (new := self._tally.done - self._done_before):
            return ""
        rate = new / (time.monotonic() - self._started)
        left = timedelta(seconds=round(max(self._tally.total - self._tally.done, 0) / rate))
        return f"; {rate:,.1f} a second, about {left} left"

    def _print(self, text: str, stays: bool = True) -> None:
        erase = "\r\x1b[K" if self._in_place else ""
        print(erase + text, end="\n" if stays else "", file=sys.stderr, flush=True)
