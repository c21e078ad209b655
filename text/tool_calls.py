"""The ways in which models write tool calls, and one streaming parser for all of them."""

import base64
import hashlib
import json
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import msgspec

from .chat import JsonObject
from .stops import settled_length


@dataclass(frozen=True)
class CallFormat:
    """A call is a JSON object with a name and arguments. Formats differ in what surrounds it."""

    opener: str
    closer: str = ""
    arguments_key: str = "arguments"
    before: str = ""  # after the opener
    between: str = ""  # two calls that share an opener; without it, each call has its own
    after: str = ""  # before the closer
    bare: bool = False  # a reply that starts with a call may leave the opener out
    short_ids: bool = False  # the template accepts only ids of nine letters and digits

    @property
    def markers(self) -> list[str]:
        return [marker for marker in (self.opener, self.closer) if marker]

    def write(self, name: str, arguments: object) -> str:
        call = json.dumps({"name": name, self.arguments_key: arguments}, ensure_ascii=False)
        return f"{self.opener}{self.before}{call}{self.after}{self.closer}"

    def offer(self, tools: Sequence[JsonObject]) -> str:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = self.write("the tool's name", {"an argument": "its value"})
        return f"You can call these tools:\n{listed}\n\nTo call one, write:\n{example}"


CALL_FORMATS = {
    "hermes": CallFormat("<tool_call>", "</tool_call>", before="\n", after="\n"),
    "llama3_json": CallFormat(
        "<|python_tag|>", arguments_key="parameters", between="; ", bare=True
    ),
    "mistral": CallFormat("[TOOL_CALLS]", before="[", between=", ", after="]", short_ids=True),
}


def format_of_template(template: str) -> str:
    if "[TOOL_CALLS]" in template:
        return "mistral"
    if "<tool_call>" not in template and "ipython" in template:
        return "llama3_json"
    return "hermes"


def short_id(seed: bytes) -> str:
    return base64.b32encode(hashlib.sha256(seed).digest())[:9].decode()


class Call(msgspec.Struct):
    """A call, or a part of one. Only its first part has the id and the name."""

    index: int
    arguments: str
    id: str | None = None
    name: str | None = None


_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]*)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*'
)
_STRUCTURE = re.compile(r'\\.?|["{}]', re.DOTALL)


class CallParser:
    """Splits a reply into text and calls. What only looked like a call is given back as text.

    Arguments stream as they come when the name precedes them. Otherwise the call is held until
    its object closes.
    """

    def __init__(self, form: CallFormat, names: Collection[str], only_one: bool) -> None:
        self._form = form
        self._names = names
        self._only_one = only_one
        markers = "|".join(map(re.escape, form.markers))
        self._gap = re.compile(rf"(?:{markers}|[\s\[\],;])*")
        self._closing = re.compile(rf"[\s\]]*(?:{re.escape(form.closer)})?")
        self._step = self._read_gap if form.bare else self._read_text
        self._pending = ""
        self._after_call = False  # `_pending` directly follows a call
        # The scan of the object in `_pending`:
        self._start = self._scanned = self._depth = 0
        self._in_string = self._named = self._in_arguments = False
        self._text: list[str] = []
        self._calls: list[Call] = []
        self.count = 0
        self.done = False  # the one call that was allowed is complete

    def feed(self, text: str) -> tuple[str, list[Call]]:
        self._pending += text
        while not self.done and self._step():
            pass
        found = "".join(self._text), self._calls
        self._text, self._calls = [], []
        return found

    def flush(self) -> str:
        """The text still held when the reply ends. A call that was cut off is not text."""
        pending, self._pending = self._pending, ""
        return "" if self._named or self._after_call else pending

    # Each step returns whether the next one may find more in `_pending`.

    def _read_text(self) -> bool:
        before, opener, _ = self._pending.partition(self._form.opener)
        if not opener:
            before = before[: settled_length(before, [self._form.opener])]
        self._give_text(len(before.rstrip()))
        if opener:
            self._step = self._read_gap
        return bool(opener)

    def _read_gap(self) -> bool:
        settled = settled_length(self._pending, self._form.markers)
        gap = self._gap.match(self._pending, 0, settled)
        assert gap
        if gap.end() == settled:
            return False
        opened = self._after_call or self._form.opener in gap[0] or not gap[0].strip()
        if opened and self._pending[gap.end()] == "{":
            self._start = self._scanned = gap.end()
            self._step = self._read_object
        else:
            self._give_back(gap.end())
        return True

    def _read_object(self) -> bool:
        for mark in _STRUCTURE.finditer(self._pending, self._scanned):
            if mark[0] == "\\":  # the escaped character has not come yet
                self._advance(mark.start())
                return False
            if mark[0] == '"':
                self._in_string = not self._in_string
            elif mark[0] == "{" and not self._in_string:
                self._depth += 1
                if self._depth == 2 and not self._named:
                    self._begin_arguments(mark.start())
            elif mark[0] == "}" and not self._in_string:
                self._depth -= 1
                if self._depth == 1:
                    self._advance(mark.end())
                    self._in_arguments = False
                elif self._depth == 0:
                    self._end_object(mark.end())
                    return True
        self._advance(len(self._pending))
        return False

    def _advance(self, end: int) -> None:
        if self._in_arguments and end > self._scanned:
            self._calls.append(Call(self.count - 1, self._pending[self._scanned : end]))
        self._scanned = end

    def _begin_arguments(self, at: int) -> None:
        head = _HEAD.fullmatch(self._pending, self._start, at)
        if head and head[1] in self._names:
            self._begin_call(head[1], "")
            self._scanned, self._in_arguments = at, True

    def _begin_call(self, name: str, arguments: str) -> None:
        self._calls.append(Call(self.count, arguments, short_id(os.urandom(16)), name))
        self._named = True
        self.count += 1

    def _end_object(self, end: int) -> None:
        if not self._named:
            call = _whole_call(self._pending[self._start : end])
            if call is None or call[0] not in self._names:
                self._give_back(end)
                return
            self._begin_call(*call)
        self._pending = self._pending[end:]
        self._named, self._after_call, self.done = False, True, self._only_one
        self._step = self._read_gap

    def _give_back(self, end: int) -> None:
        """`_pending[:end]` is no call after all."""
        if self._after_call and (closing := self._closing.match(self._pending)):
            self._pending, end = self._pending[closing.end() :], end - closing.end()
        self._after_call = False
        self._give_text(end)
        self._step = self._read_text

    def _give_text(self, end: int) -> None:
        self._text.append(self._pending[:end])
        self._pending = self._pending[end:]


def _whole_call(source: str) -> tuple[str, str] | None:
    try:
        call = msgspec.json.decode(source)
    except (msgspec.MsgspecError, RecursionError):
        return None
    name, arguments = call.get("name"), call.get("arguments", call.get("parameters"))
    if not isinstance(name, str):
        return None
    if isinstance(arguments, str) and arguments:
        return name, arguments
    return name, msgspec.json.encode(arguments or {}).decode()
