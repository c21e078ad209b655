"""The rules of one llguidance grammar, written piece by piece."""

import json
import re
from collections.abc import Iterable, Sequence
from itertools import groupby

from ..chat import JsonObject
from ..vocabulary import Vocabulary

MAX_GRAMMAR_BYTES = 1 << 20

# One optional space after a separator and none elsewhere, so that white space cannot run on.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_BLANKS = {"{index}": "/[0-9]{1,6}/", "{id}": "/[0-9A-Za-z]{9}/", "\n": "SPACE?"}


class TooLarge(Exception):
    pass


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def either(alternatives: Iterable[str]) -> str:
    if not (listed := list(alternatives)):
        raise ValueError("no value fits its schema")
    return f"({' | '.join(listed)})"


def json_part(schema: JsonObject, lenient: bool = False) -> JsonObject:
    """`lenient` passes over the keywords that llguidance cannot enforce."""
    style = _JSON_STYLE | {"lenient": True} if lenient else _JSON_STYLE
    return {"json_schema": schema | {"x-guidance": style}}


class Rules:
    """Each method returns an expression that other rules can use."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._lines = [r"TEXT: /(?s:.*)/", r"SPACE: /[ \n]{1,4}/"]
        self._names: dict[tuple[str, str], str] = {}
        self._parts: dict[str, JsonObject] = {}
        self._bytes = 0

    def grammar(self, start: str) -> str:
        main = {"lark_grammar": "\n".join([f"start: {start}", *self._lines])}
        return json.dumps({"grammars": [main, *self._parts.values()]})

    def reserve(self, key: str) -> tuple[str, bool]:
        """The name of a rule that may refer to itself, and whether it is still to be defined."""
        is_new = ("reserved", key) not in self._names
        return self._names.setdefault(("reserved", key), f"rule{len(self._names)}"), is_new

    def define(self, name: str, body: str) -> None:
        self._count(body)
        self._lines.append(f"{name}: {body}")

    def rule(self, body: str, options: str = "", prefix: str = "rule") -> str:
        if (prefix + options, body) not in self._names:
            name = self._names[prefix + options, body] = f"{prefix}{len(self._names)}"
            self.define(name + options, body)
        return self._names[prefix + options, body]

    def lexeme(self, body: str) -> str:
        return self.rule(body, prefix="LEXEME")

    def part(self, part: JsonObject) -> str:
        """A grammar of its own: a JSON schema, or Lark from a client."""
        source = json.dumps(part)
        if source not in self._parts:
            self._count(source)
            self._parts[source] = part | {"name": f"part{len(self._parts)}"}
        return f"@{self._parts[source]['name']}"

    def has_part(self, part: JsonObject) -> bool:
        return json.dumps(part) in self._parts

    def fixed(self, pattern: str, **filled: str) -> str:
        """A format's own text. Its line breaks may be left out, and `filled` gives its blanks."""
        blanks = _BLANKS | {f"{{{blank}}}": value for blank, value in filled.items()}
        pieces = re.split(r"(\{\w+\}|\n)", pattern)
        return " ".join(blanks.get(piece) or self.exact(piece) for piece in pieces if piece)

    def exact(self, text: str) -> str:
        """With the model's own token for each marker that has one."""
        return " ".join(self._piece(piece) for piece in self._vocabulary.split(text))

    def until(self, marker: str, text: str = "TEXT") -> str:
        """Text, then the marker. A parser finds a marker that is spelt out too, so that counts."""
        spelt = self.rule(f"{text} {literal(marker)}", "[lazy]")
        if not self._vocabulary.tokens_in([marker]):
            return spelt
        return either([spelt, self.followed(text, marker)])

    def followed(self, text: str, closer: str) -> str:
        """One lexeme as far as it can go, since the lexer never backs up to find the closer."""
        pieces = self._vocabulary.split(closer)
        plain = "" if pieces[0] in self._vocabulary.markers else pieces.pop(0)
        return " ".join([self.lexeme(f"({text}) {literal(plain)}"), *map(self._piece, pieces)])

    def text_without(self, markers: Sequence[str], limits: Sequence[str] = ()) -> str:
        """Text that matches all of `limits`, and holds none of the markers."""
        absent = [f"~(TEXT {literal(marker)} TEXT)" for marker in markers]
        return self.lexeme(" & ".join([*(limits or ["TEXT"]), *absent]))

    def other_key(self, keys: Iterable[str], quote: str = "") -> str:
        """A key that is none of `keys`."""
        key = " & ~".join([r"/[\w.\/-]{1,64}/", *filter(None, map(literal, keys))])
        return self.lexeme(f"{literal(quote)} ({key}) {literal(quote)}")

    def at_most(self, tokens: int, marker: str) -> str:
        """Text, then the marker, which is all that may come once there are so many tokens."""
        if not tokens:
            return self.exact(marker)
        text = self.rule(self.text_without([marker]), f"[max_tokens={tokens}]")
        endings = [f"{text} {self.exact(marker)}"]
        if tokens > 1:
            # At the limit, every lexeme that is still open counts as complete. This one is gone
            # by then, or the marker could be left out.
            endings.append(self.rule(f"TEXT {literal(marker)}", f"[lazy,max_tokens={tokens - 1}]"))
        return either(endings)

    def any_marker_but(self, text: str) -> str:
        """Any token that `TEXT` does not match, but for those in `text`."""
        tokens = sorted(set(self._vocabulary.markers.values()) - self._vocabulary.tokens_in([text]))
        runs = groupby(enumerate(tokens), key=lambda pair: pair[1] - pair[0])
        rows = [[token for _, token in run] for _, run in runs]
        return f"<[{','.join(f'{row[0]}-{row[-1]}' for row in rows)}]>" if rows else ""

    def _piece(self, piece: str) -> str:
        token = self._vocabulary.markers.get(piece)
        return literal(piece) if token is None else f"<[{token}]>"

    def _count(self, source: str) -> None:
        self._bytes += len(source)
        if self._bytes > MAX_GRAMMAR_BYTES:
            raise TooLarge(f"schemas and grammars may take {MAX_GRAMMAR_BYTES} bytes")
