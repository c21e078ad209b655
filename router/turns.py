"""The order among one tenant's waiting requests of one priority. No clock or I/O."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import attrgetter

from .ticket import Ticket

_rank, _arrival = attrgetter("rank"), attrgetter("arrival")


@dataclass(eq=False)
class _Party:
    waiting: list[Ticket] = field(default_factory=list)  # the oldest first
    admitted: set[Ticket] = field(default_factory=set)

    @property
    def rank(self) -> tuple[int, int]:
        """Lower goes first. The first term is the share of the fleet that it has already."""
        return len(self.admitted), self.waiting[0].arrival


class Turns:
    """The party with the fewest requests running goes first, then the oldest.

    So requests of one prompt go in order of arrival, and one of many prompts gets what they leave,
    but always one place.
    """

    def __init__(self) -> None:
        self.waiting = self.running = 0
        self._parties: dict[object, _Party] = {}
        self._line: list[_Party] = []  # those with a request that waits, by rank

    def at(self, place: int) -> Ticket | None:
        """The next request of the party that has this place in the line."""
        return self._line[place].waiting[0] if place < len(self._line) else None

    def is_served(self, ticket: Ticket) -> bool:
        """Whether its party has a request running."""
        return bool(self._parties[ticket.party].admitted)

    def size_of_party(self, ticket: Ticket) -> int:
        party = self._parties.get(ticket.party)
        return len(party.waiting) + len(party.admitted) if party else 0

    def add(self, ticket: Ticket) -> None:
        with self._party_of(ticket) as party:
            insort(party.waiting, ticket, key=_arrival)

    def admit(self, ticket: Ticket) -> None:
        with self._party_of(ticket) as party:
            party.waiting.remove(ticket)
            party.admitted.add(ticket)

    def discard(self, ticket: Ticket) -> None:
        with self._party_of(ticket) as party:
            party.admitted.discard(ticket)
            if ticket in party.waiting:
                party.waiting.remove(ticket)

    @contextmanager
    def _party_of(self, ticket: Ticket) -> Iterator[_Party]:
        """Takes it out of the line while its rank changes."""
        party = self._parties.pop(ticket.party, None) or _Party()
        if party.waiting:
            del self._line[bisect_left(self._line, party.rank, key=_rank)]
        self.waiting -= len(party.waiting)
        self.running -= len(party.admitted)
        yield party
        self.running += len(party.admitted)
        self.waiting += len(party.waiting)
        if party.waiting:
            insort(self._line, party, key=_rank)
        if party.waiting or party.admitted:
            self._parties[ticket.party] = party
