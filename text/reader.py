"""A request's tokens to deltas: the one stream of events from which every reply is built."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from msgspec import Struct

from ..protocol.generation import Token
from .chat import JsonObject
from .detokenizer import Detokenizer
from .formats.think import THINK
from .reasoning import ReasoningFormat, Thinking
from .stops import StopStrings
from .syntax.calls import CallFormat
from .tool_calls import Call, CallParser
from .vocabulary import Vocabulary

Finish = Literal["stop", "length", "tool_calls"]


class Delta(Struct):
    """What one token adds to a choice, or what many do, joined."""

    choice: int
    tokens: Sequence[Token]
    reasoning: str = ""
    text: str = ""
    calls: Sequence[Call] = ()
    finish: Finish | None = None
    stop: str | None = None  # the stop string that ended the choice


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How to read one request's tokens."""

    vocabulary: Vocabulary
    hidden: frozenset[int]  # tokens that leave no text
    starts_text: bool
    stop_strings: Sequence[str]
    keep_stop: bool
    min_tokens: int  # stop strings do not count before this many
    reasoning_format: ReasoningFormat = THINK
    thinking: Thinking = "over"
    interruption: str = ""  # the start of a call, which ends thoughts too
    call_format: CallFormat | None = None
    tools: Mapping[str, JsonObject] = field(default_factory=dict)  # the schema of each
    only_one_call: bool = False

    def as_text(self) -> "Reading":
        """Leaves thoughts and calls in the text."""
        return replace(self, reasoning_format=THINK, thinking="over", call_format=None)


class ChoiceReader:
    """Passes a choice's tokens through each stage: bytes, stop strings, reasoning, tool calls."""

    def __init__(self, reading: Reading, choice: int) -> None:
        self._reading = reading
        self._choice = choice
        self._bytes = Detokenizer(reading.vocabulary, reading.hidden, reading.starts_text)
        self._stops = StopStrings(reading.stop_strings, reading.keep_stop)
        form = reading.call_format
        self._calls = form and CallParser(form, reading.tools, reading.only_one_call)
        self._reasoning = reading.reasoning_format.splitter(reading.thinking, reading.interruption)
        self.finished = False

    def read(self, token: Token) -> Delta:
        reading = self._reading
        finish: Finish | None = token.finish_reason
        text = "" if finish == "stop" and not reading.keep_stop else self._bytes.feed(token.id)
        if finish:
            text += self._bytes.flush()
        if reading.stop_strings and token.position + 1 >= reading.min_tokens:
            text = self._stops.feed(text)
            if self._stops.found:
                finish = "stop"
            elif finish:
                text += self._stops.flush()

        reasoning, text = self._reasoning.feed(text)
        if finish:
            last_reasoning, last_text = self._reasoning.flush()
            reasoning, text = reasoning + last_reasoning, text + last_text

        calls: Sequence[Call] = ()
        if self._calls:
            text, calls = self._calls.feed(text, finish)
            if self._calls.done or (finish == "stop" and self._calls.count):
                finish = "tool_calls"

        self.finished = finish is not None
        return Delta(self._choice, (token,), reasoning, text, calls, finish, self._stops.found)


def join_choices(deltas: Iterable[Delta]) -> list[Delta]:
    """One delta for each choice, in order."""
    by_choice: dict[int, list[Delta]] = {}
    for delta in deltas:
        by_choice.setdefault(delta.choice, []).append(delta)
    return [
        Delta(
            choice,
            [token for part in parts for token in part.tokens],
            "".join(part.reasoning for part in parts),
            "".join(part.text for part in parts),
            join_calls(call for part in parts for call in part.calls),
            parts[-1].finish,
            parts[-1].stop,
        )
        for choice, parts in sorted(by_choice.items())
    ]


def join_calls(calls: Iterable[Call]) -> list[Call]:
    by_index: dict[int, list[Call]] = {}
    for call in calls:
        by_index.setdefault(call.index, []).append(call)
    return [
        Call(index, "".join(part.arguments for part in parts), parts[0].id, parts[0].name)
        for index, parts in by_index.items()
    ]
