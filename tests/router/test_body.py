"""Parsing a large body leaves the GIL to the event loop now and then: counted, not timed."""

import json
import sys

import pytest

from batonkv.common.errors import RequestError
from batonkv.router.api.body import parse_body
from batonkv.router.api.responses import ResponsesRequest

MANY = 60_000


@pytest.mark.parametrize(
    "metadata",
    [["é"] * MANY, dict.fromkeys(map(str, range(MANY))), [0.5] * MANY, [7] * MANY],
    ids=["strings", "keys", "floats", "integers"],
)
def test_many_values_are_not_parsed_in_one_call(metadata):
    def count(frame, event, _):  # a thread can be switched out at any call of a Python function
        nonlocal calls
        calls += event == "call"

    calls, broken = 0, json.dumps({"metadata": metadata})[:-1].encode()
    sys.setprofile(count)
    try:
        with pytest.raises(RequestError, match="not valid JSON"):
            parse_body(broken, ResponsesRequest)
    finally:
        sys.setprofile(None)
    assert calls >= MANY
    assert parse_body(broken + b"}", ResponsesRequest).metadata == metadata


def test_a_deep_body_of_many_strings_is_refused():
    with pytest.raises(RequestError, match="nested too deep"):
        parse_body(b'["",' * MANY, ResponsesRequest)
