"""Whether a node can take one more request, and see it through unpreempted. No clock or I/O."""

from collections.abc import Collection

from ..protocol.cluster import Load
from .ticket import Ticket
from .view import NodeView

_MARGIN = 1.25  # on the expected length of a reply


class ReplyLength:
    """How long a reply runs if `max_tokens` lets it: a running mean."""

    tokens = 256.0

    def note(self, tokens: int, *, cut_short: bool) -> None:
        if not cut_short or tokens > self.tokens:
            self.tokens += (tokens - self.tokens) / 20

    def left(self, ticket: Ticket) -> float:
        """The tokens that each of its choices may be expected to add."""
        produced = ticket.produced
        length = min(ticket.request.sampling.max_tokens, _MARGIN * max(self.tokens, produced))
        return length - produced


class Room:
    """One node's seats and blocks, and this router's requests among them."""

    def __init__(self, node: NodeView, replies: ReplyLength) -> None:
        self.node, self._replies = node, replies
        self.tickets: dict[Ticket, None] = {}
        self.unsent: dict[Ticket, None] = {}  # of those, the ones that the node's load lacks
        self._refused: tuple[Ticket, Load, int] | None = None

    def takes(self, ticket: Ticket) -> bool:
        load = self.node.load
        if load.queued + len(self.unsent) >= self.node.info.max_queued and not ticket.under_way:
            return False
        question = ticket, load, len(self.tickets)
        if question == self._refused:
            return False
        if self._fits_beside_all(ticket) or self._fits_by_preempting(ticket):
            return True
        self._refused = question
        return False

    def _room_for(self, ticket: Ticket) -> int:
        return self.node.room_for(ticket.tokens)

    def _fits_beside_all(self, ticket: Ticket) -> bool:
        load, size = self.node.load, self.node.info.fingerprint.block_size
        tokens = (load.active_blocks + load.wanted_blocks) * size
        tokens += sum(map(self._room_for, self.unsent))
        seats = load.sequences + sum(other.choices for other in self.unsent)
        return self._fits(ticket, self.tickets, seats, tokens)

    def _fits_by_preempting(self, ticket: Ticket) -> bool:
        priority = ticket.request.priority
        peers = [other for other in self.tickets if other.request.priority <= priority]
        if len(peers) == len(self.tickets) and self.node.load.last_priority <= priority:
            return False
        seats, tokens = sum(peer.choices for peer in peers), sum(map(self._room_for, peers))
        return not peers or self._fits(ticket, peers, seats, tokens)

    def _fits(self, ticket: Ticket, known: Collection[Ticket], seats: int, tokens: int) -> bool:
        """Beside `seats` sequences that hold `tokens`, of which the `known` are this router's."""
        info, size = self.node.info, self.node.info.fingerprint.block_size
        seats, tokens = seats + ticket.choices, tokens + self._room_for(ticket)
        if seats > info.max_num_seqs:
            return False
        spare = info.num_blocks * size - tokens
        if spare >= seats * (_MARGIN * self._replies.tokens + size):
            return True  # most answers of a fleet that is not full end here
        lacking = self._peak_growth([*known, ticket], seats, tokens) + seats * size / 2 - spare
        return lacking <= 0 or any(_share(ticket, other, int(lacking) + size) for other in known)

    def _peak_growth(self, tickets: list[Ticket], seats: int, tokens: int) -> float:
        """The most tokens that they will add, as all grow in step and each frees its own in turn.

        Other routers' requests are taken to be like these.
        """
        growing = sum(ticket.choices for ticket in tickets)
        scale = max(seats / max(growing, 1), 1)
        unshared = min(tokens / (scale * sum(map(self._room_for, tickets))), 1)
        ends = sorted((self._replies.left(t), t.choices, self._room_for(t)) for t in tickets)
        peak = freed = 0.0
        for steps, choices, held in ends:
            peak = max(peak, growing * steps - freed)
            growing, freed = growing - choices, freed + held * unshared
        return scale * peak


def _share(one: Ticket, other: Ticket, tokens: int) -> bool:
    """Whether their first `tokens` have the same KV."""
    ours, theirs = one.request, other.request
    return (
        tokens <= min(len(ours.prompt), len(theirs.prompt))
        and ours.prompt[tokens - 1] == theirs.prompt[tokens - 1]  # spares most of the copying
        and (ours.cache_salt, ours.adapter) == (theirs.cache_salt, theirs.adapter)
        and ours.prompt[:tokens] == theirs.prompt[:tokens]
    )
