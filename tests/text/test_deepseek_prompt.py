"""DeepSeek-V3.2 has no chat template. Ours lays turns out as DeepSeek's own encoder does."""

import json
import re
import runpy

import pytest

from batonkv.text.chat import Function, Message
from support.real_templates import release_file
from support.replies import QUESTION, Model, save_tokenizer, turn

TOOL = {"name": "f", "description": "Finds 界.", "parameters": {"type": "object"}}
CALLS = [("f", {"code": '  a < "b"\n', "at": [1, None, "é"], "on": True}), ("f", {})]
TURNS = {
    "s": [Message("system", "Be brief.")],
    "u": [QUESTION],
    "a": [turn(text="Yes.", thoughts="Hm.")],
    "c": [
        turn(CALLS, "Wait.", "Let me see."),
        Message("tool", "One.", tool_call_id="call00000"),
        Message("tool", "Two.", tool_call_id="call00001"),
    ],
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = save_tokenizer(tmp_path_factory.mktemp("deepseek"))
    (folder / "chat_template.jinja").unlink()
    (folder / "config.json").write_text(json.dumps({"model_type": "deepseek_v32"}))
    return Model(folder, None)


def test_a_checkpoint_without_a_template_calls_tools_and_thinks(model):
    formats, tools = model.formats, [Function(**TOOL)]
    assert (formats.tool_call_parser, formats.is_guess) == ("deepseek_v32", False)
    form = model.form(tools=tools, thinking=True, tool_choice="required")
    reply = "Hm.</think>" + model.writes(turn(CALLS), tools)
    assert model.allows(form, reply)
    assert model.read(form, reply) == ("Hm.", "", CALLS)
    assert "Let me see." in model.render([QUESTION, *TURNS["c"]], tools=tools, thinking=True)


@pytest.mark.real
@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize("shape", ["u", "suu", "suau", "uc", "succ", "sucau", "sucu", "ucauc"])
def test_the_prompt_is_deepseeks_but_for_the_words_that_introduce_tools(model, shape, thinking):
    encode = runpy.run_path(release_file("vllm", "deepseek_v32_encoding.py"))["encode_messages"]
    messages = [message for letter in shape for message in TURNS[letter]]
    plain = [
        {
            "role": message.role,
            "content": message.content,
            "reasoning": message.reasoning_content,
            "tool_calls": [
                {"function": {"name": call.function.name, "arguments": call.function.arguments}}
                for call in message.tool_calls or ()
            ],
        }
        for message in messages
    ]
    tools = [TOOL] * ("c" in shape)
    plain = plain if shape[0] == "s" else [{"role": "system"}, *plain]
    plain[0]["tools"] = [{"function": tool} for tool in tools]
    prompts = (
        model.render(messages, tools=[Function(**tool) for tool in tools], thinking=thinking),
        encode(plain, "thinking" if thinking else "chat"),
    )
    ours, theirs = (re.sub(r"(?s)(## Tools).*\n(<functions>)", r"\1\2", each) for each in prompts)
    assert ours == theirs
