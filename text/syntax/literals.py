"""Values in a notation close to JSON, such as Python's, read as JSON while they are written."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from .calls import escaped, to_json
from .scanner import Emit, EndOfText, Scanner, Steps
from .schemas import TYPES, Schema

_DEEPEST = 64
_WORD = re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile(r"[^:=,(){}\[\]\n]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_PLAIN = re.compile(r"""[^\\"']*""")
_SPACE = re.compile(r"\s*")
_SURROGATE = re.compile("[\ud800-\udfff]")
_WORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_TYPE_BY_START = {"{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}
_ESCAPES = dict(zip("nrtbfav0\\'\"/", "\n\r\t\b\f\a\v\0\\'\"/", strict=True)) | {"\n": ""}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


class Malformed(Exception):
    pass


@dataclass(frozen=True)
class LiteralReader:
    """Without `raw_quote` it reads Python's literals, and so JSON's too."""

    scanner: Scanner
    emit: Emit
    raw_quote: str = ""  # surrounds a string that has no escapes

    def value(self, types: Collection[str] = TYPES, depth: int = 0) -> Steps[None]:
        """A value that comes with quotes or without, against `types`, is converted."""
        if depth > _DEEPEST:
            raise Malformed
        yield from self.scanner.run()
        start = yield from self.scanner.take("{", "[", "(", *self._quotes)
        if start == "{":
            yield from self.members("}", None, depth + 1)
        elif start in ("[", "("):
            yield from self._items("]" if start == "[" else ")", depth + 1)
        elif start and "string" in types:
            self.emit('"')
            yield from self._string(start, self.emit)
            self.emit('"')
        elif start:
            pieces: list[str] = []
            yield from self._string(start, pieces.append)
            self.emit(_unquoted("".join(pieces), types))
        else:
            self.emit((yield from self._word(types)))

    def members(self, closer: str, schema: Schema | None, depth: int = 0) -> Steps[None]:
        self.emit("{")
        separator = ""
        while not (yield from self._closes(closer, bool(separator))):
            key: list[str] = []
            if quote := (yield from self.scanner.take(*self._quotes)):
                yield from self._string(quote, key.append)
                name = "".join(key)
            else:
                yield from self.scanner.run(_BARE_KEY, key.append)
                name = escaped("".join(key).strip())
            yield from self.scanner.run()
            if not (yield from self.scanner.take(":", "=")):
                raise Malformed
            self.emit(f'{separator}"{name}": ')
            yield from self.value(schema.types_of(name) if schema else TYPES, depth)
            separator = ", "
        self.emit("}")

    @property
    def _quotes(self) -> tuple[str, ...]:
        return (self.raw_quote,) if self.raw_quote else ('"', "'", '"""', "'''")

    def _items(self, closer: str, depth: int) -> Steps[None]:
        self.emit("[")
        separator = ""
        while not (yield from self._closes(closer, bool(separator))):
            self.emit(separator)
            yield from self.value(TYPES, depth)
            separator = ", "
        self.emit("]")

    def _closes(self, closer: str, needs_comma: bool) -> Steps[bool]:
        yield from self.scanner.run()
        comma = yield from self.scanner.take(",")
        yield from self.scanner.run()
        if (yield from self.scanner.take(closer)):
            return True
        if bool(comma) != needs_comma:
            raise Malformed
        return False

    def _word(self, types: Collection[str]) -> Steps[str]:
        pieces: list[str] = []
        yield from self.scanner.run(_WORD, pieces.append)
        word = "".join(pieces)
        if word.lower() in _WORDS:
            return _WORDS[word.lower()]
        if not _NUMBER.fullmatch(word):
            raise Malformed
        return to_json(word) if "string" in types and "number" not in types else word

    def _string(self, quote: str, emit: Emit) -> Steps[None]:
        """Emits the inside of a JSON string."""
        scanner = self.scanner

        def add(text: str) -> None:
            emit(escaped(text))

        if self.raw_quote:
            yield from scanner.until([quote], add)
            return
        while True:
            yield from scanner.run(_PLAIN, add)
            mark = yield from scanner.take(quote, "\\", '"', "'")
            if mark == "\\":
                emit((yield from self._escape()))
                continue
            space: list[str] = []
            if mark == quote:
                # Some models do not escape quotes. One that really ends a string has this after it.
                yield from scanner.run(_SPACE, space.append)
                if (yield from scanner.peek()) in ",:)]}":
                    return
            add(mark + "".join(space))

    def _escape(self) -> Steps[str]:
        scanner = self.scanner
        letter = yield from scanner.peek()
        scanner.at += 1
        if letter in _ESCAPES:
            return escaped(_ESCAPES[letter])
        digits = ""
        while len(digits) < _HEX_DIGITS.get(letter, 0):
            if (digit := (yield from scanner.peek())) not in "0123456789abcdefABCDEF":
                break
            digits += digit
            scanner.at += 1
        if len(digits) != _HEX_DIGITS.get(letter) or (code := int(digits, 16)) > 0x10FFFF:
            return escaped(f"\\{letter}{digits}")
        return escaped(chr(code)) if code > 0xFFFF else f"\\u{code:04x}"


def typed(text: str, types: Collection[str]) -> str:
    """The JSON for a value that was written bare: a string, unless it is one of the other types."""
    scanner = Scanner(text.strip(), ended=True)
    pieces: list[str] = []
    with suppress(Malformed, EndOfText):
        list(LiteralReader(scanner, pieces.append).value())
        value = "".join(pieces)
        kind = _TYPE_BY_START.get(value[0], "number")
        fits = "string" not in types or (kind in types and value[0] != '"')
        if fits and scanner.at == len(scanner.text):
            return value
    return to_json(text)


def _unquoted(inside: str, types: Collection[str]) -> str:
    value = typed(json.loads(f'"{inside}"'), types)
    # Written again only if it is no string, since an escape may stand for half of a character.
    return f'"{inside}"' if value[0] == '"' or _SURROGATE.search(value) else value
