"""The description of a tool-call format: what surrounds calls, and the shape of each."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ..chat import JsonObject
from .rules import Rules, either, literal
from .scanner import Emit, Scanner, Steps
from .schemas import Schema

Turns = list[JsonObject]


class Found(Protocol):
    """Where a reader puts the calls that it finds."""

    tools: Mapping[str, JsonObject]  # the schema of each tool that may be called

    def begin(self, name: str) -> None: ...

    def add(self, arguments: str) -> None: ...


class Shape(Protocol):
    """One call."""

    @property
    def fixed_texts(self) -> Sequence[str]: ...

    def read(self, scanner: Scanner, found: Found) -> Steps[bool]:
        """Whether a call comes next. What was read of something else is given back as text."""

    def rule(self, rules: Rules, name: str, schema: Schema) -> str: ...

    def write(self, name: str, arguments: Any, index: int) -> str: ...


class Arguments(Protocol):
    """A call's arguments. They are read as JSON text, however they are written."""

    @property
    def first_character(self) -> str: ...

    @property
    def fixed_texts(self) -> Sequence[str]: ...

    def read(self, scanner: Scanner, schema: Schema, emit: Emit) -> Steps[None]: ...

    def rule(self, rules: Rules, schema: Schema) -> str: ...

    def write(self, arguments: JsonObject) -> str: ...


@dataclass(frozen=True)
class NamedCall:
    """A head that holds the tool's name, then the arguments, then a tail."""

    head: str  # with the blank {name}, and perhaps {index} or {id}
    arguments: Arguments
    tail: str = ""
    other_heads: Sequence[str] = ()  # they differ from the head on one side of the name

    @property
    def fixed_texts(self) -> Sequence[str]:
        return [self.head, *self.other_heads, self.tail, *self.arguments.fixed_texts]

    def read(self, scanner: Scanner, found: Found) -> Steps[bool]:
        start = scanner.at
        for pattern in (self.head, *self.other_heads):
            head = yield from scanner.match(pattern, before=self.arguments.first_character)
            if head and head["name"] in found.tools:
                found.begin(head["name"])
                schema = Schema.of_tool(found.tools[head["name"]])
                yield from self.arguments.read(scanner, schema, found.add)
                if self.tail:
                    yield from scanner.match(self.tail)
                return True
            scanner.at = start
        return False

    def rule(self, rules: Rules, name: str, schema: Schema) -> str:
        # One alternative for each tool, since the parser can follow only so many at once.
        sides = zip(*(head.split("{name}") for head in (self.head, *self.other_heads)), strict=True)
        before, after = (
            rules.rule(" | ".join(dict.fromkeys(map(rules.fixed, side)))) if any(side) else ""
            for side in sides
        )
        arguments = self.arguments.rule(rules, schema)
        return f"{before} {literal(name)} {after} {arguments} {rules.fixed(self.tail)}"

    def write(self, name: str, arguments: Any, index: int) -> str:
        if not isinstance(arguments, dict):  # they were cut off
            arguments = {"unparsed": arguments}
        return (
            self.head.format(name=name, index=index) + self.arguments.write(arguments) + self.tail
        )


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """Calls are written: opener, before, call, between, call, after, closer."""

    names: Sequence[str]  # vLLM's, for --tool-call-parser
    signs: Sequence[str]  # a template that holds all of these writes this format
    opener: str
    call: Shape
    closer: str = ""
    before: str = ""
    between: str | None = None  # without it, each call has an opener of its own
    after: str = ""
    bare: bool = False  # a reply that starts with a call may leave the opener out
    ends_reply: bool = False  # so there is only one call
    # What models also write, where no grammar holds them to the format:
    other_calls: Sequence[Shape] = ()
    other_openers: Sequence[str] = ()  # each replaces the opener, or is how a call's head begins
    interruption: str = ""  # the start of a call that comes before the thoughts are closed
    # For a model whose prompt needs more than its template does:
    history: Callable[[Turns], Turns] | None = None

    @property
    def fixed_texts(self) -> list[str]:
        texts = [text for shape in (self.call, *self.other_calls) for text in shape.fixed_texts]
        return [self.opener, self.closer, *self.other_openers, *texts]

    def rule(self, rules: Rules, opener: str, calls: Sequence[str], parallel: bool) -> str:
        """`opener` is the rule for all up to the first call. `calls` has one for each tool."""
        call = rules.rule(" | ".join(calls))
        parallel = parallel and not self.ends_reply
        if parallel and self.between is not None:
            call += f" ({literal(self.between.strip())} SPACE? {call})*"
        body = rules.rule(
            f"SPACE? {literal(self.before.strip())} {call} {self._last(rules, self.after)}"
        )
        group = f"{body} {self._last(rules, self.closer)}"
        if self.bare:
            return either([f"{opener} {group}", body])
        if parallel and self.between is None:
            group += f" (SPACE? {rules.exact(self.opener)} {group})*"
        return f"{opener} {group} {'SPACE?' if self.closer else ''}"

    @staticmethod
    def _last(rules: Rules, text: str) -> str:
        return f"SPACE? {rules.exact(text.strip())}" if text.strip() else ""

    def write(self, functions: Sequence[JsonObject]) -> str:
        calls = [self.call.write(f["name"], f["arguments"], i) for i, f in enumerate(functions)]
        if calls and self.between is not None:
            calls = [self.between.join(calls)]
        groups = (f"{self.opener}{self.before}{call}{self.after}{self.closer}" for call in calls)
        return ("\n" if self.before == "\n" else "").join(groups)


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def escaped(text: str) -> str:
    """A piece of a JSON string."""
    return to_json(text)[1:-1]
