"""The switches with which clients ask for more thinking or less."""

from typing import Literal, TypeVar

from msgspec import Struct

from ...text.options import Count

T = TypeVar("T")


class ThinkingConfig(Struct):
    """Anthropic's, which DeepSeek's and GLM's chat APIs take too."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Count | None = None

    @property
    def is_on(self) -> bool:
        """A template's switch is for the thinking before a reply, which `between_tools` omits."""
        return self.type in ("enabled", "adaptive")


class ReasoningConfig(Struct):
    """The Responses API's, with the fields that OpenRouter adds in chat."""

    effort: str | None = None
    enabled: bool | None = None
    max_tokens: Count | None = None
    exclude: bool | None = None


def first_given(*values: T | None) -> T | None:
    return next((value for value in values if value is not None), None)
