"""A connection between two processes of one node, on which silence counts as a death."""

import asyncio
from typing import Any, NoReturn

from ..common.errors import RankLostError
from ..protocol.connection import Connection
from ..protocol.messages import Message

_TICK_S = 0.25
_MAX_FRAME_BYTES = 2**32  # one step may bring many long histories


class Beat(Message, frozen=True, tag="Beat"):
    pass


class RankLink:
    def __init__(self, connection: Connection, peer: str, timeout_s: float) -> None:
        self.connection, self.send, self.peer = connection, connection.send, peer
        self.is_beating = asyncio.Event()  # the other end is
        self._timeout_s, self._silent_s = timeout_s, 0.0

    async def receive(self, kind: Any) -> Any:
        while True:
            message = await self.connection.receive(kind | Beat, _MAX_FRAME_BYTES)
            self._silent_s = 0
            if not isinstance(message, Beat):
                return message
            self.is_beating.set()

    async def beat(self) -> NoReturn:
        """The leader begins once the node serves, since loading can hold up any process for long.

        Silence is counted in ticks, so that time for which we stood still is not the peer's.
        """
        while self._silent_s <= self._timeout_s:
            self.send(Beat())
            await asyncio.sleep(_TICK_S)
            self._silent_s += _TICK_S
        raise RankLostError(f"{self.peer} has been silent for {self._timeout_s:g} s")

    async def beat_back(self) -> NoReturn:
        await self.is_beating.wait()
        await self.beat()
