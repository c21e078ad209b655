"""Splitting a reply into text and tool calls, in any format, while it is written."""

import base64
import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress

import msgspec

from .chat import JsonObject
from .stops import settled_length
from .syntax.calls import CallFormat
from .syntax.scanner import EndOfText, Scanner, Steps


def short_id(seed: bytes) -> str:
    return base64.b32encode(hashlib.sha256(seed).digest())[:9].decode()


class Call(msgspec.Struct):
    """A call, or a part of one. Only its first part has the id and the name."""

    index: int
    arguments: str
    id: str | None = None
    name: str | None = None


class CallParser:
    """What only looked like a call is given back as text. A call that was cut off is not."""

    def __init__(self, form: CallFormat, tools: Mapping[str, JsonObject], only_one: bool) -> None:
        self.tools = tools
        self._form = form
        self._only_one = only_one or form.ends_reply
        self._triggers = [form.opener, *form.other_openers]
        heads = tuple(form.call.fixed_texts)
        self._openers = [each for each in self._triggers if not _starts_any(heads, each)]
        self._closers = list(filter(None, [form.closer, form.after.strip()]))
        self._scanner = Scanner()
        self._steps = self._read()
        self._after_call = False  # all that is held belongs to calls
        self._text: list[str] = []
        self._calls: list[Call] = []
        self.count = 0
        self.done = False  # the one call that was allowed is complete

    def feed(self, text: str, finish: str | None = None) -> tuple[str, list[Call]]:
        """`finish` is why the reply ends with this text, if it does."""
        self._scanner.add(text)
        self._scanner.ended, self._scanner.cut_off = finish is not None, finish == "length"
        next(self._steps, None)
        found = "".join(self._text), self._calls
        self._text, self._calls = [], []
        return found

    def begin(self, name: str) -> None:
        self._calls.append(Call(self.count, "", short_id(os.urandom(16)), name))
        self._scanner.holding, self._after_call = False, True
        self.count += 1

    def add(self, arguments: str) -> None:
        if self._calls:
            self._calls[-1].arguments += arguments
        elif arguments:
            self._calls.append(Call(self.count - 1, arguments))

    def _read(self) -> Steps[None]:
        self._scanner.holding = True
        with suppress(EndOfText):
            if self._form.bare:
                yield from self._read_calls(0)
            while not self.done:
                yield from self._read_calls((yield from self._read_text()))
        if not self._after_call:
            self._text.append(self._scanner.text)

    def _read_text(self) -> Steps[int]:
        """Up to an opener and the white space before it. Returns where the opener ends."""
        scanner = self._scanner
        while True:
            text = scanner.text
            hits = [(at, each) for each in self._triggers if (at := text.find(each)) >= 0]
            end, opener = min(hits) if hits else (settled_length(text, self._triggers), "")
            scanner.at = given = len(text[:end].rstrip())
            self._text.append(scanner.forget())
            if opener:
                return end - given + len(opener)
            yield from scanner.more()

    def _read_calls(self, opener_end: int) -> Steps[None]:
        scanner = self._scanner
        while (yield from self._read_gap(bool(opener_end))) and (yield from self._read_call()):
            scanner.forget()
            scanner.holding = True
            if self._only_one:
                self.done = True
                return
        if not self._after_call:
            scanner.at = max(scanner.at, opener_end)
        self._after_call = False
        self._text.append(scanner.forget())

    def _read_gap(self, opened: bool) -> Steps[bool]:
        """Pass over what surrounds calls. Returns whether a call may come next."""
        scanner, form = self._scanner, self._form
        if self._after_call:
            opened = bool(form.closer or form.between)
        reopened = False
        while True:
            yield from scanner.run()
            word = yield from scanner.take(*self._triggers, *self._closers, *"[],;")
            if word in self._triggers:
                opened = reopened = True
                if word not in self._openers:  # it is a part of the call
                    scanner.at -= len(word)
                    return True
            elif word in self._closers and self._after_call and not reopened:
                opened = False
                scanner.forget()
            elif not word:
                starts_bare = scanner.text[: scanner.at].strip() == form.before.strip()
                return opened or (starts_bare and not self._after_call)

    def _read_call(self) -> Steps[bool]:
        start = self._scanner.at
        for shape in (self._form.call, *self._form.other_calls):
            if self._scanner.at == start and (yield from shape.read(self._scanner, self)):
                return True
        return False


def _starts_any(texts: tuple[str, ...], start: str) -> bool:
    return any(text.startswith(start) for text in texts)
