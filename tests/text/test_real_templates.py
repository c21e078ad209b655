"""Calls that a model's own chat template has written are read back, and its grammar allows them."""

import functools
import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batonkv.text.chat import Function
from support.real_templates import real_template
from support.replies import Model, deltas_of_pieces, save_tokenizer, turn, understood
from support.scripted import MODEL_NAME, ScriptedApi, stream_events

# The package and its name for a template, and the two formats that must be detected in it.
TEMPLATES = {
    "trl/qwen2_5": ("hermes", None),
    "trl/qwen3": ("hermes", "deepseek_r1"),
    "trl/llama3_1": ("llama3_json", None),
    "trl/qwen3_coder": ("qwen3_coder", None),
    "trl/qwen3_5_think": ("qwen3_coder", "deepseek_r1"),
    "trl/nemotron_3_nano": ("qwen3_coder", "deepseek_r1"),
    "trl/glm4moe": ("glm45", "deepseek_r1"),
    "trl/glm4_7": ("glm47", "deepseek_r1"),
    "trl/deepseekv3_v4": ("deepseek_v3", None),
    "trl/deepseekv3_v6": ("deepseek_v31", "deepseek_r1"),
    "trl/deepseekv4_1_flash": ("deepseek_v41", "deepseek_r1"),
    "trl/gemma4": ("gemma4", "gemma4"),
    "trl/mistral_medium_3_5": ("mistral", "mistral"),
    "trl/lfm2_2_5_v4": ("lfm2", "deepseek_r1"),
    "trl/olmo3_instruct": ("olmo3", None),
    "trl/gptoss": ("openai", "openai_gptoss"),
    "llama.cpp/deepseek-ai-DeepSeek-V3.2": ("deepseek_v32", "deepseek_r1"),
    "llama.cpp/deepseek-ai-DeepSeek-V4": ("deepseek_v4", "deepseek_r1"),
    "llama.cpp/moonshotai-Kimi-K2": ("kimi_k2", None),
    "llama.cpp/MiniMax-M2": ("minimax_m2", "deepseek_r1"),
    "llama.cpp/mistralai-Mistral-Nemo-Instruct-2407": ("mistral", None),
    "llama.cpp/Mistral-Small-3.2-24B-Instruct-2506": ("mistral", None),
    "llama.cpp/mistralai-Ministral-3-14B-Reasoning-2512": ("mistral", "mistral"),
    "vllm/tool_chat_template_granite": ("granite", None),
    "vllm/tool_chat_template_llama4_pythonic": ("pythonic", None),
}
ONE_CALL_A_TURN = {"trl/llama3_1", "trl/gptoss"}
DROPS_THOUGHTS = {"trl/deepseekv3_v6"}
ESCAPES_NOTHING = {"vllm/tool_chat_template_llama4_pythonic"}
# These show an earlier call in another way than the one that a grammar asks for.
LOOSER_THAN_THE_GRAMMAR = {
    "trl/gptoss",  # the recipient before the channel
    "llama.cpp/mistralai-Mistral-Nemo-Instruct-2407",  # with its id
    "vllm/tool_chat_template_granite",  # indented
    "vllm/tool_chat_template_llama4_pythonic",  # every value in quotes
}
each_template = pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name.startswith("trl/") else [pytest.mark.real])
        for name in TEMPLATES
    ],
)

NAMES = st.sampled_from(["f", "fn", "get_weather", "mcp__fs__read-file", "Edit"])
KEYS = st.sampled_from(["a", "ab", "Path", "old_string", "name", "dry-run", "x1"])
PLAIN = ["a", " ", "    ", "\n", "\t", "é界🦉", "<", ">", "</", "{", "}", "[", "]", "1", "true"]
TRICKY = ['"', "'", "\\", "\\n", '", ', "')", "\r\n", "null", "<parameter", "```", "="]


def typed_values(pieces):
    """A schema, and a value that fits it."""

    def of_type(name, values):
        return values.map(lambda value: ({"type": name, "description": "A value."}, value))

    def array(items):
        schema = {"type": "array", "items": items[0], "description": "A list."}
        return st.integers(0, 2).map(lambda length: (schema, [items[1]] * length))

    scalars = st.one_of(
        of_type("string", st.lists(st.sampled_from(pieces), max_size=6).map("".join)),
        of_type("integer", st.integers(-(10**12), 10**12)),
        of_type("number", st.sampled_from([0.5, -12.25, 1e-07])),
        of_type("boolean", st.booleans()),
        of_type(["integer", "null"], st.none()),
    )
    return st.recursive(scalars, lambda inner: inner.flatmap(array) | objects(inner), max_leaves=4)


