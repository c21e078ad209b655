"""OpenAI's custom tools, which take free text. The model sees a function of one string."""

import json
import re

from msgspec import Struct

from ...text.chat import Function

# A custom tool takes free text, but models are trained to call with named arguments.
_FREE_TEXT = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's input, as plain text."}},
    "required": ["input"],
    "additionalProperties": False,
}
_INPUT_START = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_WHOLE_CHARACTERS = re.compile(
    r'(?:[^"\\]|\\["\\/bfnrt]|\\u(?!d[89a-f])[\da-f]{4}|\\ud[89ab][\da-f]{2}\\ud[c-f][\da-f]{2})*+',
    re.IGNORECASE,
)


class InputFormat(Struct):
    type: str = "text"
    syntax: str | None = None
    definition: str | None = None


def as_function(name: str, description: str | None, wanted: InputFormat | None) -> Function:
    wanted = wanted or InputFormat()
    grammar = wanted.definition and f"Its input follows this {wanted.syntax}:\n{wanted.definition}"
    return Function(name, "\n\n".join(filter(None, [description, grammar])), _FREE_TEXT)


class CustomInput:
    """A custom tool's text, taken out of its call's arguments as they stream."""

    def __init__(self) -> None:
        self._unread = ""
        self._begun = False

    def feed(self, arguments: str) -> str:
        self._unread += arguments
        if not self._begun:
            if not (start := _INPUT_START.match(self._unread)):
                return ""
            self._unread, self._begun = self._unread[start.end() :], True
        whole = _WHOLE_CHARACTERS.match(self._unread)
        assert whole
        try:
            text: str = json.loads(f'"{whole[0]}"', strict=False)
        except ValueError:
            return ""
        self._unread = self._unread[whole.end() :]
        return text

    def flush(self) -> str:
        """Arguments of another shape go to the tool as they are, and it can say what is wrong."""
        return "" if self._begun else self._unread
