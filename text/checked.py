"""Plain data to a typed value, or to an error that names the field at fault."""

import math
import re
from typing import Any, TypeVar

import msgspec

from ..common.errors import RequestError

MAX_DEPTH = 64

T = TypeVar("T")

_SURROGATE = re.compile("[\ud800-\udfff]")
_PROBLEM = re.compile(r"(.*?)(?: - at (?:`key` in )?`\$\.?(.*)`)?", re.DOTALL)
_FIELD_PROBLEM = re.compile(r"Object (contains unknown|missing required) field `(.*)`", re.DOTALL)


def convert(value: object, kind: type[T], within: str = "") -> T:
    try:
        return msgspec.convert(value, kind, str_keys=True)
    except msgspec.ValidationError as error:
        parts = _PROBLEM.fullmatch(str(error))
        assert parts
        problem, path = parts[1], [within, parts[2]]
        if field := _FIELD_PROBLEM.fullmatch(problem):
            path.append(field[2])
            problem = "not supported" if "unknown" in field[1] else "required"
        raise bad_field(".".join(filter(None, path)).replace(".[", "["), problem) from None


def check_values(value: Any, path: str = "", depth: int = 0, *, mend: bool = False) -> Any:
    """Refuse what Python's JSON parser accepts and the rest of the system could not carry.

    With `mend`, half a character, as a tool leaves when it cuts UTF-16 text, becomes U+FFFD.
    """
    if isinstance(value, str):
        text, halves = _SURROGATE.subn("\ufffd", value)
        if halves and not mend:
            raise bad_field(
                path, "holds half of a UTF-16 surrogate pair, or bytes that are not UTF-8"
            )
        return text
    if isinstance(value, float) and not math.isfinite(value):
        raise bad_field(path, "not a finite number")
    if isinstance(value, dict | list) and depth == MAX_DEPTH:
        raise bad_field(path, f"nested more than {MAX_DEPTH} deep")
    # A body may hold millions of values, so the plain ones cost no call.
    if isinstance(value, dict):
        return {
            key if type(key) is str and key.isascii() else check_values(key, path, mend=mend): (
                item
                if type(item) is int or (type(item) is str and item.isascii())
                else check_values(item, _field_path(path, key), depth + 1, mend=mend)
            )
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [
            item
            if type(item) is int or (type(item) is str and item.isascii())
            else check_values(item, f"{path}[{index}]", depth + 1, mend=mend)
            for index, item in enumerate(value)
        ]
    return value


def _field_path(path: str, key: object) -> str:
    return f"{path}.{key!s:.64}" if path else f"{key!s:.64}"


def bad_field(param: str, problem: str) -> RequestError:
    return RequestError(f"{param or 'the body'}: {problem}", param=param or None)
