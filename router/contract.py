"""What the public API needs from the fleet behind it."""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from ..common.errors import RequestError
from ..protocol.generation import Request, Token
from ..protocol.messages import Timings
from .progress import Progress
from .tenancy.bill import Bill


class Trace(Protocol):
    """Hears what happens to one run."""

    def placed(self, facts: Mapping[str, object]) -> None: ...

    def computed(self, timings: Timings) -> None:
        """The node that it was last placed on has made its first tokens."""

    def moved(self, cause: str) -> None: ...

    def end(self, progress: Progress, error: RequestError | None, preemptions: int) -> None: ...


@dataclass(frozen=True)
class Caller:
    """Who asked."""

    request_id: str  # the reply's x-request-id; the runs of a request with several prompts share it
    traceparent: str | None
    gateway_id: str | None = None  # the x-request-id that the request came with
    bill: Bill | None = None  # with tenants
    trace: Callable[[Request], Trace] | None = None  # if the request is being traced
    party: object = field(default_factory=object)  # its runs share one turn in the queue
    accepted: bool = False  # it is too late to turn it away, so its runs wait out any overload


class Run(Protocol):
    """One request in progress."""

    decode_node: str  # URLs
    prefill_node: str | None
    cached_tokens: int  # known once the first tokens have come

    def __aiter__(self) -> AsyncIterator[list[Token]]:
        """Tokens as they come, each choice's in order, until every choice has finished.

        Raises `RequestError` if the fleet cannot finish the request.
        """

    def stop_choice(self, choice: int) -> None:
        """Finish a choice early, as a stop string does. Later batches hold none of its tokens."""

    def close(self) -> None:
        """Free all that the request holds. Always call it; a second call does nothing."""


class Fleet(Protocol):
    @property
    def ready(self) -> bool: ...

    @property
    def context_tokens(self) -> int:
        """The longest prompt plus output that some node can hold."""

    @property
    def adapters(self) -> dict[str, str]:
        """The digest of each LoRA adapter, by its name."""

    async def start(self, request: Request, caller: Caller, produced: Sequence[int] = ()) -> Run:
        """Place a request and send it, or raise `RequestError`. Output ends with the context.

        A request with one choice goes on after the tokens that an earlier run has `produced`.
        """

    def describe(self) -> dict[str, Any]:
        """The body of `/cluster`."""
