"""Reading a text that arrives in pieces as if it were all there.

A reader is a generator that yields when it needs more text. So it reads from top to bottom like
any recursive descent parser, and what it finds cannot depend on where tokens end.
"""

import functools
import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

import regex

from ..stops import settled_length

T = TypeVar("T")
Steps = Generator[None, None, T]
Emit = Callable[[str], object]

_LONGEST_MATCH = 1024  # a match in progress is tried again with each token
_SPACE = re.compile(r"\s*")
_BLANKS = {
    "{name}": r"\s*+(?P<name>[\w.:/ -]{1,257})",
    "{key}": r"(?P<key>[^\n<>]{1,256}?)",
    "{index}": r"\d+\s*+",
    "{id}": r"\w+",
    '"': "[\"']?",
}


class EndOfText(Exception):
    """The text ended where a reader needed more."""


class Scanner:
    def __init__(self, text: str = "", ended: bool = False) -> None:
        self.text = text
        self.at = 0
        self.ended = ended
        self.cut_off = False  # by the limit on tokens, and not by the model's choice
        self.holding = False  # keeps what has been read, so that it can be given back

    def add(self, text: str) -> None:
        if not self.holding:
            self.forget()
        self.text += text

    def forget(self) -> str:
        """Returns the text that has been read and kept."""
        read, self.text, self.at = self.text[: self.at], self.text[self.at :], 0
        return read

    def unread(self, text: str) -> None:
        """`text` is what was read last. It may have been forgotten since."""
        kept = max(self.at - len(text), 0)
        self.text, self.at = self.text[:kept] + text + self.text[self.at :], kept

    def more(self) -> Steps[None]:
        if self.ended:
            raise EndOfText
        yield

    def peek(self) -> Steps[str]:
        while self.at == len(self.text):
            yield from self.more()
        return self.text[self.at]

    def look(self, markers: Sequence[str], most: int) -> Steps[str]:
        """The text before the next marker, or its first `most` characters. It stays unread."""
        while True:
            ahead = self.text[self.at : self.at + most + max(map(len, markers))]
            if found := _any_of(*markers).search(ahead):
                return ahead[: min(found.start(), most)]
            if settled_length(ahead, markers) >= most:
                return ahead[:most]
            yield from self.more()

    def take(self, *words: str) -> Steps[str]:
        """The longest of the words that comes next, or "" if none does."""
        while True:
            ahead = self.text[self.at : self.at + max(map(len, words))]
            undecided = any(word.startswith(ahead) and word != ahead for word in words)
            found = max((word for word in words if ahead.startswith(word)), key=len, default="")
            if not undecided or (found and self.ended):
                self.at += len(found)
                return found
            yield from self.more()

    def run(self, characters: re.Pattern[str] = _SPACE, emit: Emit | None = None) -> Steps[None]:
        """Pass over all that a pattern such as `[abc]*` matches."""
        while True:
            found = characters.match(self.text, self.at)
            assert found
            self.at = found.end()
            if emit and found[0]:
                emit(found[0])
            if self.at < len(self.text) or self.ended:
                return
            yield

    def until(self, markers: Sequence[str], emit: Emit) -> Steps[str]:
        """Emit the text up to the next marker. Pass over that, and return it."""
        while not (found := _any_of(*markers).search(self.text, self.at)):
            rest = self.text[self.at :]
            settled = len(rest) if self.ended else settled_length(rest, markers)
            emit(rest[:settled])
            self.at += settled
            yield from self.more()
        emit(self.text[self.at : found.start()])
        self.at = found.end()
        return found[0]

    def match(self, pattern: str, before: str = "") -> Steps[dict[str, str] | None]:
        """Pass over a format's fixed text, with any white space, and return what fills its blanks.

        `before` is text that must follow, and stays unread.
        """
        compiled = _compiled(pattern, before)
        while True:
            ahead = self.text[self.at : self.at + _LONGEST_MATCH]
            found = compiled.match(ahead, partial=len(ahead) < _LONGEST_MATCH)
            if not found:
                return None
            if not found.partial:
                self.at += found.end()
                return {blank: value.strip() for blank, value in found.groupdict().items()}
            yield from self.more()


@functools.cache
def _any_of(*markers: str) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)))


@functools.cache
def _compiled(pattern: str, before: str) -> "regex.Pattern[str]":
    pieces = re.split(r'(\{\w+\}|"|\s+)', pattern.strip())
    body = "".join(
        r"\s*+" if piece.isspace() else _BLANKS.get(piece) or re.escape(piece) for piece in pieces
    )
    return regex.compile(rf"\s*+{body}" + (rf"(?=\s*+{re.escape(before)})" if before else ""))
