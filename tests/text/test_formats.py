"""Replies in every format as models really write them: untidy, cut off, or no calls at all."""

import functools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batonkv.common.errors import StartupError
from batonkv.text.chat import Function
from batonkv.text.formats import CALL_FORMATS, Formats
from batonkv.text.reader import join_choices
from support.models import CHAT_TEMPLATE
from support.replies import Model, deltas, deltas_of_pieces, save_tokenizer, template_of, understood

each_format = pytest.mark.parametrize("form", CALL_FORMATS, ids=lambda form: form.names[0])

PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "on": {"type": "boolean"},
    "items": {"type": "array"},
    "maybe": {"anyOf": [{"$ref": "#/$defs/word"}, {"type": "null"}]},
    "either": {"type": ["string", "number"]},
    "level": {"enum": [1, 2]},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "$defs": {"word": {"type": "string"}}}
TOOLS = [Function("f", parameters=SCHEMA), Function("g")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("markers"))


@functools.cache
def reading_of(folder, name, template=CHAT_TEMPLATE):
    return Model(folder, template, name).form(tools=TOOLS).reading


def read(folder, name, reply):
    reading = reading_of(folder, name)
    whole = understood(deltas_of_pieces(reading, [reply]))
    assert understood(deltas_of_pieces(reading, reply)) == whole
    return whole


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("text", "007", "007"),
        ("text", "null", "null"),
        ("text", '{"a": 1}', '{"a": 1}'),
        ("text", "\n\n    pass\n\t\n", "\n\n    pass\n\t\n"),
        ("text", "", ""),
        ("text", "<a><parameter>1</parameter>\n</a>", "<a><parameter>1</parameter>\n</a>"),
        ("text", "<parameter>1</parameter>", "<parameter>1</parameter>"),
        ("count", " 12 ", 12),
        ("count", "many", "many"),
        ("on", "True", True),
        ("items", "['a', None, (1, 2)]", ["a", None, [1, 2]]),
        ("maybe", "null", None),
        ("maybe", "12", "12"),
        ("either", "12", 12),
        ("either", "true", "true"),
        ("level", "2", 2),
        ("unlisted", "[1]", [1]),
        ("unlisted", "1 or 2", "1 or 2"),
    ],
)
def test_a_bare_value_gets_the_type_that_its_schema_gives(folder, key, written, value):
    replies = {
        "qwen3_xml": f"<tool_call>\n<function=f>\n<parameter={key}>\n{written}\n</parameter>\n"
        "</function>\n</tool_call>",
        "glm47": f"<tool_call>f<arg_key>{key}</arg_key><arg_value>{written}</arg_value>"
        "</tool_call>",
        "minimax_m2": f'<minimax:tool_call>\n<invoke name="f">\n<parameter name="{key}">{written}'
        "</parameter>\n</invoke>\n</minimax:tool_call>",
    }
    for name, reply in replies.items():
        _, text, calls = read(folder, name, reply)
        assert (text, json.dumps(calls)) == ("", json.dumps([("f", {key: value})])), name


ONE = [("f", {"count": 1})]
HEADER = "<|channel|>commentary to=functions.f"


