"""A batch's input: each line is a request, or says what is wrong with it."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Raw, Struct
from xxhash import xxh3_128_hexdigest

from ...common.errors import StartupError
from .ledger import Ledger

ID_PREFIX = "batch_req_v1_"
MAX_LINE_CHARACTERS = 2**26
ROUTES = (
    *("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"),
    *("/v1/embeddings", "/v1/rerank", "/v2/rerank", "/rerank", "/v1/score", "/score", "/classify"),
)


class Problem(Struct):
    """OpenAI's `BatchError`."""

    code: str
    message: str
    line: int | None = None
    param: str | None = None


@dataclass(frozen=True)
class Line:
    id: str  # from its text, so that a result finds its line again however the file was edited
    number: int
    custom_id: str | None
    route: str = ""
    body: dict[str, Raw] = field(default_factory=dict)
    problem: Problem | None = None


class _Named(Struct):
    custom_id: str


class _Request(Struct):
    url: str
    body: dict[str, Raw]
    method: Literal["POST", "post"] = "POST"


def read_lines(path: Path, ledger: Ledger) -> Iterator[Line]:
    try:
        if path.exists() and not path.is_file():
            raise StartupError(f"{path} must be a regular file, since it is read twice")
        with path.open("rb") as file:
            encoding = json.detect_encoding(file.read(4))
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            starts = iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), "")
            for number, text in enumerate(starts, 1):
                if len(text) > MAX_LINE_CHARACTERS and text[-1] != "\n":
                    while (rest := file.readline(2**20)) and rest[-1] != "\n":
                        pass
                    message = f"the line has more than {MAX_LINE_CHARACTERS:,} characters"
                    yield _bad(None, Problem("line_too_long", message, number))
                elif text := text.strip().removeprefix("\ufeff"):  # `cat` leaves marks in mid-file
                    yield _parse(text, number, ledger)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise StartupError(f"cannot read {path}: {reason}") from None


def _parse(text: str, number: int, ledger: Ledger) -> Line:
    custom_id = None

    def bad(code: str, message: str, param: str | None = None) -> Line:
        return _bad(custom_id, Problem(code, message, number, param))

    try:
        data = text.encode()
        name = msgspec.json.decode(data, type=_Named).custom_id
        if (first := ledger.first_line_with(name, number)) != number:
            # It gets none, or it would hide the first from whoever looks results up by theirs.
            return bad("duplicate_custom_id", f"line {first} is {name[:200]!r} too", "custom_id")
        custom_id = name
        request = msgspec.json.decode(data, type=_Request)
    except UnicodeError:
        return bad("invalid_json_line", "the line is not UTF-8")
    except msgspec.ValidationError as error:
        return bad("invalid_request", str(error))
    except (msgspec.DecodeError, RecursionError) as error:
        return bad("invalid_json_line", f"each line must be one JSON object: {error}")
    if request.url not in ROUTES:
        return bad("invalid_url", f"{request.url[:200]!r} is not one of {', '.join(ROUTES)}", "url")
    for name in ("stream", "background"):
        if request.body.get(name) == Raw(b"true"):
            return bad("invalid_request", f"a batch takes whole replies; remove {name}", name)
    return Line(ID_PREFIX + xxh3_128_hexdigest(data), number, custom_id, request.url, request.body)


def _bad(custom_id: str | None, problem: Problem) -> Line:
    """Its id comes from the error, which is so written anew when the line moves or changes."""
    digest = xxh3_128_hexdigest(msgspec.json.encode([custom_id, problem]))
    return Line(ID_PREFIX + digest, problem.line or 0, custom_id, problem=problem)
