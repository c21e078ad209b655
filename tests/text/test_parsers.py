"""However a text is cut into pieces, each parser finds the same things in it."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batonkv.text.formats import CALL_FORMATS
from batonkv.text.formats.mistral import MISTRAL_ARGS
from batonkv.text.formats.think import THINK
from batonkv.text.reader import join_calls
from batonkv.text.reasoning import ReasoningParser
from batonkv.text.stops import StopStrings
from batonkv.text.tool_calls import CallParser

FORMATS = {form.names[0]: form for form in CALL_FORMATS} | {"mistral_args": MISTRAL_ARGS}


def parse_calls(form, pieces):
    parser = CallParser(FORMATS[form], {"f": {}, "g": {}}, only_one=False)
    found = [*map(parser.feed, pieces), parser.feed("", "stop")]
    calls = join_calls(call for _, calls in found for call in calls)
    text = "".join(text for text, _ in found)
    return text, [(call.name, call.arguments) for call in calls]


def parse_reasoning(thinking, pieces):
    parser = ReasoningParser(THINK, thinking)
    found = [*map(parser.feed, pieces), parser.flush()]
    return tuple(map("".join, zip(*found, strict=True)))


@given(st.lists(st.text("ab", max_size=4)), st.lists(st.text("ab", min_size=1), max_size=3))
def test_text_ends_before_the_first_stop_string_to_be_completed(pieces, stops):
    matcher, passed = StopStrings(stops), ""
    for piece in pieces:
        passed += matcher.feed(piece)
        if matcher.found:
            break
    text = "".join(pieces)
    for end in range(len(text) + 1):
        if ended := [stop for stop in stops if text[:end].endswith(stop)]:
            assert (passed + matcher.found, matcher.found) == (text[:end], max(ended, key=len))
            return
    held = matcher.flush()
    assert passed + held == text
    assert not held or any(stop.startswith(held) for stop in stops)


F, G = '{"name": "f", "arguments": {"x": "}\\"{"}}', '{"name":"g","parameters":{"y":{}}}'
BOTH = [("f", '{"x": "}\\"{"}'), ("g", '{"y":{}}')]


@pytest.mark.parametrize(
    ("form", "reply", "text", "calls"),
    [
        ("hermes", f"<tool_call>\n{F}\n</tool_call>\n<tool_call>\n{G}\n</tool_call>", "", BOTH),
        ("hermes", f"Look:\n<tool_call>{F}</tool_call> done", "Look: done", BOTH[:1]),
        ("hermes", f"<tool_call>{F}", "", BOTH[:1]),
        ("hermes", '<tool_call>{"name": "f"}</tool_call>', "", [("f", "{}")]),
        ("hermes", '<tool_call>{"arguments": {"x": 1}, "name": "f"}', "", [("f", '{"x":1}')]),
        ("hermes", '<tool_call>{"name": "f", "arguments": "{}"}', "", [("f", "{}")]),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"x', "", [("f", '{"x')]),
        ("llama3_json", f"{F}; {G}", "", BOTH),
        ("llama3_json", f"<|python_tag|>{F}", "", BOTH[:1]),
        ("llama3_json", '{"type": "function", "name": "f", "parameters": {}}', "", [("f", "{}")]),
        ("mistral", f"[TOOL_CALLS] [{F}, {G}]", "", BOTH),
        ("mistral", f"Sure.[TOOL_CALLS][{F}]", "Sure.", BOTH[:1]),
    ],
)
def test_calls_are_found(form, reply, text, calls):
    assert parse_calls(form, [reply]) == parse_calls(form, reply) == (text, calls)


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(
    "reply",
    [
        "a < b \n",
        "OPEN is a tag",
        'OPEN{"name": "unknown", "arguments": {}}',
        "OPEN{oops}",
        'OPEN{"name": "f',
        '{"answer": 1}',
        f"[{F}]",
        f"Write {F} to call",
    ],
)
def test_what_only_looks_like_a_call_stays_text(form, reply):
    reply = reply.replace("OPEN", FORMATS[form].opener)
    assert parse_calls(form, [reply]) == parse_calls(form, reply) == (reply, [])


FRAGMENTS = [F, G, F[:28], *'{}[]"\\, \nx<;', "<tool_call>", "</tool_call>", "<|python_tag|>"]


@settings(max_examples=400)
@given(st.sampled_from(list(FORMATS)), st.lists(st.sampled_from([*FRAGMENTS, "[TOOL_CALLS]"])))
def test_calls_do_not_depend_on_where_tokens_end(form, pieces):
    reply = "".join(pieces)
    text, calls = parse_calls(form, pieces)
    assert (text, calls) == parse_calls(form, [reply]) == parse_calls(form, reply)
    assert calls or text == reply


@given(st.dictionaries(st.text(), st.text() | st.dictionaries(st.text(), st.integers())))
def test_arguments_come_through_unchanged(arguments):
    reply = "<tool_call>" + json.dumps({"name": "f", "arguments": arguments}) + "</tool_call>"
    assert parse_calls("hermes", reply) == ("", [("f", json.dumps(arguments))])


@pytest.mark.parametrize(
    ("thinking", "reply", "parts"),
    [
        ("possible", "<think>\nhm </ hm\n</think>\n\nYes ", ("hm </ hm", "Yes ")),
        ("possible", "\n<think>cut sh", ("cut sh", "")),
        ("possible", " Use <think> tags", ("", " Use <think> tags")),
        ("possible", "<thi", ("", "<thi")),
        ("open", "hm</think>Yes</think>", ("hm", "Yes</think>")),
        ("over", "<think>a</think>", ("", "<think>a</think>")),
    ],
)
def test_thoughts_are_kept_apart_from_the_answer(thinking, reply, parts):
    assert parse_reasoning(thinking, [reply]) == parse_reasoning(thinking, reply) == parts


def test_a_long_held_text_is_not_searched_again_for_every_stop_string():
    class Counted(str):
        def startswith(self, prefix):
            comparisons.append(prefix)
            return super().startswith(prefix)

    comparisons = []
    stops = [Counted("a" + "b" * 499)] * 9 + [Counted("a" * 500)]
    matcher = StopStrings(stops)
    assert [matcher.feed("a") for _ in range(499)] == [""] * 499
    assert 0 < len(comparisons) <= 499 * len(stops)
