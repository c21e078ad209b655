"""Arguments as literals in brackets: Python's keyword arguments, and notations like them."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from ..chat import JsonObject
from .calls import to_json
from .literals import LiteralReader, Malformed
from .rules import Rules, either, literal
from .scanner import Emit, Scanner, Steps
from .schemas import Schema

_BARE_KEY = re.compile(r"[\w.$@/-]+")
_COMMA = '"," " "?'
_SINGLE_QUOTED = r"/'([^'\\\n]|\\['\\nrt])*'/"


@dataclass(frozen=True, kw_only=True)
class LiteralArguments:
    brackets: str  # around the arguments as a whole
    assign: str  # between an argument's name and its value
    comma: str
    words: Mapping[bool | None, Sequence[str]]  # how true, false and null are spelt, the best first
    raw_quote: str = ""  # surrounds a string that has no escapes; without it, they are Python's
    sorts_keys: bool = False

    @property
    def first_character(self) -> str:
        return self.brackets[0]

    @property
    def fixed_texts(self) -> Sequence[str]:
        return [self.raw_quote]

    def read(self, scanner: Scanner, schema: Schema, emit: Emit) -> Steps[None]:
        yield from scanner.match(self.first_character)
        with suppress(Malformed):  # the client gets broken JSON, as from any other format
            reader = LiteralReader(scanner, emit, self.raw_quote)
            yield from reader.members(self.brackets[1], schema)

    def rule(self, rules: Rules, schema: Schema) -> str:
        return either(self._object(rules, each, outermost=True) for each in schema.objects())

    def write(self, arguments: JsonObject) -> str:
        return self._written_object(arguments, outermost=True)

    def _written(self, value: object) -> str:
        if isinstance(value, dict):
            return self._written_object(value, outermost=False)
        if isinstance(value, list):
            return f"[{self.comma.join(map(self._written, value))}]"
        if value is None or isinstance(value, bool):
            return self.words[value][0]
        if isinstance(value, str) and self.raw_quote:
            return self.raw_quote + value + self.raw_quote
        return to_json(value)

    def _written_object(self, value: JsonObject, outermost: bool) -> str:
        opener, closer, assign = self._punctuation(outermost)
        keys = sorted(value, key=str.lower) if self.sorts_keys else value
        members = (self._key(key, outermost) + assign + self._written(value[key]) for key in keys)
        return opener + self.comma.join(members) + closer

    def _punctuation(self, outermost: bool) -> tuple[str, str, str]:
        return (self.brackets[0], self.brackets[1], self.assign) if outermost else ("{", "}", ":")

    def _key(self, key: str, outermost: bool) -> str:
        is_bare = (outermost or self.raw_quote) and _BARE_KEY.fullmatch(key)
        return key if is_bare else self._written(key)

    def _value(self, rules: Rules, schema: Schema) -> str:
        name, is_new = rules.reserve(json.dumps([id(schema.root), schema.strict, schema.node]))
        if is_new:
            values = (each for branch in schema.branches() for each in self._branch(rules, branch))
            rules.define(name, either(values))
        return name

    def _branch(self, rules: Rules, branch: Schema) -> Iterator[str]:
        if branch.type == "string":
            yield from self._strings(rules, branch)
        elif branch.type == "number":
            yield rules.part(branch.as_json())
        elif branch.type in ("boolean", "null"):
            yield from (literal(word) for each in branch.constants() for word in self.words[each])
        elif "const" in branch.node:
            yield rules.exact(self._written(branch.node["const"]))
        elif branch.type == "array":
            yield self._array(rules, branch)
        else:
            yield self._object(rules, branch, outermost=False)

    def _strings(self, rules: Rules, branch: Schema) -> Iterator[str]:
        limits = branch.text_limits()
        if quote := self.raw_quote:
            inside = rules.followed(rules.text_without([quote], limits), quote)
            yield f"{rules.exact(quote)} {inside}"
            return
        yield rules.part(branch.as_json())
        if not limits:
            yield _SINGLE_QUOTED
        elif "const" in branch.node:
            yield literal(repr(branch.node["const"]))

    def _array(self, rules: Rules, schema: Schema) -> str:
        node = schema.node
        leading = [self._value(rules, schema.inner(each)) for each in node.get("prefixItems", ())]
        most = len(leading) if node.get("items") is False else node.get("maxItems")
        fewest, leading = node.get("minItems", 0), leading[:most]
        items = ""
        if most is None or most > len(leading):
            item = self._value(rules, schema.inner(node.get("items", True)))
            leading = leading or [item]
            further = "" if most is None else most - len(leading)
            if further != 0:
                items = f"({_COMMA} {item}){{{max(fewest - len(leading), 0)},{further}}}"
        for place, item in reversed(list(enumerate(leading))):
            items = rules.rule(f"{_COMMA if place else ''} {item} {items}")
            items += "" if place < fewest else "?"
        return f'"[" {items} "]"'

    def _object(self, rules: Rules, schema: Schema, outermost: bool) -> str:
        opener, closer, assign = self._punctuation(outermost)
        joint = f'{literal(assign)} " "?'
        keys, others = schema.members()
        # Built from the end: `first` is the members from here on, `rest` the same after a comma.
        first = rest = ""
        if others:
            key = rules.other_key(keys, "" if outermost or self.raw_quote else '"')
            member = rules.rule(f"{key} {joint} {self._value(rules, others)}")
            rest = rules.rule(f"({_COMMA} {member})*")
            first = f"({member} {rest})?"
        for key in reversed(sorted(keys, key=str.lower) if self.sorts_keys else keys):
            value = self._value(rules, schema.member(key))
            member = rules.rule(f"{rules.exact(self._key(key, outermost))} {joint} {value}")
            first = rules.rule(f"{member} {rest}" + ("" if keys[key] else f" | {first}"))
            rest = rules.rule(f"({_COMMA} {member}){'' if keys[key] else '?'} {rest}")
        return f"{literal(opener)} {first} {literal(closer)}"
