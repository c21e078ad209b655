"""A random model behind a router, a prefill node and a decode node keeps to a real format."""

import json

import pytest

from support.fleet import fleet, router, wait_linked
from support.models import save_tiny_model
from support.real_templates import release_file
from support.replies import MARKERS, save_tokenizer

SCHEMA = {
    "type": "object",
    "properties": {
        "mode": {"enum": ["read", "1"]},
        "line": {"type": "integer", "minimum": 1, "maximum": 99},
    },
    "required": ["mode", "line"],
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in "fg"]
BUDGET = 6


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    size = {"vocab_size": 259 + len(MARKERS), "max_position_embeddings": 4096}
    model = save_tokenizer(save_tiny_model(tmp_path_factory.mktemp("model"), **size))
    with fleet(model, ["prefill"], ["decode"]) as (_, *processes):
        yield model, processes


@pytest.mark.parametrize("template", ["qwen3_5_think", "gptoss"])
def test_it_thinks_within_its_budget_and_then_calls_the_named_tool(nodes, template):
    model, processes = nodes
    flags = "--chat-template", release_file("trl", f"{template}.jinja"), "--disaggregate", "always"
    with router(model, processes, *flags) as front:
        wait_linked(front, 2)
        reply = front.post(
            "/v1/chat/completions",
            messages=[{"role": "user", "content": "Hello"}],
            tools=TOOLS,
            tool_choice={"type": "function", "function": {"name": "g"}},
            thinking_token_budget=BUDGET,
            n=12,
            seed=1,
            temperature=2,
            max_tokens=400,
        )
        assert reply.status_code == 200 and reply.headers["x-batonkv-prefill-node"], reply.text
    choices = reply.json()["choices"]
    for choice in choices:
        (call,) = choice["message"]["tool_calls"]
        arguments = json.loads(call["function"]["arguments"])
        assert (choice["finish_reason"], call["function"]["name"]) == ("tool_calls", "g")
        assert arguments["mode"] in ("read", "1") and arguments["line"] in range(1, 100)
    lengths = [len(choice["message"].get("reasoning_content") or "") for choice in choices]
    assert 0 < max(lengths) <= BUDGET  # no token of these thoughts has two characters
