"""How each family of models writes tool calls and reasoning."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...common.errors import StartupError
from ..chat import JsonObject
from ..reasoning import END_THINK
from ..tool_calls import CALL_FORMATS, CallFormat, format_of_template, short_id


@dataclass(frozen=True)
class Formats:
    """The two formats of one model."""

    calls: CallFormat
    tool_call_parser: str
    reasoning_parser: str | None  # None where the template shows no reasoning

    @classmethod
    def choose(
        cls, template: str, tool_call_parser: str | None, reasoning_parser: str | None
    ) -> "Formats":
        if tool_call_parser is not None and tool_call_parser not in CALL_FORMATS:
            raise StartupError(
                f"--tool-call-parser {tool_call_parser} is not one of {', '.join(CALL_FORMATS)}"
            )
        name = tool_call_parser or format_of_template(template)
        shown = "deepseek_r1" if END_THINK in template else None
        return cls(CALL_FORMATS[name], name, reasoning_parser or shown)

    def history(self, messages: list[JsonObject]) -> list[JsonObject]:
        """The same turns, with call ids and reasoning as the model's template expects them."""
        return [self._with_short_ids(turn) if self.calls.short_ids else turn for turn in messages]

    def write_calls(self, calls: Sequence[JsonObject]) -> str:
        """The text of a turn's `tool_calls`, for a template that leaves them out."""
        return "\n".join(self.calls.write(**call["function"]) for call in calls)

    def offer(self, tools: Sequence[JsonObject]) -> str:
        """What tells the model of its tools, for a template that leaves them out."""
        return self.calls.offer(tools)

    def _with_short_ids(self, turn: JsonObject) -> JsonObject:
        def short(given: str) -> str:
            fits = not given or (len(given) == 9 and given.isalnum())
            return given if fits else short_id(given.encode())

        turn = dict(turn)
        if "tool_call_id" in turn:
            turn["tool_call_id"] = short(turn["tool_call_id"])
        if "tool_calls" in turn:
            turn["tool_calls"] = [call | {"id": short(call["id"])} for call in turn["tool_calls"]]
        return turn
