"""Plain data to a typed value, or to an error that names the field at fault."""

import math
import re
from typing import TypeVar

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
        raise bad_field(".".join(filter(None, path)), problem) from None


def check_values(value: object, path: str = "", depth: int = 0) -> None:
    """Refuse what Python's JSON parser accepts and the rest of the system could not carry."""
    if isinstance(value, str) and _SURROGATE.search(value):
        raise bad_field(path, "holds half of a UTF-16 surrogate pair")
    if isinstance(value, float) and not math.isfinite(value):
        raise bad_field(path, "not a finite number")
    if isinstance(value, dict | list) and depth == MAX_DEPTH:
        raise bad_field(path, f"nested more than {MAX_DEPTH} deep")
    if isinstance(value, dict):
        for key, item in value.items():
            check_values(key, path)
            check_values(item, f"{path}.{key!s:.64}" if path else f"{key!s:.64}", depth + 1)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            if not isinstance(item, int):
                check_values(item, f"{path}[{index}]", depth + 1)


def bad_field(param: str, problem: str) -> RequestError:
    return RequestError(f"{param or 'the body'}: {problem}", param=param or None)
