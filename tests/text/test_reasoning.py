"""Thoughts are kept apart from the answer, and within their budget."""

import pytest

from batonkv.checkpoint.files import find_model
from batonkv.text.chat import Function, Message
from batonkv.text.formats import REASONING_FORMATS
from batonkv.text.formats.harmony import CHANNELS
from batonkv.text.options import Options, StructuredOutputs
from support.real_templates import trl_template
from support.replies import (
    QUESTION,
    Model,
    deltas_of_pieces,
    save_tokenizer,
    template_of,
    turn,
    understood,
)

FINAL = "<|channel|>final<|message|>"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("markers"))


@pytest.fixture(scope="module", params=["single tokens", "spelt out"])
def either_folder(request, folder, tmp_path_factory):
    spelt = request.param == "spelt out"
    return save_tokenizer(tmp_path_factory.mktemp("spelt"), markers=[]) if spelt else folder


@pytest.mark.parametrize(
    ("name", "thinking", "reply", "thoughts"),
    [
        ("qwen3", True, "<think>\nHm.\n</think>\n\nYes.", "Hm."),
        ("qwen3", False, "Yes.", ""),
        ("qwen3_thinking_2507", True, "Hm.\n</think>\n\nYes.", "Hm."),
        ("deepseek_r1_distill", True, "Hm.</think>Yes.", "Hm."),
        ("nemotron_3_nano", True, "Hm.</think>Yes.", "Hm."),
        ("nemotron_3_nano", False, "Yes.", ""),
        ("olmo3_think", True, "Hm.</think>Yes.", "Hm."),
        ("glm4moe", True, "\n<think>Hm.</think>\nYes.", "Hm."),
        ("gemma4", True, "<|channel>thought\nHm.\n<channel|>Yes.", "Hm."),
        ("mistral_medium_3_5", True, "[THINK]Hm.[/THINK]Yes.", "Hm."),
        ("gptoss", True, f"{CHANNELS.opener}Hm.{CHANNELS.closer}{FINAL}Yes.", "Hm."),
        ("gptoss", True, f"{FINAL}Yes.", ""),
    ],
)
def test_thoughts_are_split_off_whoever_opens_them(folder, name, thinking, reply, thoughts):
    model = Model(folder, trl_template(name), enable_thinking=thinking)
    assert model.formats.reasoning_parser
    choice = StructuredOutputs(choice=["Yes."])
    for options in (Options(), Options(structured_outputs=choice, thinking_token_budget=9)):
        form = model.form(options)
        assert model.read(form, reply) == (thoughts, "Yes.", [])
        assert understood(deltas_of_pieces(form.reading, reply)) == (thoughts, "Yes.", [])
    assert model.allows(form, reply) and not model.allows(form, reply.replace("Yes", "No"))


@pytest.mark.real
def test_granite_with_its_own_tokenizer_thinks_calls_and_sees_its_earlier_calls():
    model = Model(find_model("ibm-granite/granite-3.3-2b-instruct", weights=False), None)
    assert model.render([QUESTION], thinking=True) != model.render([QUESTION], thinking=False)
    reply = "<think>Hm.</think><response>Yes.</response>"
    assert model.read(model.form(thinking=True), reply) == ("Hm.", "Yes.", [])

    tools, calls = [Function("f", parameters={"type": "object"})], [("f", {"at": 7})]
    written = '<|tool_call|>[{"name": "f", "arguments": {"at": 7}}]'
    assert model.read(model.form(tools=tools), written) == ("", "", calls)
    assert model.allows(model.form(tools=tools, tool_choice="required"), written)
    result = Message("tool", "Done.", tool_call_id="call00000")
    assert written in model.render([QUESTION, turn(calls), result], tools=tools)


def test_a_call_ends_thoughts_that_were_left_open_but_a_mention_of_one_does_not(folder):
    model = Model(folder, trl_template("qwen3_5_think"))
    reply = "Use <tool_call>.\n<tool_call>\n<function=f>\n</function>\n</tool_call>"
    form = model.form(tools=[Function("f")])
    assert model.read(form, reply) == ("Use <tool_call>.", "", [("f", {})])


@pytest.mark.parametrize("budget", [0, 1, 7])
@pytest.mark.parametrize("opened", [True, False])
@pytest.mark.parametrize("form", REASONING_FORMATS[:-1], ids=lambda form: form.names[0])
def test_a_model_that_would_think_on_is_made_to_answer(either_folder, form, opened, budget):
    answer = f"{FINAL}Yes." if form is CHANNELS else "Yes."
    opened = opened and form is not CHANNELS
    template = template_of(form) + form.opener * opened
    model = Model(either_folder, template, "openai" if form is CHANNELS else None)
    reply = model.form(Options(thinking_token_budget=budget))
    opener = form.opener * (not opened)

    matcher, thoughts = model.matcher(reply), 0
    assert matcher.consume_tokens(model.tokens(opener))
    while thoughts < 50 and matcher.try_consume_tokens(model.tokens("x")):
        thoughts += 1
    assert thoughts == budget
    assert not matcher.is_accepting()
    assert matcher.consume_tokens(model.tokens(form.closer + answer * 20 + "<|im_start|>"))
    assert matcher.is_accepting()

    roomy = model.form(Options(thinking_token_budget=100))
    assert model.allows(roomy, opener + "x" * budget + form.closer + answer * 50)
    assert model.allows(reply, answer * 20) == (not opened)
    written = opener + "x" * budget + form.closer + answer
    # A node that takes a stream over reads all its tokens at once.
    assert model.allows(reply, written)
    assert not model.allows(reply, opener + "x" * (budget + 1) + form.closer + answer)
    assert model.read(reply, written) == ("x" * budget, "Yes.", [])


def test_a_budget_that_cannot_bind_costs_no_grammar(folder):
    def grammar(name, thinking=True, **options):
        model = Model(folder, trl_template(name), enable_thinking=thinking)
        return model.form(Options(**options)).grammar

    assert grammar("qwen3", thinking_token_budget=100, max_tokens=200)
    assert not grammar("qwen3", thinking_token_budget=31999, max_tokens=32000)
    assert not grammar("qwen3", thinking_token_budget=2**70)
    assert not grammar("qwen3", thinking=False, thinking_token_budget=100)
    assert not grammar("qwen2_5", thinking_token_budget=100)
