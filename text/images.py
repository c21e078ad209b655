"""A prompt's images, on their way through the chat template and the tokenizer.

The dialects and the repairs of a history work on plain text, so an image travels inside it: first
as a mark with its URL, then as one with its number. No client can write a mark.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import groupby, islice
from typing import TYPE_CHECKING, Any

from ..common.errors import ImageError, RequestError
from ..protocol.images import Image
from .chat import IMAGE_MARK, JsonObject, left_out, marked_image
from .checked import bad_field

if TYPE_CHECKING:
    from ..images.reader import ImageReader, Picture, Pictures

Turns = list[JsonObject]

# A line break joins a message's parts, but transformers' templates put none beside an image.
_NUMBERED = re.compile(rf"{IMAGE_MARK}(\d+)\.")
_NUMBERED_PART = re.compile(rf"\n?({IMAGE_MARK}\d+\.)\n?")
_QUOTED = f"{IMAGE_MARK}quoted"  # a placeholder that is a user's own text


class ImagesNeeded(Exception):  # not an error
    """The caller reads them, with no thread kept waiting, and prepares the request again."""

    def __init__(self, reader: "ImageReader", urls: dict[str, bool]) -> None:
        self.read = partial(reader.read, urls)


class Album:
    """One prompt's. Without a `reader`, the model takes no images."""

    def __init__(
        self, reader: "ImageReader | None" = None, pictures: "Pictures | None" = None
    ) -> None:
        self._reader, self._read = reader, pictures if reader else None
        self.shown: list[Picture] = []

    def take(self, turns: Turns, param: str) -> Turns:
        """Each image becomes a number, a note that it was left out, or an error."""
        if self._reader and any(IMAGE_MARK in turn["content"] for turn in turns):
            self._check(self._reader, turns, param)
        albums = {"content": self, "reasoning_content": Album()}
        return [
            turn | {key: albums[key]._numbered(turn[key]) for key in albums if key in turn}
            for turn in turns
        ]

    def in_text(self, text: str, urls: list[str], param: str) -> str:
        """For a prompt that no template has written, with a placeholder for each image."""
        if not self._reader:
            return left_out("image", param)
        first, *rest = text.split(self._reader.placeholder)
        if len(rest) != len(urls):
            wanted = f"{self._reader.placeholder} once for each of its {len(urls)} images"
            raise bad_field(param, f"must hold {wanted}")
        marked = (f"\n{marked_image('image', u)}\n{t}" for u, t in zip(urls, rest, strict=True))
        return str(
            self.take([{"role": "", "content": first + "".join(marked)}], param)[0]["content"]
        )

    def render(self, template: Callable[[Turns, Turns], str], turns: Turns, tools: Turns) -> str:
        """A user's images are the template's to place. Any others stay where they are."""
        if not (self.shown and (reader := self._reader)):
            return template(turns, tools)
        before, after = reader.frame
        framed = partial(_NUMBERED.sub, lambda number: before + number[0] + after)
        with suppress(Exception):  # it may know no parts, or fail on them in any way
            numbers: list[str] = []
            quoted_turns, quoted_tools = _replaced([turns, tools], reader.placeholder, _QUOTED)
            text = template([_in_parts(turn, numbers) for turn in quoted_turns], quoted_tools)
            pieces = zip(framed(text).split(reader.placeholder), [*numbers, ""], strict=True)
            return "".join(map("".join, pieces)).replace(_QUOTED, reader.placeholder)
        return framed(template(turns, tools))

    @property
    def num_rows(self) -> int:
        return sum(map(self._rows_in, (picture.text for picture in self.shown)))

    def encode(
        self, text: str, encode: Callable[[str], list[int]], param: str
    ) -> tuple[list[int], tuple[Image, ...]]:
        assert self._reader
        pieces = _NUMBERED.split(text)
        if len(set(pieces[1::2])) < len(self.shown):
            raise bad_field(param, "the chat template leaves out one of its images")
        pictures = [self.shown[int(number)] for number in pieces[1::2]]
        pieces[1::2] = [picture.text for picture in pictures]
        tokens = encode("".join(pieces))
        places = [at for at, token in enumerate(tokens) if token == self._reader.token_id]
        if len(places) != sum(counts := list(map(self._rows_in, pieces))):
            raise bad_field(param, f"the tokenizer does not keep {self._reader.token} one token")
        rest = iter(places)
        own = [list(islice(rest, count)) for count in counts][1::2]
        return tokens, tuple(
            Image(picture.digest, _runs(at), picture.grid, picture.file)
            for picture, at in zip(pictures, own, strict=True)
        )

    def _rows_in(self, text: str) -> int:
        return text.count(self._reader.token) if self._reader else 0

    def _check(self, reader: "ImageReader", turns: Turns, param: str) -> None:
        """A tool's image that cannot be read becomes a note, since its client did not choose it."""
        marks = [
            (mark.split(" ", 2), turn["role"] == "tool")
            for turn in turns
            for mark in turn["content"].split(IMAGE_MARK)[1::2]
        ]
        if len(marks) > (most := reader.settings.max_images):
            raise bad_field(param, f"its {len(marks)} images are past --max-images {most}")
        if self._read is None:
            optional: dict[str, bool] = {}
            for (_, _, url), from_tool in marks:
                optional[url] = optional.get(url, True) and from_tool
            raise ImagesNeeded(reader, optional)
        for number, ((_, where, url), from_tool) in enumerate(marks, 1):
            if isinstance(error := self._read.get(url), ImageError) and not from_tool:
                message = f"{where or param}: image {number} cannot be used: {error}"
                raise RequestError(message, param=where or param, code="invalid_image")

    def _numbered(self, content: str) -> str:
        if len(pieces := content.split(IMAGE_MARK)) == 1:
            return content
        pieces[1::2] = [self._stand_in(*mark.split(" ", 2)) for mark in pieces[1::2]]
        return _NUMBERED_PART.sub(r"\1", "".join(pieces))

    def _stand_in(self, kind: str, param: str, url: str) -> str:
        if self._read is None:
            return left_out(kind, param)
        if isinstance(picture := self._read.get(url, ImageError("unread")), ImageError):
            return f"[image left out: {picture}]"
        self.shown.append(picture)
        return f"{IMAGE_MARK}{len(self.shown) - 1}."


def _in_parts(turn: JsonObject, numbers: list[str]) -> JsonObject:
    """Adds the numbers of the images that it has made parts of."""
    if turn["role"] != "user" or len(pieces := _NUMBERED_PART.split(turn["content"])) == 1:
        return turn
    numbers += pieces[1::2]
    parts = [
        {"type": "image"} if index % 2 else {"type": "text", "text": piece}
        for index, piece in enumerate(pieces)
        if piece
    ]
    return turn | {"content": parts}


def _replaced(value: Any, old: str, new: str) -> Any:
    if isinstance(value, dict):
        return {key: _replaced(item, old, new) for key, item in value.items()}
    if isinstance(value, list):
        return [_replaced(item, old, new) for item in value]
    return value.replace(old, new) if isinstance(value, str) else value


def _runs(places: list[int]) -> tuple[tuple[int, int], ...]:
    groups = (list(run) for _, run in groupby(enumerate(places), lambda pair: pair[1] - pair[0]))
    return tuple((run[0][1], run[-1][1] + 1) for run in groups)
