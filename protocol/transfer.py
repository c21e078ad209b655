"""What travels on the connection of one fetch. The receiver asks, and the holder writes.

receiver                    holder
Want      ->
          <-  Offer         again whenever it grows, and as a heartbeat
Pull      ->                the blocks travel by a transport, not on this connection
          <-  Written
(closes)                    unpins
"""

from typing import Annotated

from msgspec import Meta, Struct

from .hashing import BlockHash
from .messages import Count, Message


class Want(Message, frozen=True, tag="Want"):
    fetch_id: str
    fingerprint: str
    names: list[BlockHash]
    job: str | None = None


class Offer(Message, frozen=True, tag="Offer"):
    blocks: Count  # how many of the wanted, from the first, are pinned and ready
    started: bool  # the job has its own blocks, so reserving for it cannot deadlock
    final: bool
    cached_tokens: Count = 0  # that the job did not have to compute
    transports: tuple[str, ...] = ()
    ranks: Annotated[int, Meta(ge=1, le=1024)] = 1  # among which the holder's KV heads are split
    tail: Count = 0  # pages of the other cache groups, which follow `blocks` in a final offer
    # Its layers in each stage, which has that many `ranks`. Empty: it cannot cut a page by layer.
    stages: Annotated[tuple[Count, ...], Meta(max_length=1024)] = ()


class Destination(Struct, frozen=True):
    transport: str
    endpoint: bytes  # in the transport's own form
    blocks: list[Count]


class Pull(Message, frozen=True, tag="Pull"):
    start: Count  # among the wanted
    destination: Destination


class Written(Message, frozen=True, tag="Written"):
    """The write is over: nothing more of it can land."""

    intact: bool


class Settle(Message, frozen=True, tag="Settle"):
    """On a new connection: end that fetch, and answer `Written` once its write is over."""

    fetch_id: str
