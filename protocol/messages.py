"""What travels between a router and a node. Unknown fields are ignored, so releases can overlap."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from .cluster import Load, Role
from .generation import Request, Token
from .hashing import BlockHash
from .images import Image
from .pooling import Text

Count = Annotated[int, Meta(ge=0)]


class Message(Struct, frozen=True, omit_defaults=True):
    """Each kind spells out its tag, which other releases read, so that its class may be renamed."""


class Address(Struct, frozen=True):
    """One life of one node. After a restart, the same host and port are a stranger's."""

    host: str
    port: int
    boot_id: str


class Source(Struct, frozen=True):
    """Where to fetch a prompt's KV: from a node's cache, or from a prefill job as it runs."""

    holder: Address
    tokens: Count  # how many the router expects it to have
    job: str | None = None
    keeps: bool = False  # the holder's copy is the one to stay cached, not the receiver's


class Generate(Message, frozen=True, tag="Generate"):
    key: str  # names one attempt at one request
    request: Request
    source: Source | None = None
    outputs: dict[int, list[int]] | None = None  # to resume: each unfinished choice's tokens
    waited_s: float = 0.0  # in the router, for the node's metric of queue time
    shared_tokens: Count = 0  # how many lead another prompt too, which is worth a snapshot


class Prefill(Message, frozen=True, tag="Prefill"):
    key: str
    tokens: list[int]
    priority: int = 0
    cache_salt: str = ""
    source: Source | None = None
    adapter: str = ""
    keeps: bool = False  # as in `Source`
    images: tuple[Image, ...] = ()
    adapter_name: str = ""  # as in `Request`
    shared_tokens: Count = 0  # as in `Generate`


class Pool(Message, frozen=True, tag="Pool"):
    """Asks a node that lists the feature `pooling` for each text's vector."""

    key: str
    texts: list[Text]
    priority: int = 0


class Cancel(Message, frozen=True, tag="Cancel"):
    key: str
    choice: int | None = None


class ImageWanted(Message, frozen=True, tag="ImageWanted"):
    """The node has to compute one of an order's images."""

    key: str
    index: Count


class ImageFile(Message, frozen=True, tag="ImageFile"):
    key: str
    index: Count
    file: bytes


class Watch(Message, frozen=True, tag="Watch"):
    """Opens a router's link. It may be sent again, to change the setting."""

    holdings: bool  # whether to send `Holdings`, which a router without Redis needs


class Assign(Message, frozen=True, tag="Assign"):
    """Asks a node that lists the feature `roles` to take this one."""

    role: Role


class Timings(Struct, frozen=True):
    """What happened on the generating node before its first token."""

    cached_tokens: int
    queue_s: float  # until it had blocks, which includes a prefill node's queue
    transfer_s: float  # the part that did not overlap with computing


ADAPTER_CHANGED = "adapter_changed"  # the code of a node whose files lack the request's digest


class Failure(Struct, frozen=True):
    kind: Literal["invalid", "overloaded", "unable"]  # only the first is the request's own fault
    message: str
    param: str | None = None
    code: str | None = None


class Output(Struct, frozen=True, omit_defaults=True):
    """The first for a key accepts the request, unless it is a failure."""

    key: str
    tokens: list[Token] = []
    timings: Timings | None = None
    failure: Failure | None = None
    preemptions: int = 0
    queued: bool = False  # the node is not computing it; another output will say when it is
    vectors: bytes | None = None  # the answer to a `Pool`: a row for each text


class Report(Message, frozen=True, tag="Report"):
    """One for each step; without outputs, a heartbeat."""

    load: Load
    received: int  # how many of this link's submissions `load` includes
    outputs: list[Output] = []


class Holdings(Message, frozen=True, tag="Holdings"):
    """Changes to the blocks that a node holds, by their short index names."""

    stored: list[BlockHash]
    evicted: list[BlockHash]


ToNode = Generate | Prefill | Pool | Cancel
ToRouter = Report | Holdings
