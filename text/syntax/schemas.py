"""What a tool's JSON schema says of its values, for the formats that do not write JSON."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Any
from urllib.parse import unquote

import llguidance

from ..chat import JsonObject
from .rules import json_part, literal

TYPES = frozenset({"string", "number", "boolean", "null", "array", "object"})
_MOST_STEPS = 2000  # unions of references can double at each level
_NOTES = {"title", "description", "default", "examples", "$defs", "definitions"}

# Each allows no more than its standard does.
_DATE = (
    r"[1-9][0-9]{3}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)"
    r"|(0[13578]|1[02])-31)|[1-9][0-9](0[48]|[2468][048]|[13579][26])-02-29"
)
_HOURS = r"([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOURS}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_HOURS})"
_LABEL = r"[A-Za-z0-9]([A-Za-z0-9-]{0,40}[A-Za-z0-9])?"
_OCTET = r"(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_HEX = r"[0-9A-Fa-f]"
_CLOCK = r"T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_GROUPS = rf"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{0,2}})?"
_URI_TEXT = rf"([A-Za-z0-9._~:/?@!&'()*+,;=-]|%{_HEX}{{2}})*"
_STRING_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": rf"({_DATE})T{_TIME}",
    "duration": rf"P([0-9]+[YMW]|[0-9]+D({_CLOCK})?|{_CLOCK})",
    "email": rf"[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@{_LABEL}(\.{_LABEL}){{1,4}}",
    "hostname": rf"{_LABEL}(\.{_LABEL}){{0,4}}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": rf"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{7}}|{_GROUPS}::{_GROUPS}",
    "uri": rf"[A-Za-z][A-Za-z0-9+.-]*:{_URI_TEXT}(#{_URI_TEXT})?",
    "uuid": rf"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
}


def type_of(value: object) -> str:
    if isinstance(value, bool):
        return "boolean"
    kinds = {str: "string", int: "number", float: "number", list: "array", dict: "object"}
    return kinds.get(type(value), "null")


@dataclass(frozen=True)
class Schema:
    """A part of a tool's schema. Methods raise `ValueError` for what cannot be enforced."""

    node: Any
    root: JsonObject
    strict: bool = False  # if not, what cannot be enforced is passed over where that is possible

    @classmethod
    def of_tool(cls, parameters: JsonObject, strict: bool = False) -> "Schema":
        return cls(parameters, parameters, strict)

    @property
    def type(self) -> str:
        """Of a branch."""
        return "number" if self.node["type"] == "integer" else str(self.node["type"])

    def inner(self, node: object) -> "Schema":
        return Schema(node, self.root, self.strict)

    def branches(self) -> list["Schema"]:
        """The same values, as a choice among schemas that each have one type or one value."""
        try:
            return [self.inner(node) for node in self._flattened(self.node, count())]
        except (TypeError, AttributeError, LookupError, RecursionError):
            raise ValueError("its schema is not valid, or refers to itself without end") from None

    def objects(self) -> list["Schema"]:
        return [branch for branch in self.branches() if branch.type == "object"]

    def constants(self) -> list[bool | None]:
        """Those of true, false and null that this branch allows."""
        if self.type == "boolean":
            return [self.node["const"]] if "const" in self.node else [True, False]
        return [None] if self.type == "null" else []

    def types_of(self, key: str) -> frozenset[str]:
        """The types that one property may have: all of them, if the schema does not say."""
        with suppress(ValueError, TypeError, AttributeError):
            members = [whole.member(key) for whole in self.objects()]
            return TYPES & {each.type for member in members for each in member.branches()} or TYPES
        return TYPES

    def member(self, key: str) -> "Schema":
        others = self.node.get("additionalProperties", True)
        return self.inner(self.node.get("properties", {}).get(key, others))

    def members(self) -> tuple[dict[str, bool], "Schema | None"]:
        """Whether each of an object's keys is required, and the schema of any others."""
        self.refuse("patternProperties", "minProperties", "maxProperties")
        required = dict.fromkeys(self.node.get("required", ()), True)
        declared = self.node.get("properties", {})
        keys = {key: False for key in declared if declared[key] is not False} | required
        others = self.node.get("additionalProperties", not declared)
        return keys, None if others is False else self.inner(others)

    def refuse(self, *keywords: str) -> None:
        if self.strict and (found := self.node.keys() & keywords):
            raise ValueError(f"{min(found)} is not supported in this model's tool format")

    def text_limits(self) -> list[str]:
        """The Lark expressions that a string of this branch must all match."""
        node = self.node
        if "const" in node:
            return [literal(node["const"]) or '""']
        patterns = [_searched(node["pattern"])] if "pattern" in node else []
        if node.get("format") in _STRING_FORMATS:
            patterns.append(_STRING_FORMATS[node["format"]])
        else:
            self.refuse("format")
        if node.keys() & {"minLength", "maxLength"}:
            patterns.append(f"(?s:.{{{node.get('minLength', 0)},{node.get('maxLength', '')}}})")
        return [f"/{llguidance.regex_to_lark(pattern, 'dw')}/" for pattern in patterns]

    def as_json(self) -> JsonObject:
        """A grammar of its own, which takes along all that its references may lead to."""
        if self.node is self.root or '"$ref"' not in json.dumps(self.node):
            return json_part(self.node, lenient=not self.strict)
        moved = _moved(self.node) | {"$defs": {"root": _moved(self.root)}}
        return json_part(moved, lenient=not self.strict)

    def _flattened(self, node: Any, steps: Iterator[int]) -> Iterator[JsonObject]:
        if next(steps) > _MOST_STEPS:
            raise ValueError("its schema has too many alternatives")
        if node is False:
            return
        node = {} if node is True else dict(node)
        if "$ref" in node:
            target = self._target(node.pop("$ref"))
            yield from self._flattened(self._merged(target, node), steps)
        elif "allOf" in node:
            for each in node.pop("allOf"):
                node = self._merged(node, each)
            yield from self._flattened(node, steps)
        elif choice := next((word for word in ("anyOf", "oneOf") if word in node), None):
            for each in node.pop(choice):
                yield from self._flattened(self._merged(node, each), steps)
        else:
            named = node.get("type", sorted(TYPES))
            types = [named] if isinstance(named, str) else named
            values = [node["const"]] if "const" in node else node.get("enum")
            if values is None:
                yield from (node | {"type": each} for each in types)
            for value in values or ():
                if type_of(value) in types or (type(value) is int and "integer" in types):
                    yield {"type": type_of(value), "const": value}

    def _target(self, reference: str) -> Any:
        start, *path = unquote(reference).split("/")
        if start != "#":
            raise ValueError(f"cannot follow the reference {reference!r}")
        node: Any = self.root
        for step in path:
            key = step.replace("~1", "/").replace("~0", "~")
            node = node[int(key) if isinstance(node, list) else key]
        return node

    def _merged(self, first: Any, second: Any) -> JsonObject:
        merged = {} if first is True else dict(first)
        for key, value in ({} if second is True else second).items():
            if key not in merged or merged[key] == value or key in _NOTES:
                merged[key] = value
            elif key in ("required", "allOf"):
                merged[key] = [*merged[key], *value]
            elif key == "$ref":
                merged["allOf"] = [*merged.get("allOf", ()), {key: value}]
            elif key == "properties":
                shared = merged[key].keys() & value.keys()
                both = {name: {"allOf": [merged[key][name], value[name]]} for name in shared}
                merged[key] = merged[key] | value | both
            elif self.strict:
                raise ValueError(f"two values of {key} apply to one value")
            else:
                merged[key] = value
        return merged


def _searched(pattern: str) -> str:
    """A schema's pattern may match anywhere in a string, and a grammar's matches all of it."""
    starts, ends = pattern.startswith("^"), pattern.endswith("$") and not pattern.endswith(r"\$")
    body = pattern[starts : len(pattern) - ends]
    if starts and ends:
        body = body.replace("$|^", "|")
    return f"{'' if starts else '(?s:.*)'}(?:{body}){'' if ends else '(?s:.*)'}"


def _moved(node: Any) -> Any:
    if isinstance(node, list):
        return list(map(_moved, node))
    if not isinstance(node, dict):
        return node
    moved = {key: _moved(value) for key, value in node.items() if key not in ("$id", "$schema")}
    if isinstance(node.get("$ref"), str):
        moved["$ref"] = node["$ref"].replace("#", "#/$defs/root", 1)
    return moved
