"""The ways to write a flag: short, cut, with underscores or dots, in a row, or in a YAML file."""

import json
import re
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal

from ...common.errors import StartupError

# A list grows when its flag is repeated. A row, like a single value, is replaced.
Shape = Literal["switch", "value", "list", "row"]
Shapes = Mapping[str, Shape | None]  # of every known flag. None: it is refused, whatever follows
Value = bool | str | list[str]

_SHORT_NAMES = {
    "h": "help",
    "tp": "tensor-parallel-size",
    "dp": "data-parallel-size",
    "pp": "pipeline-parallel-size",
    "dcp": "decode-context-parallel-size",
    "pcp": "prefill-context-parallel-size",
    "ep": "enable-expert-parallel",
    "q": "quantization",
    "O": "optimization-level",
    "ac": "attention-config",
    "cc": "compilation-config",
    "sc": "speculative-config",
    "asc": "api-server-count",
}
_TRUTHS = {"true": True, "false": False}
_FLAG = re.compile(r"(--?)([A-Za-z][\w-]*)((?:\.[^=]+)?)(?:=(.*))?", re.DOTALL)


@dataclass
class Line:
    words: list[str] = field(default_factory=list)  # what belongs to no flag: the model
    flags: dict[str, Value] = field(default_factory=dict)  # by long name, without the dashes


def read_line(arguments: list[str], shapes: Shapes) -> Line:
    """With what `--config` and `--model` say folded in. The command line wins over the file."""
    line, last_of_rows = _read_arguments(arguments, shapes)
    if "config" in line.flags:
        from_file = _read_file(_only_value("config", line.flags.pop("config")), shapes)
        if line.words:
            from_file.pop("model", None)
        line.flags = {n: v for n, v in from_file.items() if n not in line.flags} | line.flags
    if "model" in line.flags:
        line.words.append(_only_value("model", line.flags.pop("model")))
    if not line.words and last_of_rows:  # as in `--served-model-name NAME MODEL`
        if len(last_of_rows) > 1:
            raise StartupError("put MODEL before the flags that take several values")
        [(row, index)] = last_of_rows
        line.words.append(row.pop(index))
    return line


def count_of(text: str) -> int | None:
    """8k is 8,000, and 8K is 8,192. None if `text` has no such suffix."""
    if match := re.fullmatch(r"(\d{1,20}(?:\.\d{1,20})?)([kmgt])|(\d{1,20})([KMGT])", text.strip()):
        number, suffix = filter(None, match.groups())
        base = 1000 if suffix.islower() else 1024
        return int(Decimal(number) * base ** ("kmgt".index(suffix.lower()) + 1))
    return None


def _read_arguments(
    arguments: list[str], shapes: Shapes
) -> tuple[Line, list[tuple[list[str], int]]]:
    """Also gives where each row of several values ends, since the model may be there."""
    line, rest, last_of_rows = Line(), deque(arguments), []
    while rest and (word := rest.popleft()) != "--":
        if not (match := _FLAG.fullmatch(re.sub(r"^-O(?=\d$)", "-O=", word))):
            line.words.append(word)
            continue
        dashes, written, keys, attached = match.groups()
        name, on = _name(_SHORT_NAMES.get(written, word) if dashes == "-" else written, shapes)
        shape = shapes.get(name)
        if keys and shape not in ("value", None):
            raise StartupError(f"--{name} takes no JSON, and so no {keys}")
        shape = "value" if keys else shape
        values = [] if attached is None else [attached]
        if shape not in ("switch", None) and not values:
            if not rest:
                raise StartupError(f"{word} needs a value")
            values.append(rest.popleft())
        if shape == "switch" and not values and rest and rest[0].lower() in _TRUTHS:
            values.append(rest.popleft())
        while shape in ("list", "row", None) and rest and not rest[0].startswith("-"):
            values.append(rest.popleft())
        before = line.flags.pop(name, None)  # so that the order is that of the last mentions
        if keys:
            line.flags[name] = _with_key(before, keys[1:], values[0])
        elif shape in ("list", "row"):
            row = before if shape == "list" and isinstance(before, list) else []
            row += values
            line.flags[name] = row
            last_of_rows += [(row, len(row) - 1)] * (len(values) > 1)
        else:
            line.flags[name] = _single(values[0], shape, on) if values else on
    line.words += rest
    return line, last_of_rows


def _name(written: str, shapes: Shapes) -> tuple[str, bool]:
    """And whether it turns a switch on."""
    name = written.replace("_", "-")
    if name.startswith("no-") and shapes.get(whole := _completed(name[3:], shapes)) == "switch":
        return whole, False
    return _completed(name, shapes), True


def _completed(start: str, shapes: Shapes) -> str:
    """argparse takes any beginning that only one flag has, and people's manifests rely on it."""
    names = [name for name in shapes if name.startswith(start)]
    return names[0] if len(names) == 1 else start


def _single(text: str, shape: Shape | None, on: bool) -> Value:
    """Older releases of vLLM took `--enable-chunked-prefill False`."""
    truth = _TRUTHS.get(text.lower()) if shape == "switch" else None
    return text if truth is None else truth == on


def _with_key(before: Value | None, path: str, text: str) -> str:
    """`--flag.a.b 1` adds {"a": {"b": 1}} to the flag's JSON, and `--flag.a+ x,y` to a list."""
    whole = _json_or(before, None) if isinstance(before, str) else None
    place = whole = whole if isinstance(whole, dict) else {}
    *parents, key = path.removesuffix("+").split(".")
    for parent in parents:
        if not isinstance(place.get(parent), dict):
            place[parent] = {}
        place = place[parent]
    if path.endswith("+"):
        place[key] = [*(place[key] if isinstance(place.get(key), list) else []), *text.split(",")]
    else:  # as a string, Python's False would be true
        place[key] = _json_or(text, _TRUTHS.get(text.lower(), count_of(text) or text))
    return json.dumps(whole)


def _json_or(text: str, otherwise: object) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return otherwise


def _read_file(path: str, shapes: Shapes) -> dict[str, Value]:
    import yaml

    try:
        content = Path(path).expanduser().read_bytes()  # from bytes, a BOM is recognised
        settings = yaml.safe_load(content) or {}
        if not isinstance(settings, dict):
            raise ValueError("it must be a YAML mapping from flags to values")
        as_text = yaml.load(content, yaml.BaseLoader) or {}  # here 0123 and `no` stay as written
        flags: dict[str, Value] = {}
        for written, value in settings.items():
            name, on = _name(str(written), shapes)
            shape, text = shapes.get(name), as_text.get(written, value)
            if name == "config":
                raise ValueError("it cannot name another --config")
            if value is None or value == []:
                continue
            if isinstance(value, bool) and shape in ("switch", None):
                flags[name] = value == on
            elif shape in ("list", "row"):
                flags[name] = list(map(_text, text if isinstance(text, list) else [text]))
            else:
                given = value if isinstance(value, dict | list) else text
                flags[name] = _single(_text(given), shape, on)
    except yaml.MarkedYAMLError as error:  # its own text quotes the line, which may hold a key
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise StartupError(f"--config {path}: {line}{error.problem}") from None
    except (OSError, ValueError, TypeError, RuntimeError, yaml.YAMLError) as error:
        raise StartupError(f"--config {path}: {getattr(error, 'strerror', error)}") from None
    return flags


def _text(value: object) -> str:
    return json.dumps(value) if isinstance(value, dict | list) else str(value)


def _only_value(name: str, value: Value) -> str:
    if not isinstance(value, str):
        raise StartupError(f"--{name} takes one value")
    return value
