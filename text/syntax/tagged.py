"""Arguments that each stand between tags. A string is written as it is, without quotes."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from ..chat import JsonObject
from .calls import escaped, to_json
from .literals import LiteralReader, Malformed, typed
from .rules import Rules, either, literal
from .scanner import Emit, EndOfText, Scanner, Steps
from .schemas import TYPES, Schema

_LONGEST_SCALAR = 64  # a longer value that may be a string is one, and need not be held
_WORDS = {True: ("true", "True"), False: ("false", "False"), None: ("null", "None")}


@dataclass(frozen=True)
class TaggedArguments:
    opener: str  # with the blank {key}
    closer: str
    ends: Sequence[str]  # what may follow the last argument
    padding: str = ""  # on each side of a value, and no part of it
    after: str = ""  # follows each closer
    json_opener: str = ""  # replaces the opener, where a format says which values are no strings
    first_character: str = "<"

    @property
    def fixed_texts(self) -> Sequence[str]:
        return [self.opener, self.closer]

    def read(self, scanner: Scanner, schema: Schema, emit: Emit) -> Steps[None]:
        emit("{")
        separator = ""
        while True:
            try:
                key, types = yield from self._read_key(scanner, schema)
            except EndOfText:
                emit("" if scanner.cut_off else "}")
                raise
            if not types:
                emit("}")
                return
            emit(f"{separator}{to_json(key)}: ")
            yield from self._read_value(scanner, types, emit)
            separator = ", "

    def rule(self, rules: Rules, schema: Schema) -> str:
        return either(self._members(rules, each) for each in schema.objects())

    def write(self, arguments: JsonObject) -> str:
        def written(key: str, value: object) -> str:
            is_text = isinstance(value, str)
            opener = self.opener if is_text else self.json_opener or self.opener
            padded = f"{self.padding}{value if is_text else to_json(value)}{self.padding}"
            return opener.format(key=key) + padded + self.closer + self.after

        return "".join(written(*each) for each in arguments.items())

    def _read_key(self, scanner: Scanner, schema: Schema) -> Steps[tuple[str, Collection[str]]]:
        if tag := (yield from scanner.match(self.opener)):
            return tag["key"], {"string"} if self.json_opener else schema.types_of(tag["key"])
        if self.json_opener and (tag := (yield from scanner.match(self.json_opener))):
            return tag["key"], TYPES - {"string"}
        return "", ()

    def _read_value(self, scanner: Scanner, types: Collection[str], emit: Emit) -> Steps[None]:
        closers = [self.padding + self.closer, self.closer]
        if self.padding:
            yield from scanner.take(self.padding)
        is_text = types == {"string"}
        if not is_text:
            start = yield from scanner.look(closers, _LONGEST_SCALAR)
            kind = {"[": "array", "{": "object"}.get(start.lstrip()[:1])
            if kind in types and "string" not in types:
                with suppress(Malformed):  # the client gets broken JSON, as from any other format
                    yield from LiteralReader(scanner, emit).value()
                yield from scanner.until(closers, len)
                return
            is_text = "string" in types and kind not in types and len(start) == _LONGEST_SCALAR
        if is_text:
            emit('"')
            yield from self._read_string(scanner, closers, lambda text: emit(escaped(text)))
            emit('"')
        else:
            pieces: list[str] = []
            yield from scanner.until(closers, pieces.append)
            emit(typed("".join(pieces), types))

    def _read_string(self, scanner: Scanner, closers: Sequence[str], emit: Emit) -> Steps[None]:
        """A file of XML may hold the closer. The real one has one of the format's tags after it."""
        tags = self.opener.partition("{")[0].rstrip('"'), *self.ends
        while True:
            held = [(yield from scanner.until(closers, emit))]
            yield from scanner.run(emit=held.append)
            try:
                tag = yield from scanner.take(*tags)
            except EndOfText:
                return
            scanner.unread(tag)
            if tag:
                return
            text = "".join(held)
            if self.padding and text.endswith(self.padding):  # the real closer may come next
                text = text.removesuffix(self.padding)
                scanner.unread(self.padding)
            emit(text)

    def _members(self, rules: Rules, schema: Schema) -> str:
        keys, others = schema.members()
        members = [
            self._member(rules, literal(key), schema.member(key)) + ("" if required else "?")
            for key, required in keys.items()
        ]
        if others:
            members.append(self._member(rules, rules.other_key(keys), others) + "*")
        return " ".join(members)

    def _member(self, rules: Rules, key: str, schema: Schema) -> str:
        branches = schema.branches()
        strings = [branch for branch in branches if branch.type == "string"]
        others = [branch for branch in branches if branch.type != "string"]
        groups = [(self.opener, strings), (self.json_opener, others)]
        if not self.json_opener:
            groups = [(self.opener, branches)]
        members = (
            f"{rules.fixed(opener, key=key)} {literal(self.padding)} {self._value(rules, group)}"
            for opener, group in groups
            if group
        )
        return rules.rule(f"{either(members)} {rules.fixed(self.after)}")

    def _value(self, rules: Rules, branches: list[Schema]) -> str:
        """With its closer."""
        if any(branch.type == "string" and not branch.text_limits() for branch in branches):
            return rules.until(self.closer)
        ending = self.padding + self.closer
        bare = [text for branch in branches for text in self._bare_texts(rules, branch)]
        values = [rules.followed(" | ".join(bare), ending)] if bare else []
        values += [
            f"{rules.part(branch.as_json())} {rules.exact(ending)}"
            for branch in branches
            if branch.type in ("number", "array", "object")
        ]
        return either(values)

    def _bare_texts(self, rules: Rules, branch: Schema) -> Iterator[str]:
        if branch.type == "string":
            yield rules.text_without([self.closer], branch.text_limits())
        for constant in branch.constants():
            yield from map(literal, _WORDS[constant])
