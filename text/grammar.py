"""Structured output, tool choices and thinking budgets, written as llguidance grammars."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import llguidance
import msgspec

from .chat import Function, JsonObject
from .checked import bad_field, check_values
from .formats import Formats
from .options import StructuredOutputs
from .reasoning import Thinking
from .syntax.rules import MAX_GRAMMAR_BYTES, Rules, TooLarge, either, json_part, literal
from .syntax.schemas import Schema
from .trial import tried
from .vocabulary import Vocabulary

_ANY_OBJECT = {"type": "object"}
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
_ADMIT_KEYS = {"additionalProperties", "patternProperties", "$ref", "allOf", "anyOf", "oneOf"}
_MOST_ARGUMENTS = 3000  # of all tools together; llguidance has room for about twice as many
# A schema is the client's, and any part of it may have the wrong type.
_BAD_SCHEMA = (ValueError, TypeError, AttributeError, RecursionError)


@dataclass(frozen=True, kw_only=True)
class ReplyGrammar:
    """What a reply may be: an answer in the wanted format, calls to tools, or either."""

    vocabulary: Vocabulary
    formats: Formats
    wanted: StructuredOutputs | None = None
    param: str = "structured_outputs"  # the field to blame for `wanted`
    tools: Sequence[Function] = ()
    required: bool = False
    parallel: bool = True
    narrows_tools: bool = False  # the prompt offers more tools than may be called
    thinking: Thinking = "over"
    budget: int | None = None  # of tokens for its thoughts

    @property
    def enforces_form(self) -> bool:
        return self._forced or self.narrows_tools or any(tool.strict for tool in self.tools)

    @property
    def _forced(self) -> bool:
        """Whether free text is ruled out."""
        return self.required or self.wanted is not None

    @cached_property
    def _too_many_arguments(self) -> bool:
        listed = [(tool.parameters or {}).get("properties") for tool in self.tools]
        return sum(len(each) for each in listed if isinstance(each, dict)) > _MOST_ARGUMENTS

    def write(self) -> str | None:
        if not self.enforces_form:
            if self.budget is None or self.thinking == "over":
                return None
            rules = Rules(self.vocabulary)
            return rules.grammar(
                self.formats.reasoning.free_rule(rules, self.thinking, self.budget)
            )
        answer = self._answer()
        choices = {tool.name: self._schemas(tool) for tool in self.tools}
        try:
            first = {name: next(schemas) for name, schemas in choices.items()}
            grammar, problem = self._tried(answer, first)
            if not problem:
                return grammar
            # Only now is each part tried alone, to find which to blame or to loosen.
            if answer and (own := _problem(json.dumps({"grammars": [answer]}))):
                raise bad_field(self.param, f"cannot be enforced: {own}")
            fitting = {name: self._fitting(name, [first[name], *choices[name]]) for name in choices}
            grammar, problem = self._tried(answer, fitting)
        except TooLarge as error:
            raise bad_field(self._last_param, str(error)) from None
        except RecursionError:
            problem = "it is nested too deeply"
        if problem:
            raise bad_field(self._last_param, f"cannot be enforced as a whole: {problem}")
        return grammar

    @property
    def _last_param(self) -> str:
        return "tools" if self.tools else self.param

    def _answer(self) -> JsonObject | None:
        if self.wanted is None or self.required:
            return None
        given = [each for each in msgspec.structs.astuple(self.wanted) if each not in (None, False)]
        if len(given) != 1:
            message = "give exactly one of json, json_object, regex, choice, grammar"
            raise bad_field(self.param, message)
        try:
            return _format_part(self.wanted)
        except (ValueError, RecursionError) as error:
            raise bad_field(self.param, f"cannot be enforced: {error}") from None

    def _schemas(self, tool: Function) -> Iterator[Schema]:
        """What to enforce for a tool: the first of these that can be."""
        if tool.strict or (self._forced and not self._too_many_arguments):
            schema = _closed(_ANY_OBJECT | (tool.parameters or _NO_ARGUMENTS))
            yield Schema.of_tool(schema, bool(tool.strict))
            if tool.strict:
                return
            yield Schema.of_tool(_without_bad_patterns(schema))
            if isinstance(schema.get("properties"), dict):
                keys = {"properties": dict.fromkeys(schema["properties"], True)}
                required = {"required": schema.get("required", [])}
                yield Schema.of_tool(_closed(_ANY_OBJECT | keys | required))
        yield Schema.of_tool(_ANY_OBJECT)

    def _fitting(self, name: str, schemas: Sequence[Schema]) -> Schema:
        for schema in schemas:
            if not (problem := self._tried(None, {name: schema})[1]):
                return schema
        raise bad_field("tools", f"{name} cannot be enforced: {problem}")

    def _tried(self, answer: JsonObject | None, schemas: dict[str, Schema]) -> tuple[str, str]:
        """The grammar, and what is wrong with it."""
        rules = Rules(self.vocabulary)
        try:
            calls = [self.formats.calls.call.rule(rules, *each) for each in schemas.items()]
        except _BAD_SCHEMA as error:
            return "", str(error) if isinstance(error, ValueError) else "its schema is not valid"
        answers = rules.part(answer) if answer else "" if self._forced else self._free_text(rules)
        start = self.formats.reasoning.rule(
            rules, self.thinking, self.budget, answers, self._calls(rules, calls) if calls else ""
        )
        grammar = rules.grammar(start)
        # Rules for a format without JSON pass over keywords that they do not know.
        strict = [schema.as_json() for schema in schemas.values() if schema.strict]
        unused = [rules.part(part) for part in strict if not rules.has_part(part)]
        return grammar, _problem(grammar) or (
            _problem(rules.grammar(either(unused))) if unused else ""
        )

    def _free_text(self, rules: Rules) -> str:
        """Nothing that the parser would take for a call."""
        form = self.formats.calls
        limits = [rf"/\s*([^\{form.before or '{'}\s](?s:.*))?/"] if form.bare else []
        return rules.text_without([form.opener, *form.other_openers], limits)

    def _calls(self, rules: Rules, calls: Sequence[str]) -> str:
        form = self.formats.calls
        opener = rules.exact(form.opener)
        if not (self._forced or form.bare):
            text = rules.text_without(form.other_openers)
            opener = self.formats.reasoning.text_before(rules, form.opener, text)
        return form.rule(rules, opener, calls, self.parallel)


def _closed(schema: JsonObject) -> JsonObject:
    """A model that may add keys to those that a tool lists will invent some."""
    listed = schema.get("properties")
    if not isinstance(listed, dict) or schema.keys() & _ADMIT_KEYS:
        return schema
    required = schema.get("required")
    unlisted = (
        [key for key in required if str(key) not in listed] if isinstance(required, list) else []
    )
    return schema if unlisted else schema | {"additionalProperties": False}


def _without_bad_patterns(node: Any) -> Any:
    """llguidance has no look-around and no back-references."""
    if isinstance(node, list):
        return list(map(_without_bad_patterns, node))
    if not isinstance(node, dict):
        return node
    kept = {key: _without_bad_patterns(value) for key, value in node.items()}
    if isinstance(node.get("pattern"), str):
        part = json_part({"type": "string", "pattern": node["pattern"]})
        if _problem(json.dumps({"grammars": [part]})):
            del kept["pattern"]
    return kept


def _format_part(wanted: StructuredOutputs) -> JsonObject:
    if wanted.json_object:
        return json_part(_ANY_OBJECT)
    if wanted.json is not None:
        schema = json.loads(wanted.json) if isinstance(wanted.json, str) else wanted.json
        if not isinstance(schema, dict):
            raise ValueError("a schema must be a JSON object")
        check_values(schema, "structured_outputs.json")
        return json_part(schema)
    if wanted.choice is not None:
        choices = " | ".join(literal(choice) or '""' for choice in wanted.choice)
        return {"lark_grammar": f"start: CHOICE\nCHOICE: {choices}"}
    if wanted.regex is not None:
        return {"lark_grammar": f"start: /{llguidance.regex_to_lark(wanted.regex, 'd')}/"}
    assert wanted.grammar is not None
    if len(wanted.grammar) > MAX_GRAMMAR_BYTES:
        raise ValueError(f"a grammar may take {MAX_GRAMMAR_BYTES} bytes")
    return {"lark_grammar": tried("convert", wanted.grammar)}


def _problem(grammar: str) -> str:
    try:
        return tried("check", grammar)
    except ValueError as error:
        return str(error)
