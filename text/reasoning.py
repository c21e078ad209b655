"""Separating the thoughts that open a reply from its answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from .stops import settled_length
from .syntax.calls import Turns
from .syntax.rules import Rules, either

# Where a reply begins: it may open its thoughts, its prompt has opened them, or it has none.
Thinking = Literal["possible", "open", "over"]

ANY_TOKENS = "<[*]>*"


class Splitter(Protocol):
    def feed(self, text: str) -> tuple[str, str]:
        """The next (reasoning, answer)."""

    def flush(self) -> tuple[str, str]: ...


@dataclass(frozen=True, kw_only=True)
class ReasoningFormat:
    names: Sequence[str]  # vLLM's, for --reasoning-parser
    signs: Sequence[str]  # a template that holds all of these writes this format
    opener: str
    closer: str
    answer_tags: tuple[str, str] = ("", "")  # may surround the answer that follows thoughts
    history: Callable[[Turns, str], Turns] | None = None  # also takes the template's source

    def marks(self, thinking: Thinking) -> list[str]:
        """What its splitter must see, even where those are special tokens."""
        return [] if thinking == "over" else [self.opener, self.closer, *self.answer_tags]

    def after(self, prompt: str) -> Thinking:
        prompt = prompt.rstrip()
        if prompt.endswith(self.opener):
            return "open"
        return "over" if prompt.endswith(self.closer) else "possible"

    def splitter(self, thinking: Thinking, interruption: str = "") -> Splitter:
        return ReasoningParser(self, thinking, interruption)

    def rule(
        self, rules: Rules, thinking: Thinking, budget: int | None, answer: str, calls: str
    ) -> str:
        """A reply that ends in `answer` or in `calls`. One of them may be empty."""
        ending = either(filter(None, [answer, calls]))
        if thinking == "over":
            return ending
        thoughts = f"{self._thoughts(rules, budget)} SPACE? {ending}"
        if thinking == "open":
            return thoughts
        return either([f"{self._opening(rules)} {thoughts}", ending])

    def free_rule(self, rules: Rules, thinking: Thinking, budget: int) -> str:
        """Any reply whose thoughts keep to the budget."""
        thoughts = f"{self._thoughts(rules, budget)} {ANY_TOKENS}"
        if thinking == "open":
            return thoughts
        marker = rules.any_marker_but(self.opener)
        thoughtless = f"TEXT ({marker} {ANY_TOKENS})?" if marker else "TEXT"
        return either([f"{self._opening(rules)} {thoughts}", thoughtless])

    def text_before(self, rules: Rules, opener: str, text: str) -> str:
        """What may be said before the first call, and that call's opener."""
        return rules.until(opener, text)

    def _opening(self, rules: Rules) -> str:
        return rules.until(self.opener, r"/[ \n]{0,2}/")

    def _thoughts(self, rules: Rules, budget: int | None) -> str:
        return rules.until(self.closer) if budget is None else rules.at_most(budget, self.closer)


class ReasoningParser:
    """The tags, and the white space next to them, belong to neither part."""

    def __init__(self, form: ReasoningFormat, thinking: Thinking, interruption: str = "") -> None:
        """`interruption` ends the thoughts too, and is a part of the answer."""
        self._form, self._interruption = form, interruption
        self._ends = list(filter(None, [form.closer, interruption]))
        self._state: Literal[Thinking, "closed", "tagged"] = thinking
        self._held = ""
        self._after_tag = thinking == "open"

    def feed(self, text: str) -> tuple[str, str]:
        if self._after_tag:
            text = text.lstrip()
            self._after_tag = not text
        if self._state == "over":
            return "", text
        text, self._held = self._held + text, ""
        if self._state == "possible":
            return self._enter(text, self._form.opener, "open")
        if self._state == "closed":
            return self._enter(text, self._form.answer_tags[0], "tagged")
        ends = self._ends if self._state == "open" else [self._form.answer_tags[1]]
        hits = [(at, end) for end in ends if (at := text.find(end)) >= 0]
        at, end = min(hits) if hits else (settled_length(text, ends), "")
        inside = text[:at].rstrip()
        reasoning, answer = (inside, "") if self._state == "open" else ("", inside)
        if not end:
            self._held = text[len(inside) :]
            return reasoning, answer
        tagged = self._state == "open" and self._form.answer_tags[0]
        self._state, self._after_tag = "closed" if tagged else "over", True
        rest = text[at + len(end) :] if end != self._interruption else text[at:]
        return reasoning, answer + self.feed(rest)[1]

    def flush(self) -> tuple[str, str]:
        held, self._held = self._held, ""
        return (held, "") if self._state == "open" else ("", held)

    def _enter(self, text: str, tag: str, state: Literal["open", "tagged"]) -> tuple[str, str]:
        start = text.lstrip()
        if start.startswith(tag):
            self._state, self._after_tag = state, True
            return self.feed(start.removeprefix(tag))
        if tag.startswith(start):
            self._held = text
            return "", ""
        self._state = "over"
        return "", text
