from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from ..checkpoint.adapter_folder import AdapterFolder
    from ..common.tls import Tls

Disaggregation = Literal["auto", "always", "never"]


@dataclass(frozen=True)
class FleetSettings:
    model_name: str
    tokenizer_digest: str
    max_model_len: int
    secret: str = field(default="", repr=False)
    tls: "Tls | None" = None
    adapter_folder: "AdapterFolder | None" = None
    adapters: dict[str, str] = field(default_factory=dict)  # digests, by name
    disaggregate: Disaggregation = "auto"
    rebalance: bool = False
    silence_s: float = 4.0  # a node that says nothing for this long is given up
    node_wait_s: float = 20.0  # how long a request waits when no node can take it
    queue_timeout_s: float | None = None  # how long a new request waits for room
    max_unread: int = 65_536  # of a request's tokens and their alternatives; then it pauses
    startup_wait_s: float = 3.0  # from the first node until ready, if others are still missing
