"""How each family of models writes tool calls and reasoning, and which of them a model uses."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ...common.errors import StartupError
from ..chat import JsonObject
from ..reasoning import ReasoningFormat
from ..syntax.calls import CallFormat, Turns, to_json
from .deepseek import DEEPSEEK_V3, DEEPSEEK_V4, DEEPSEEK_V31, DEEPSEEK_V32, DEEPSEEK_V41
from .gemma import GEMMA4, GEMMA4_THOUGHT
from .glm import GLM45, GLM47
from .granite import GRANITE, GRANITE_PHRASES, GRANITE_TAGS
from .harmony import CHANNELS, OPENAI
from .hermes import HERMES
from .kimi import KIMI_K2
from .llama import LLAMA3_JSON
from .minimax import MINIMAX_M2
from .mistral import MISTRAL_ARGS, MISTRAL_LIST, MISTRAL_THINK
from .olmo import OLMO3
from .pythonic import LFM2, PYTHONIC
from .qwen import QWEN3_CODER
from .think import THINK, THINK_OPENED

# A template has the first format whose signs it holds, so the more particular come first.
CALL_FORMATS = (
    *(OPENAI, GEMMA4, KIMI_K2, MINIMAX_M2, LFM2, GRANITE, MISTRAL_ARGS, MISTRAL_LIST),
    *(DEEPSEEK_V32, DEEPSEEK_V4, DEEPSEEK_V41, DEEPSEEK_V3, DEEPSEEK_V31),
    *(QWEN3_CODER, GLM45, GLM47, HERMES, OLMO3, PYTHONIC, LLAMA3_JSON),
)
REASONING_FORMATS = (
    *(CHANNELS, GEMMA4_THOUGHT, MISTRAL_THINK, GRANITE_TAGS, GRANITE_PHRASES),
    *(THINK, THINK_OPENED),
)

Format = TypeVar("Format", CallFormat, ReasoningFormat)


@dataclass(frozen=True)
class Formats:
    """The two formats of one model."""

    calls: CallFormat
    reasoning: ReasoningFormat
    tool_call_parser: str
    reasoning_parser: str | None  # None where the template shows no reasoning
    template: str
    is_guess: bool  # the template takes tools, and writes calls in no format that we know

    @classmethod
    def choose(
        cls,
        template: str,
        tokens: Collection[str],
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
    ) -> "Formats":
        """`tokens` are the tokenizer's added ones. A flag overrides what the template shows."""
        # Mistral's two forms have one name, and only the newer has a token for [ARGS].
        signs = " ".join([template, *tokens]) if tool_call_parser else template
        calls = _chosen(CALL_FORMATS, signs, tool_call_parser, "--tool-call-parser")
        if not tool_call_parser and not re.search(r"\btools\b", template):
            # Distilled models have their teacher's template, but never learnt its calls.
            calls = calls if calls and calls.opener in tokens else HERMES
        is_guess = calls is None
        calls = calls or HERMES
        reasoning = _chosen(REASONING_FORMATS, template, reasoning_parser, "--reasoning-parser")
        if calls is OPENAI:  # its calls are messages on a channel
            reasoning, reasoning_parser = CHANNELS, None
        shown = reasoning_parser or (reasoning.names[0] if reasoning else None)
        name = tool_call_parser or calls.names[0]
        return cls(calls, reasoning or THINK, name, shown, template, is_guess)

    def history(self, turns: Turns) -> Turns:
        """The same turns, with call ids and reasoning as the model's template expects them."""
        fields = [name for name in ("reasoning", "thinking") if name in self.template]
        turns = [
            turn | dict.fromkeys(fields, turn["reasoning_content"])
            if "reasoning_content" in turn
            else turn
            for turn in turns
        ]
        if self.reasoning.history:
            turns = self.reasoning.history(turns, self.template)
        return self.calls.history(turns) if self.calls.history else turns

    def write_calls(self, calls: Sequence[JsonObject]) -> str:
        """The text of a turn's `tool_calls`, for a template that leaves them out."""
        return self.calls.write([call["function"] for call in calls])

    def offer(self, tools: Sequence[JsonObject]) -> str:
        """What tells the model of its tools, for a template that leaves them out."""
        functions = [tool["function"] for tool in tools]
        # A small model copies the example, so it shows an argument only if some tool takes one.
        takes_any = any(function["parameters"].get("properties") for function in functions)
        arguments = {"an argument": "its value"} if takes_any else {}
        example = self.calls.write([{"name": "the tool's name", "arguments": arguments}])
        listed = "\n".join(map(to_json, functions))
        return f"You can call these tools:\n{listed}\n\nTo call one, write:\n{example}"


def _chosen(formats: Sequence[Format], template: str, name: str | None, flag: str) -> Format | None:
    named = [form for form in formats if name is None or name in form.names]
    if not named:
        known = sorted({each for form in formats for each in form.names})
        raise StartupError(f"{flag} {name} is not one of {', '.join(known)}")
    shown = (form for form in named if all(sign in template for sign in form.signs))
    return next(shown, None if name is None else named[-1])
