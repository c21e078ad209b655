"""Calls whose arguments are JSON. Those pass through as the model wrote them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from ..chat import JsonObject
from .calls import Found, to_json
from .rules import Rules, literal
from .scanner import Emit, Scanner, Steps
from .schemas import Schema

_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]*)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*'
)
_STRUCTURE = re.compile(r'\\.?|["{}]', re.DOTALL)


@dataclass(frozen=True)
class JsonArguments:
    first_character: str = "{"
    fixed_texts: Sequence[str] = ()

    def read(self, scanner: Scanner, schema: Schema, emit: Emit) -> Steps[None]:
        yield from scanner.run()
        yield from _read_object(scanner, emit)

    def rule(self, rules: Rules, schema: Schema) -> str:
        return rules.part(schema.as_json())

    def write(self, arguments: JsonObject) -> str:
        return to_json(arguments)


@dataclass(frozen=True)
class JsonCall:
    """An object with a name and arguments. If they come in another order, it is held whole."""

    arguments_key: str = "arguments"
    fixed_texts: Sequence[str] = ()

    def read(self, scanner: Scanner, found: Found) -> Steps[bool]:
        if (yield from scanner.peek()) != "{":
            return False
        start = scanner.at
        scanner.at += 1
        if (yield from _to_brace(scanner, _ignore)) == "{":
            head = _HEAD.fullmatch(scanner.text, start, scanner.at - 1)
            if head and head[1] in found.tools:
                found.begin(head[1])
                scanner.at -= 1
                yield from _read_object(scanner, found.add)
                yield from _read_object(scanner, _ignore, depth=1)
                return True
            yield from _read_object(scanner, _ignore, depth=2)
        call = _whole_call(scanner.text[start : scanner.at])
        if call is None or call[0] not in found.tools:
            return False
        found.begin(call[0])
        found.add(call[1])
        return True

    def rule(self, rules: Rules, name: str, schema: Schema) -> str:
        # In JSON's own tokens: the lexer never backs up, and a schema may also start with {".
        head = "{", '"name"', ": ", f'"{name}"', ", ", f'"{self.arguments_key}"', ": "
        return " ".join([*map(literal, head), rules.part(schema.as_json()), literal("}")])

    def write(self, name: str, arguments: Any, index: int) -> str:
        return to_json({"name": name, self.arguments_key: arguments})


def _ignore(text: str) -> None:
    pass


def _read_object(scanner: Scanner, emit: Emit, depth: int = 0) -> Steps[None]:
    """`depth` objects are open already."""
    while depth := depth + (1 if (yield from _to_brace(scanner, emit)) == "{" else -1):
        pass


def _to_brace(scanner: Scanner, emit: Emit) -> Steps[str]:
    """Read up to and including the next brace outside a string."""
    in_string = False
    while True:
        end, brace = len(scanner.text), ""
        for mark in _STRUCTURE.finditer(scanner.text, scanner.at):
            if mark[0] == "\\":  # the escaped character has not come yet
                end = mark.start()
            elif mark[0] == '"':
                in_string = not in_string
            elif mark[0] in "{}" and not in_string:
                end, brace = mark.end(), mark[0]
                break
        emit(scanner.text[scanner.at : end])
        scanner.at = end
        if brace:
            return brace
        yield from scanner.more()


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
