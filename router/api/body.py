"""A request's bytes to its typed body."""

import json
import json.scanner
from typing import Any, ClassVar, Protocol, TypeVar

from ...common.errors import RequestError
from ...text.checked import bad_field, check_values, convert

_MAX_BRACKETS = 500_000  # millions of lists would hold the GIL, and so every stream, for seconds
_MANY_QUOTES = 100_000


class Body(Protocol):
    """A struct that refuses every field it does not know, but for these."""

    harmless: ClassVar[frozenset[str]]  # dropped, whatever their value
    neutral: ClassVar[dict[str, tuple[Any, ...]]]  # dropped at these values, which ask for nothing

    @property
    def model(self) -> str | None: ...


B = TypeVar("B", bound=Body)


def parse_body(data: bytes | bytearray, kind: type[B]) -> B:
    """A field that is null counts as absent."""
    if data.count(b"[") + data.count(b"{") > _MAX_BRACKETS:
        raise RequestError(f"the body has more than {_MAX_BRACKETS} opening brackets")
    try:
        text = data.decode(json.detect_encoding(data), "surrogateescape")
        fields = _decoder(data).decode(text)
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    except RecursionError:
        raise RequestError("the body is nested too deep") from None
    if not isinstance(fields, dict):
        raise RequestError("the body must be a JSON object")
    fields = check_values(fields, mend=_has_history(fields))
    kept = {}
    for name, value in fields.items():
        if value is None or name in kind.harmless:
            continue
        if name not in kind.neutral:
            # Sliders and some languages write 100 as 100.0.
            kept[name] = int(value) if isinstance(value, float) and value.is_integer() else value
        elif value not in kind.neutral[name]:
            raise bad_field(name, f"only {json.dumps(kind.neutral[name][0])} is supported")
    return convert(kept, kind)


def _decoder(data: bytes | bytearray) -> json.JSONDecoder:
    """One that lets other threads run. The parser in C does so only where it calls Python."""
    decoder = json.JSONDecoder(parse_int=_integer, parse_float=_real)
    if data.count(b'"') > _MANY_QUOTES:  # it has no hook for strings
        decoder.object_pairs_hook = lambda pairs: dict(pair for pair in pairs)  # likewise
        decoder.scan_once = json.scanner.py_make_scanner(decoder)  # type: ignore[attr-defined]
    return decoder


def _has_history(fields: dict[str, Any]) -> bool:
    """Broken text in an opening question is refused. Later, a client could never take it back."""
    turns = fields.get("messages") or fields.get("input")
    return isinstance(turns, list) and any(
        isinstance(turn, dict) and turn.get("role") not in ("system", "developer", "user")
        for turn in turns
    )


def _real(digits: str) -> float:
    return float(digits)


def _integer(digits: str) -> int | float:
    """One too long for Python to parse becomes infinite, so that its field can be named."""
    return int(digits) if len(digits) < 4000 else float(digits)
