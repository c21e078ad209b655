"""The router's queue. A request waits here until a node has room to generate it. No clock or I/O.

On a node it would wait with its prompt computed, until the prefill node needed those blocks back.
"""

from collections.abc import Callable, Collection, Iterator
from itertools import islice

from ..common.errors import RequestError
from .dispatch import Candidates
from .placement import queue_s
from .room import ReplyLength, Room
from .shares import Shares
from .ticket import Ticket
from .view import NodeView

_LOOK_AHEAD = 16  # parties, for one that can use a node which those before it cannot
_BACKLOG_S = 1.0  # of prompts; enough to keep a node busy
_LENT = 0.75  # of a prefill node's seats and blocks, at most


class Admission:
    def __init__(self, nodes_for: Callable[[Ticket], list[Candidates]]) -> None:
        self.replies = ReplyLength()
        self._nodes_for, self.shares = nodes_for, Shares()
        self._rooms: dict[NodeView, Room] = {}  # those that hold a ticket
        self._booked: dict[Ticket, Room] = {}

    @property
    def waiting(self) -> int:
        return self.shares.waiting

    def enter(self, ticket: Ticket) -> None:
        """Queue it, in the place that its arrival gives it."""
        if ticket.refusable and (nodes := _generators(self._nodes_for(ticket))):
            places = sum(max(node.info.max_queued - node.load.queued, 0) for node in nodes)
            if self.waiting >= places and not self.shares.is_within_its_share(ticket, places):
                raise RequestError("every node's queue is full", code="overloaded", status=429)
        self.shares.add(ticket)

    def likeliest_node(self, ticket: Ticket) -> NodeView | None:
        """The emptiest of those that could generate it."""
        nodes = _generators(self._nodes_for(ticket))
        return min(nodes, key=lambda n: n.load.active_blocks / n.info.num_blocks, default=None)

    def has_company(self, ticket: Ticket) -> bool:
        """Whether its party has another request here, waiting or running."""
        return self.shares.size_of_party(ticket) > 1

    def admit(self, fleet: Collection[NodeView]) -> Iterator[tuple[Ticket, bool]]:
        """Those whose wait is over: true if room is held for it, false if no node could do."""
        awaited: set[NodeView] = set()  # nothing overtakes, or a long request could wait for ever
        while turn := self._next_turn(fleet, awaited):
            yield turn

    def with_room(self, ticket: Ticket, group: Candidates) -> Candidates:
        """Where an admitted request may be placed."""
        held = self._booked[ticket].node
        nodes = [node for node in group.generators if node is held or self._takes(node, ticket)]
        if not nodes and held in group.spare:
            return Candidates([held], [], group.holders)
        return Candidates(nodes, group.prefillers, group.holders)

    def placed(self, ticket: Ticket, node: NodeView) -> None:
        self._unbook(ticket)
        self._book(ticket, node)

    def leave(self, ticket: Ticket) -> None:
        """Free its place in the queue, or its room, if it has either."""
        self.shares.discard(ticket)
        self._unbook(ticket)

    def _next_turn(
        self, fleet: Collection[NodeView], awaited: set[NodeView]
    ) -> tuple[Ticket, bool] | None:
        for ticket in islice(self.shares.line(), _LOOK_AHEAD):
            if not (groups := self._nodes_for(ticket)):
                self.shares.discard(ticket)
                return ticket, False
            if self.shares.is_served(ticket) and _are_backlogged(groups, self._rooms):
                continue  # its prompts would stand between the nodes and whoever comes next
            idle = [n for group in groups for n in group.spare if self._can_lend(n, ticket)]
            nodes = [node for node in _generators(groups) + idle if node not in awaited]
            if node := next((node for node in nodes if self._takes(node, ticket)), None):
                self.shares.admit(ticket)
                self._book(ticket, node).unsent[ticket] = None
                return ticket, True
            awaited.update(nodes)
            if all(node in awaited or node.info.role == "prefill" for node in fleet):
                break
        return None

    def _can_lend(self, node: NodeView, ticket: Ticket) -> bool:
        """A prefill node with no prompt to compute, which would still have room for the next."""
        info, load, room = node.info, node.load, self._rooms.get(node)
        if load.queued_tokens or (room and room.unsent):
            return False
        tokens = node.room_for(ticket.tokens) + ticket.choices * self.replies.left(ticket)
        blocks = load.active_blocks + tokens / info.fingerprint.block_size
        seats = load.sequences + ticket.choices
        return max(seats / info.max_num_seqs, blocks / info.num_blocks) <= _LENT

    def _takes(self, node: NodeView, ticket: Ticket) -> bool:
        if room := self._rooms.get(node):
            return room.takes(ticket)
        # One is always let in: it may be too large for any estimate, and other routers' smaller
        # requests must not take every gap.
        return ticket.under_way or node.load.queued < node.info.max_queued

    def _book(self, ticket: Ticket, node: NodeView) -> Room:
        room = self._rooms.get(node) or Room(node, self.replies)
        self._rooms[node] = self._booked[ticket] = room
        room.tickets[ticket] = None
        return room

    def _unbook(self, ticket: Ticket) -> None:
        if room := self._booked.pop(ticket, None):
            del room.tickets[ticket]
            room.unsent.pop(ticket, None)
            if not room.tickets:
                del self._rooms[room.node]


def _generators(groups: list[Candidates]) -> list[NodeView]:
    return [node for group in groups for node in group.generators]


def _are_backlogged(groups: list[Candidates], rooms: dict[NodeView, Room]) -> bool:
    """Whether the nodes that compute prompts have enough of them, with those about to be sent."""
    nodes = [node for group in groups for node in group.prefillers or group.generators]
    unsent = sum(ticket.tokens for room in rooms.values() for ticket in room.unsent)
    return all(
        queue_s(node) + unsent / len(nodes) / node.load.rates.compute_tokens_per_s > _BACKLOG_S
        for node in nodes
    )