@pytest.mark.parametrize(
    ("name", "reply", "text", "calls"),
    [
        (
            "qwen3_coder",
            "Now.\n\n<function=f>\n<parameter=count>1</parameter></function>",
            "Now.",
            ONE,
        ),
        ("qwen3_coder", "<tool_call><function=f><parameter=count>1</parameter>", "", ONE),
        (
            "qwen3_coder",
            "<tool_call><function=f><parameter=count>1</parameter></tool_call>",
            "",
            ONE,
        ),
        ("glm45", "<tool_call>g</tool_call>", "", [("g", {})]),
        ("minimax_m2", "<minimax:tool_call><invoke name=g></invoke>", "", [("g", {})]),
        ("mistral", '[TOOL_CALLS]f[ARGS]{"count": 1}[TOOL_CALLS]g[ARGS]{}', "", [*ONE, ("g", {})]),
        ("mistral", '[TOOL_CALLS]f{"count": 1}', "", ONE),
        ("mistral", '[TOOL_CALLS][{"name": "f", "arguments": {"count": 1}, "id": "a"}]', "", ONE),
        ("granite", '<|tool_call|>[{"name": "f", "arguments": {"count": 1}}]', "", ONE),
        ("granite", '<tool_call> [{"arguments": {"count": 1}, "name": "f"}]', "", ONE),
        ("pythonic", "[f(count=1,), g( )]", "", [*ONE, ("g", {})]),
        ("pythonic", "<|python_start|>[f(count='1')]<|python_end|>", "", ONE),
        ("pythonic", "[f(text='it's')]", "", [("f", {"text": "it's"})]),
        ("pythonic", "[1] says that f(x) grows", "[1] says that f(x) grows", []),
        ("lfm2", "<|tool_call_start|>[f(count=1)]<|tool_call_end|>Done.", "Done.", ONE),
        ("gemma4", "<|tool_call>call:f{ count: 1 }<tool_call|>", "", ONE),
        ("openai", f'{HEADER} <|constrain|>json<|message|>{{"count": 1}}', "", ONE),
        ("openai", f'{HEADER}<|message|>{{"text": "<|end|>"}}', "", [("f", {"text": "<|end|>"})]),
        (
            "openai",
            "<|channel|>commentary<|message|>Now.<|end|><|start|>assistant"
            '<|channel|>analysis to=functions.f<|message|>{"count": 1}',
            "Now.",
            ONE,
        ),
    ],
)
def test_untidy_calls_are_read(folder, name, reply, text, calls):
    template = CHAT_TEMPLATE + "<|start|>assistant" * (name == "openai")
    reading = reading_of(folder, name, template)
    for pieces in ([reply], reply):
        assert understood(deltas_of_pieces(reading, pieces)) == ("", text, calls)


@each_format
def test_a_long_string_streams_and_a_call_that_is_cut_off_is_not_completed(folder, form):
    model = Model(folder, template_of(form))
    reading, code = model.form(tools=TOOLS).reading, "    x = 1\n" * 30
    written = form.write([{"name": "f", "arguments": {"text": code + "END"}}])
    (cut,) = join_choices(deltas(reading, model.tokens(written.partition("END")[0]), "length"))
    (call,) = cut.calls
    assert (cut.finish, cut.text, call.name) == ("length", "", "f")
    assert json.loads(call.arguments + '"}') == {"text": code}

    early = deltas(reading, model.tokens(written))[: -len(written.partition("END")[2]) - 30]
    assert len(join_choices(early)[0].calls[0].arguments) > len(code) - 100


@each_format
@settings(max_examples=60)
@given(data=st.data())
def test_any_text_is_read_the_same_however_it_is_cut(folder, form, data):
    reading = reading_of(folder, None, template_of(form))
    arguments = {"text": "a\nb", "items": [1, {"k": "v"}], "either": 1}
    written = form.write([{"name": "f", "arguments": arguments}, {"name": "h", "arguments": {}}])
    places = st.integers(0, len(written))
    parts = st.tuples(places, places).map(lambda ends: written[min(ends) : max(ends)])
    starts = places.map(lambda end: written[:end])
    pieces = data.draw(st.lists(starts | parts | st.sampled_from([written, "\n", "<think>"])))

    def outcome(pieces):
        (whole,) = join_choices(deltas_of_pieces(reading, pieces))
        return whole.reasoning, whole.text, [(call.name, call.arguments) for call in whole.calls]

    assert outcome(pieces) == outcome(["".join(pieces)]) == outcome("".join(pieces))


def test_each_of_vllms_names_chooses_a_format():
    tools = (
        "hermes llama3_json qwen3_coder qwen3_xml glm45 glm47 deepseek_v3 deepseek_v31 "
        "deepseek_v32 kimi_k2 minimax_m2 gemma4 granite mistral pythonic lfm2 openai"
    )
    reasoning = "deepseek_r1 qwen3 nemotron_v3 openai_gptoss glm45 kimi_k2 gemma4 granite mistral"
    for name in tools.split():
        assert name in Formats.choose(CHAT_TEMPLATE, (), name).calls.names
    for name in reasoning.split():
        assert name in Formats.choose(CHAT_TEMPLATE, (), None, name).reasoning.names
    with pytest.raises(StartupError, match=r"--reasoning-parser other is not one of .*qwen3"):
        Formats.choose(CHAT_TEMPLATE, (), None, "other")