def objects(members):
    def joined(members):
        schema = {
            "type": "object",
            "properties": {key: schema for key, (schema, _) in members.items()},
            "required": list(members)[::2],
            "additionalProperties": False,
        }
        return schema, {key: value for key, (_, value) in members.items()}

    return st.dictionaries(KEYS, members, max_size=4).map(joined)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("markers"))


@functools.cache
def model_of(folder, name):
    switches = {"enable_thinking": True, "thinking": True}
    return Model(folder, real_template(*name.split("/")), **switches)


@each_template
def test_the_formats_are_detected_without_a_warning(folder, name, caplog):
    formats = Model(folder, real_template(*name.split("/"))).formats
    assert (formats.tool_call_parser, formats.reasoning_parser) == TEMPLATES[name]
    assert "--tool-call-parser" not in caplog.text


@each_template
@settings(max_examples=30)
@given(data=st.data())
def test_random_calls_come_back_however_the_text_is_cut(folder, name, data):
    model = model_of(folder, name)
    values = typed_values(PLAIN + TRICKY * (name not in ESCAPES_NOTHING))
    most = 1 if name in ONE_CALL_A_TURN else 3
    drawn = data.draw(st.dictionaries(NAMES, objects(values), min_size=1, max_size=most))
    tools = [Function(tool, "A tool.", schema, strict=True) for tool, (schema, _) in drawn.items()]
    calls = [(tool, arguments) for tool, (_, arguments) in drawn.items()]
    thoughts = "Let me\nsee <b>." if TEMPLATES[name][1] and name not in DROPS_THOUGHTS else ""
    text = model.writes(turn(calls, thoughts=thoughts), tools)

    free = model.form(tools=[Function(tool.name, "A tool.", tool.parameters) for tool in tools])
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=12)))
    pieces = [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]
    readings = [understood(deltas_of_pieces(free.reading, each)) for each in ([text], pieces)]
    assert [*readings, model.read(free, text)] == [(thoughts, "", calls)] * 3
    if name not in LOOSER_THAN_THE_GRAMMAR:
        for choice in ("auto", "required"):
            assert model.allows(model.form(tools=tools, tool_choice=choice), text), choice


@each_template
def test_a_client_gets_the_same_call_streamed_and_not_and_can_send_it_back(
    tiny_model, tmp_path, folder, name
):
    code = "    if a < b:\n        return {1: [2]}\n" * 4
    schema = {"properties": {"code": {"type": "string"}, "line": {"type": "integer"}}}
    tool = {"name": "edit", "description": "Edits.", "parameters": {"type": "object"} | schema}
    arguments = {"code": code, "line": 7}
    model = model_of(folder, name)
    config = json.loads((tiny_model / "config.json").read_text()) | {"vocab_size": 512}
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 8192}))
    template = real_template(*name.split("/"))
    body = {
        "model": MODEL_NAME,
        "messages": [{"role": "user", "content": "Hello"}],
        "tools": [{"type": "function", "function": tool}],
        "chat_template_kwargs": {"enable_thinking": True, "thinking": True},
    }

    with ScriptedApi(folder, chat_template=template, context_tokens=8192).serving() as api:
        api.say(model.writes(turn([("edit", arguments)], thoughts="Hm."), [Function(**tool)]))
        (choice,) = api.http.post("/v1/chat/completions", json=body).json()["choices"]
        (call,) = choice["message"]["tool_calls"]
        assert choice["finish_reason"] == "tool_calls"
        assert json.loads(call["function"]["arguments"]) == arguments

        events = stream_events(api.http.post("/v1/chat/completions", json=body | {"stream": True}))
        parts = [part for e in events for part in e["choices"][0]["delta"].get("tool_calls", ())]
        streamed = [part["function"].get("arguments", "") for part in parts]
        assert "".join(streamed) == call["function"]["arguments"]

        result = {"role": "tool", "tool_call_id": call["id"], "content": "Edited."}
        body["messages"] += [choice["message"], result]
        assert api.http.post("/v1/chat/completions", json=body).status_code == 200
        assert "return {1: [2]}" in api.prompt and "Edited." in api.prompt
        if TEMPLATES[name][1] and name not in DROPS_THOUGHTS:
            assert "Hm." in api.prompt
