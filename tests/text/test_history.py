"""Conversations of any shape, through models' own templates."""

import random
import re
from itertools import count

import pytest

from batonkv.text.chat import Chat, Function, FunctionCall, Message, ToolCall
from batonkv.text.tokenizer import Tokenizer
from support.real_templates import real_template

TEMPLATES = [
    *("cohere", "deepseek_r1_distill", "deepseekv3", "gemma", "gemma3", "gemma4", "glm4moe"),
    *("glm4_7", "gptoss", "lfm2", "llama3", "llama3_1", "llama3_2", "mistral", "mistral_v3"),
    *("mistral_medium_3_5", "nemotron_3_nano", "olmo3_instruct", "phi3", "phi4_mini", "qwen2_5"),
    *("qwen3", "qwen3_5_think", "qwen3_coder", "smollm2"),
    *("idefics3", "llava_next", "smolvlm"),  # these read a turn only as a list of parts
]
MORE_TEMPLATES = [
    *("ibm-granite-granite-3.3-2B-Instruct", "ibm-granite-granite-4.0", "Kimi-K2-Instruct"),
    *("MiniMax-M2", "deepseek-ai-DeepSeek-V3.1", "mistralai-Mistral-Nemo-Instruct-2407"),
    *("Mistral-Small-3.2-24B-Instruct-2506", "HuggingFaceTB-SmolLM3-3B", "IFM-K2-Horizon"),
    *("NVIDIA-Nemotron-Nano-v2", "NousResearch-Hermes-3-Llama-3.1-8B-tool_use"),
]
SCHEMAS = [  # as generators write them
    {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}},
    {"type": "object", "properties": {"key": {"anyOf": [{"type": "string"}, {"type": "null"}]}}},
    {"properties": {"key": {"type": ["array", "null"]}, "any": True}, "required": ["key"]},
    {"properties": {"key": {"$ref": "#/$defs/K"}}, "$defs": {"K": {"enum": [1, None]}}},
    None,
]


@pytest.fixture(
    scope="module",
    params=[("trl", name) for name in TEMPLATES]
    + [pytest.param(("llama.cpp", name), marks=pytest.mark.real) for name in MORE_TEMPLATES],
    ids=lambda source: source[1],
)
def template(request, tiny_model):
    defaults = {"bos_token": "<s>"}
    source = real_template(*request.param)
    return Tokenizer.load(tiny_model, source, template_defaults=defaults).template


def random_chat(rng):
    """Every text in it is a mark of its own."""
    marks, messages, unanswered = (f"text{number:03}" for number in count()), [], []
    for _ in range(rng.randint(1, 9)):
        role = rng.choice(["system", "developer", "user", "user", "assistant", "assistant", "tool"])
        role = "tool" if unanswered and rng.random() < 0.8 else role
        message = Message(role, next(marks))
        if role == "tool":
            message.tool_call_id = unanswered.pop(0) if unanswered else "call_stray"
        elif role == "assistant":
            message.content = rng.choice([message.content, None])
            message.reasoning_content = rng.choice(["Hm.", None])
            unanswered = [f"call_{len(messages)}_{n}" for n in range(rng.randint(0, 3))]
            message.tool_calls = [
                ToolCall(FunctionCall("look", f'{{"key": "{next(marks)}' + ending), call_id)
                for call_id in unanswered
                for ending in rng.choices(['"}', ""], [5, 1])
            ]
        messages.append(message)
    tools = [Function("look", next(marks), rng.choice(SCHEMAS))] * rng.randint(0, 1)
    return Chat(messages=messages, tools=tools)


def test_no_conversation_is_refused_and_none_loses_text(template):
    for seed in range(150):
        chat = random_chat(random.Random(seed))
        prompt = template.render(chat)
        lost = [mark for mark in re.findall(r"text\d{3}", repr(chat)) if mark not in prompt]
        assert not lost, f"{chat}\n{prompt}"


def test_a_system_turn_that_comes_later_is_not_lifted_into_the_cached_prefix(template):
    turns = [Message("system", "Be kind."), Message("user", "First"), Message("assistant", "Yes")]
    later = [Message("system", "Be brief."), Message("user", "Second")]
    after = template.render(Chat(messages=turns + later))
    assert after.index("Be brief.") > after.index("First")
