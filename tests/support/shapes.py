"""Real clients' requests without their prose, so that quick tests can send them again.

`UPDATE_SHAPES=1 pytest -m real tests/clients` records them anew.
"""

import json
import os
from itertools import count
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "clients" / "shapes"
_PROSE = {"text", "content", "output", "description", "instructions", "system"}
_OPAQUE = {"metadata", "client_metadata", "prompt_cache_key", "input", "arguments"}
_IDS = {"id", "call_id", "tool_call_id", "tool_use_id"}


def shape_of(body):
    """Each text becomes a mark of its own, and what differs from run to run becomes the same."""
    marks, ids = (f"text{number:03}" for number in count()), {}

    def reduced(value, key=None):
        if isinstance(value, list):
            return [reduced(item) for item in value]
        if isinstance(value, str) and key in _PROSE:
            is_billing = value.startswith("x-anthropic-billing-header:")
            return "x-anthropic-billing-header: a" if is_billing else value and next(marks)
        if isinstance(value, str) and key in _IDS:
            return ids.setdefault(value, f"id{len(ids):07}")
        if isinstance(value, str) and key in _OPAQUE:
            return "{}"
        if isinstance(value, dict) and key in _OPAQUE:
            return dict.fromkeys(sorted(value), "a")
        if isinstance(value, dict):
            is_field = key in ("field", "items")
            return {
                name: reduced(item, "field" if key == "properties" else name)
                for name, item in value.items()
                if not (is_field and name == "description")
            }
        return value

    return reduced(body)


def assert_recorded(name, path, body):
    """A client's tools vary with its machine, so only its kinds of field and item must be known."""
    shape, file = {"path": path, "body": shape_of(body)}, FOLDER / f"{name}.json"
    if os.environ.get("UPDATE_SHAPES"):
        file.write_text(json.dumps(shape) + "\n")
    known = json.loads(file.read_text())
    assert known["path"] == path and _kinds(body) <= _kinds(known["body"])


def _kinds(body):
    items = [*body.get("messages", ()), *body.get("input", ()), *body["tools"]]
    parts = [
        part for item in items if type(item.get("content")) is list for part in item["content"]
    ]
    return {*body, *((each.get("role"), each.get("type")) for each in items + parts)}


def recorded():
    return {file.stem: json.loads(file.read_text()) for file in sorted(FOLDER.glob("*.json"))}
