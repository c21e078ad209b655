"""What the Anthropic and Responses dialects share: one choice, written as a row of blocks."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec
from msgspec import Struct

from ...text.chat import JsonObject
from ...text.options import CacheSalt, Count, Options, Priority, Share, Temperature, TopK
from ...text.reader import Delta
from ...text.request_builder import Job
from .dialect import Reply, encode

Kind = Literal["reasoning", "text", "call"]


class BlockBody(Struct, kw_only=True, forbid_unknown_fields=True):
    model: str | None = None
    stream: bool = False
    temperature: Temperature | None = None
    top_p: Share | None = None
    top_k: TopK | None = None
    seed: int | None = None
    thinking_token_budget: Count | None = None
    priority: Priority = 0
    cache_salt: CacheSalt = ""
    enable_thinking: bool | None = None
    chat_template_kwargs: JsonObject = {}

    def options(self, **others: Any) -> Options:
        shared = set(BlockBody.__struct_fields__) & set(Options.__struct_fields__)
        return Options(**{name: getattr(self, name) for name in shared} | others)


@dataclass
class Block:
    index: int
    kind: Kind
    call_id: str = ""
    name: str = ""
    parts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.parts)


def parsed_arguments(text: str) -> JsonObject:
    try:
        return msgspec.json.decode(text, type=JsonObject)
    except (msgspec.MsgspecError, RecursionError):  # not begun, cut off or malformed
        return {}


class BlockReply(Reply):
    def __init__(self, job: Job, stream: bool) -> None:
        super().__init__([job], stream)
        self.blocks: list[Block] = []
        self.last = Delta(0, ())
        self.reasoning_tokens = 0

    @abstractmethod
    def _block_started(self, block: Block) -> bytes: ...

    @abstractmethod
    def _block_grew(self, block: Block, text: str) -> bytes: ...

    @abstractmethod
    def _block_ended(self, block: Block) -> bytes: ...

    @abstractmethod
    def _body(self) -> object: ...

    def events(self, delta: Delta) -> bytes:
        events = b""
        for block, is_new, text in self._take(delta):
            if is_new and block.index:
                events += self._block_ended(self.blocks[-2])
            if is_new:
                events += self._block_started(block)
            if text:
                events += self._block_grew(block, text)
        if delta.finish and self.blocks:
            events += self._block_ended(self.blocks[-1])
        return events

    def whole(self, deltas: list[Delta]) -> Iterator[bytes]:
        self.take_all(deltas)
        yield encode(self._body())

    def take_all(self, deltas: list[Delta]) -> None:
        """A second call does nothing."""
        for delta in () if self.last.finish else deltas:
            list(self._take(delta))

    def _take(self, delta: Delta) -> Iterator[tuple[Block, bool, str]]:
        """Add to the blocks. Yields each that grows, whether it is new, and its new text."""
        self.last = delta
        if delta.reasoning:
            self.reasoning_tokens += 1
            yield self._add("reasoning", delta.reasoning)
        calls = list(delta.calls)
        while calls and not calls[0].id:  # one token may end a call and begin the text after it
            yield self._add("call", calls.pop(0).arguments)
        if delta.text:
            yield self._add("text", delta.text)
        for call in calls:
            yield self._add("call", call.arguments, call.id or "", call.name or "")

    def _add(
        self, kind: Kind, text: str, call_id: str = "", name: str = ""
    ) -> tuple[Block, bool, str]:
        is_new = bool(call_id) or not self.blocks or self.blocks[-1].kind != kind
        if is_new:
            self.blocks.append(Block(len(self.blocks), kind, call_id, name))
        self.blocks[-1].parts.append(text)
        return self.blocks[-1], is_new, text
