"""What a node's first rank asks of each rank's share of the KV.

A rank's memory is numbered in *units*: one KV head of one block.
"""

from .messages import Message
from .transfer import Destination


class Expect(Message, frozen=True, tag="Expect"):
    """The only call with a result, a `Destination`."""

    transport: str
    units: list[int]


class Forget(Message, frozen=True, tag="Forget"):
    destination: Destination


class Write(Message, frozen=True, tag="Write"):
    units: list[int]
    destination: Destination
    caller_host: str


class Copy(Message, frozen=True, tag="Copy"):
    sources: list[int]
    targets: list[int]


KvCall = Expect | Forget | Write | Copy
