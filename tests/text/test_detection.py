"""Which formats a template is taken to have, and the warning where we know none that fits."""

import pytest

from batonkv.text.tokenizer import Tokenizer
from support.models import CHAT_TEMPLATE
from support.real_templates import trl_template
from support.templates import TOOL_TEMPLATES

UNKNOWN = {
    "no signs": TOOL_TEMPLATES["hermes"].replace("tool_call>", "action>"),
    "other text between known tags": TOOL_TEMPLATES["hermes"].replace('"name"', '"tool"'),
    "a bare call, but in tags": TOOL_TEMPLATES["llama3_json"].replace('{"name', '<use>{"name'),
    "earlier calls are not shown": "{{ tools }}" + CHAT_TEMPLATE,
}


@pytest.mark.parametrize("name", [*UNKNOWN, "inkling", "muse_glimmer"])
def test_an_unknown_tool_format_gets_a_warning_that_the_flag_silences(tiny_model, caplog, name):
    template = UNKNOWN.get(name) or trl_template(name)
    assert not Tokenizer.load(tiny_model, template, "hermes").formats.is_guess
    assert not caplog.text
    assert Tokenizer.load(tiny_model, template).formats.is_guess
    (record,) = caplog.records
    assert record.levelname == "WARNING" and "--tool-call-parser" in record.message


@pytest.mark.parametrize("name", ["smollm2", "gemma3", "deepseek_r1_distill"])
def test_a_model_that_never_learnt_a_format_is_told_of_hermes(tiny_model, caplog, name):
    formats = Tokenizer.load(tiny_model, trl_template(name)).formats
    assert (formats.tool_call_parser, formats.is_guess, caplog.text) == ("hermes", False, "")
