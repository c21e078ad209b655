"""The last request that each real client sent in its task, under two models' own templates."""

import json
import re

import pytest

from support.real_templates import trl_template
from support.scripted import ScriptedApi, stream_events
from support.shapes import recorded

SHAPES = recorded()


@pytest.fixture(scope="module", params=["qwen3", "gemma3"])
def api(request, tiny_model):
    template = trl_template(request.param)
    with ScriptedApi(tiny_model, chat_template=template, context_tokens=65536).serving() as api:
        yield api


def said(value):
    """The marks of what was said. A template may drop earlier thoughts, as it was trained to."""
    if isinstance(value, list):
        return [mark for item in value for mark in said(item)]
    if (
        isinstance(value, dict)
        and value.get("type") != "reasoning"
        and "defer_loading" not in value
    ):
        return said(list(value.values()))
    return re.findall(r"text\d{3}", value) if isinstance(value, str) else []


def test_every_client_has_a_shape():
    clients = {"codex", "claude-code", "openai-agents", "pydantic-ai", "langchain", "litellm"}
    assert {re.sub("-(chat|responses|messages)$", "", name) for name in SHAPES} == clients


@pytest.mark.parametrize("name", SHAPES)
def test_a_clients_request_is_served_and_all_that_it_says_reaches_the_prompt(api, name):
    path, body = SHAPES[name]["path"], SHAPES[name]["body"]
    tool = body["tools"][0].get("function", body["tools"][0])["name"]
    api.say(f"<tool_call>{json.dumps({'name': tool, 'arguments': {}})}</tool_call>")
    reply = api.http.post(path, json=body)
    assert reply.status_code == 200, reply.text
    answer = stream_events(reply) if body.get("stream") else reply.json()
    assert re.search(r"tool_calls|tool_use|function_call", json.dumps(answer))
    assert "<tool_call>" not in json.dumps(answer)
    marks = said(body)
    assert len(marks) > 3 and [mark for mark in marks if mark not in api.prompt] == []
    assert "billing" not in api.prompt
