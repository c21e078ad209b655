"""gpt-oss: a reply is a row of messages, each on a channel. A call is a message to a function."""

import re
from dataclasses import dataclass

from ..chat import JsonObject
from ..reasoning import ANY_TOKENS, ReasoningFormat, Splitter, Thinking
from ..stops import settled_length
from ..syntax.calls import CallFormat, NamedCall, Turns
from ..syntax.json_calls import JsonArguments
from ..syntax.rules import Rules, either, literal

_START, _CHANNEL, _MESSAGE, _END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
_NEXT = f"{_END}{_START}assistant"
_ENDS = [_END, "<|call|>", "<|return|>"]
_HEADER_STARTS = (_START, _CHANNEL, "to=")
_RECIPIENT = re.compile(r"to=functions\.([^<]+?)(?: json)?\s*(?:<|$)")

OPENAI = CallFormat(
    names=("openai",),
    signs=(_CHANNEL, "<|call|>"),
    opener=f"{_CHANNEL}commentary to=functions.",
    call=NamedCall(f"{{name}} <|constrain|>json{_MESSAGE}", JsonArguments()),
    ends_reply=True,
)


class ChannelParser:
    """Passes each call on under one header, whichever of several the model wrote."""

    def __init__(self, in_answer: bool) -> None:
        self._held = ""
        self._kind = "answer" if in_answer else ""  # of the message; none while in its header
        self._seen: set[str] = set()

    def feed(self, text: str) -> tuple[str, str]:
        self._held += text
        parts = {"thoughts": "", "answer": ""}
        while self._kind or self._read_header(parts):
            if self._kind == "call":  # it ends the reply, and its strings may hold anything
                parts["answer"], self._held = parts["answer"] + self._held, ""
                break
            hits = [(at, end) for end in _ENDS if (at := self._held.find(end)) >= 0]
            at, end = min(hits) if hits else (settled_length(self._held, _ENDS), "")
            parts[self._kind] += self._held[:at]
            self._held = self._held[at + len(end) :]
            if not end:
                break
            self._kind = ""
        return parts["thoughts"], parts["answer"]

    def flush(self) -> tuple[str, str]:
        held, self._held = self._held if self._kind else "", ""
        return (held, "") if self._kind == "thoughts" else ("", held)

    def _read_header(self, parts: dict[str, str]) -> bool:
        start = self._held.lstrip()
        if not any(start.startswith(each) or each.startswith(start) for each in _HEADER_STARTS):
            self._kind = "answer"  # the model has left the header out
            return True
        header, complete, body = self._held.partition(_MESSAGE)
        if not complete:
            return False
        self._held, self._kind = body, "answer"
        if recipient := _RECIPIENT.search(header):
            parts["answer"] += f"{OPENAI.opener}{recipient[1]} <|constrain|>json{_MESSAGE}"
            self._kind = "call"
            return True
        if f"{_CHANNEL}analysis" in header:
            self._kind = "thoughts"
        parts[self._kind] += "\n" if self._kind in self._seen else ""
        self._seen.add(self._kind)
        return True


@dataclass(frozen=True, kw_only=True)
class Channels(ReasoningFormat):
    def marks(self, thinking: Thinking) -> list[str]:
        return [self.opener, self.closer, "<|constrain|>", *_ENDS]

    def after(self, prompt: str) -> Thinking:
        return "possible" if prompt.endswith(f"{_START}assistant") else "over"

    def splitter(self, thinking: Thinking, interruption: str = "") -> Splitter:
        return ChannelParser(in_answer=thinking == "over")

    def rule(
        self, rules: Rules, thinking: Thinking, budget: int | None, answer: str, calls: str
    ) -> str:
        if thinking == "over":
            return super().rule(rules, thinking, budget, answer, calls)
        final = rules.exact(f"{_CHANNEL}final")
        header = f"{final} ({rules.exact(' <|constrain|>json')})? {rules.exact(_MESSAGE)}"
        ending = either(filter(None, [answer and f"{header} {answer}", calls]))
        return f"({rules.exact(self.opener)} {self._thoughts(rules, budget)})? {ending}"

    def free_rule(self, rules: Rules, thinking: Thinking, budget: int) -> str:
        channels = [rules.exact(_CHANNEL + name) for name in ("final", "commentary")]
        other = f"{either([*channels, literal(' to=')])} {ANY_TOKENS}"
        return f"({rules.exact(self.opener)} {self._thoughts(rules, budget)})? {other}"

    def text_before(self, rules: Rules, opener: str, text: str) -> str:
        preamble = f"{rules.exact(f'{_CHANNEL}commentary{_MESSAGE}')} {rules.until(_NEXT, text)}"
        return f"({preamble})? {rules.exact(opener)}"


def _with_analysis(turns: Turns, template: str) -> Turns:
    """Beside a call the template takes thoughts or text, not both. It shows either as thoughts."""

    def merged(turn: JsonObject) -> JsonObject:
        if "tool_calls" not in turn or not turn.get("thinking"):
            return turn
        thoughts = "\n".join(filter(None, [turn["thinking"], turn["content"]]))
        return turn | {"thinking": thoughts, "content": ""}

    return list(map(merged, turns))


CHANNELS = Channels(
    names=("openai_gptoss",),
    signs=(f"{_CHANNEL}analysis",),
    opener=f"{_CHANNEL}analysis{_MESSAGE}",
    closer=_NEXT,
    history=_with_analysis,
)
