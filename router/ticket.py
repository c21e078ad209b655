"""A request as admission sees it, from its arrival to its last token."""

from dataclasses import dataclass, field
from itertools import count

from ..protocol.generation import Request
from .progress import Progress
from .view import NodeView

_arrivals = count()


@dataclass(eq=False)
class Ticket:
    request: Request
    progress: Progress
    party: object  # requests of one party share one turn
    tenant: str = ""
    weight: float = 1.0
    accepted: bool = False  # its client has been told so
    under_way: bool = False  # a node has taken it
    shunned: set[NodeView] = field(default_factory=set)  # nodes that have refused it
    last: NodeView | None = None  # the node that it has left
    arrival: int = field(default_factory=_arrivals.__next__)

    @property
    def refusable(self) -> bool:
        return not (self.accepted or self.under_way)

    @property
    def outputs(self) -> dict[int, list[int]] | None:
        """What a node needs to go on with it."""
        return self.progress.outputs if self.under_way else None

    @property
    def choices(self) -> int:
        return len(self.progress.outputs)

    @property
    def produced(self) -> int:
        """Tokens, for each unfinished choice."""
        return len(next(iter(self.progress.outputs.values()), ()))

    @property
    def tokens(self) -> int:
        """That need KV. Its choices share the prompt's."""
        return len(self.request.prompt) + self.choices * self.produced
