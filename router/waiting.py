"""Admission on the event loop: a future for each request that waits."""

import asyncio
from collections.abc import Collection

from .admission import Admission
from .ticket import Ticket
from .view import NodeView


class WaitingRoom:
    def __init__(self, admission: Admission, nodes: Collection[NodeView]) -> None:
        self.admission, self._nodes = admission, nodes
        self._turns: dict[Ticket, asyncio.Future[bool]] = {}
        self._stirred = False

    def enter(self, ticket: Ticket) -> asyncio.Future[bool]:
        """Done at once if there is room. False means that no node could serve the request."""
        self.admission.enter(ticket)
        turn = self._turns[ticket] = asyncio.get_running_loop().create_future()
        self._admit()
        return turn

    def leave(self, ticket: Ticket) -> None:
        self._turns.pop(ticket, None)
        self.admission.leave(ticket)
        self.stir()

    def stir(self) -> None:
        """Look for room again, once for all that happens in this pass of the loop."""
        if self._turns and not self._stirred:
            self._stirred = True
            asyncio.get_running_loop().call_soon(self._admit)

    def _admit(self) -> None:
        self._stirred = False
        for ticket, has_room in self.admission.admit(self._nodes):
            self._turns.pop(ticket).set_result(has_room)
