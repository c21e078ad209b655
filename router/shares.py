"""Tenants take turns by tokens served over weight (arXiv:2401.00588). No clock or I/O.

Each priority has counters of its own: a tenant's urgent or idle work is not held against the rest.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from .ticket import Ticket
from .turns import Turns

_served = attrgetter("served")


@dataclass(eq=False)
class _Share:
    turns: Turns = field(default_factory=Turns)
    weight: float = 1.0
    served: float = 0.0  # tokens over weight


@dataclass
class _Level:
    shares: dict[str, _Share] = field(default_factory=dict)
    waiting: dict[_Share, None] = field(default_factory=dict)  # those with a request that waits
    tickets: set[Ticket] = field(default_factory=set)
    last: _Share | None = None  # to have had a request admitted


class Shares:
    """Without tenants, all requests are of one share."""

    def __init__(self) -> None:
        self.waiting = 0
        self._levels: dict[int, _Level] = {}  # by priority

    def line(self) -> Iterator[Ticket]:
        """By priority; then each tenant's first party, the least served first; then its second."""
        for priority in sorted(self._levels):
            shares, place = sorted(self._levels[priority].waiting, key=_served), 0
            while tickets := [ticket for each in shares if (ticket := each.turns.at(place))]:
                yield from tickets
                place += 1

    def waiting_of(self, tenant: str) -> int:
        levels = list(self._levels.values())  # a scrape comes from another thread
        shares = (level.shares.get(tenant) for level in levels)
        return sum(share.turns.waiting for share in shares if share)

    def is_within_its_share(self, ticket: Ticket, places: int) -> bool:
        """Whether its tenant has less than its part of these places in the queue."""
        weights = {
            tenant: share.weight
            for level in self._levels.values()
            for tenant, share in level.shares.items()
            if share.turns.waiting
        } | {ticket.tenant: ticket.weight}
        return self.waiting_of(ticket.tenant) < places * ticket.weight / sum(weights.values())

    def is_served(self, ticket: Ticket) -> bool:
        """Whether its tenant, or else its party, has a request of its priority running."""
        turns = self._share(ticket).turns
        return turns.running > 0 if ticket.tenant else turns.is_served(ticket)

    def size_of_party(self, ticket: Ticket) -> int:
        level = self._levels.get(ticket.request.priority)
        share = level.shares.get(ticket.tenant) if level else None
        return share.turns.size_of_party(ticket) if share else 0

    def add(self, ticket: Ticket) -> None:
        level = self._levels.setdefault(ticket.request.priority, _Level())
        share = level.shares.setdefault(ticket.tenant, _Share())
        if share not in level.waiting:  # it saves nothing up while it asks for less than its share
            behind = min(level.waiting, key=_served, default=level.last or share)
            share.served = max(share.served, behind.served)
            level.waiting = {share: None} | level.waiting  # of equals, the newcomer goes first
        share.weight = ticket.weight
        share.turns.add(ticket)
        level.tickets.add(ticket)
        self.waiting += 1

    def admit(self, ticket: Ticket) -> None:
        level, share = self._levels[ticket.request.priority], self._share(ticket)
        share.turns.admit(ticket)
        self.waiting -= 1
        level.last = share
        if not share.turns.waiting:
            del level.waiting[share]
        if not ticket.under_way:  # a move is not its tenant's doing
            self.charge(ticket, len(ticket.request.prompt))

    def charge(self, ticket: Ticket, tokens: int) -> None:
        share = self._share(ticket)
        share.served += tokens / share.weight

    def discard(self, ticket: Ticket) -> None:
        level = self._levels.get(ticket.request.priority)
        if not level or ticket not in level.tickets:
            return
        share = self._share(ticket)
        self.waiting -= share.turns.waiting
        share.turns.discard(ticket)
        self.waiting += share.turns.waiting
        if not share.turns.waiting:
            level.waiting.pop(share, None)
        level.tickets.remove(ticket)
        if not level.tickets:
            del self._levels[ticket.request.priority]

    def _share(self, ticket: Ticket) -> _Share:
        return self._levels[ticket.request.priority].shares[ticket.tenant]
