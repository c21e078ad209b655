"""What a node's first rank asks of each rank's share of the KV.

A rank's memory is numbered in *units*: one KV head of one block, in the layers of its stage.
"""

from msgspec import Struct

from .hashing import BlockHash
from .messages import Message
from .transfer import Destination

# For each of a list of units, from and to which of its bytes. None means that all are whole.
Spans = list[tuple[int, int]] | None


class Expect(Message, frozen=True, tag="Expect"):
    """The only call with a result, a `Destination`."""

    transport: str
    units: list[int]
    spans: Spans = None


class Forget(Message, frozen=True, tag="Forget"):
    destination: Destination


class Write(Message, frozen=True, tag="Write"):
    units: list[int]
    destination: Destination
    caller_host: str
    spans: Spans = None


class Fence(Message, frozen=True, tag="Fence"):
    transport: str


class Copy(Message, frozen=True, tag="Copy"):
    sources: list[int]
    targets: list[int]


class Label(Struct, frozen=True):
    name: BlockHash
    depth: int
    saved_at: int  # Unix nanoseconds


class Commit(Message, frozen=True, tag="Commit"):
    """These units on disk are whole copies of the blocks that their labels name."""

    units: list[int]
    labels: list[Label]


class Check(Message, frozen=True, tag="Check"):
    """Fails unless these units on disk can be read."""

    units: list[int]


KvCall = Expect | Forget | Fence | Write | Copy | Commit | Check


class LoadAdapter(Message, frozen=True, tag="LoadAdapter"):
    """For each rank's share of the model, rather than of the KV."""

    slot: int
    folder: str
    digest: str


class PrepareGrammar(Message, frozen=True, tag="PrepareGrammar"):
    """For the rank that samples."""

    grammar: str
