"""Replies for which the model must say particular tokens, read by the official clients."""

import json

import anthropic
import openai
import pytest

from batonkv.checkpoint.files import find_model
from batonkv.common.errors import RequestError
from support.models import REAL_MODEL
from support.scripted import MODEL_NAME, ScriptedApi, stream_events
from support.templates import TOOL_TEMPLATES

QUESTION = {"model": MODEL_NAME, "messages": [{"role": "user", "content": "Weather?"}]}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "time"}},
]
OSLO = '{"name": "weather", "arguments": {"city": "Oslo"}}'
TIME = '{"name": "time"}'
TWO_CALLS = {
    "hermes": f"<tool_call>\n{OSLO}\n</tool_call>\n<tool_call>\n{TIME}\n</tool_call>",
    "llama3_json": f"{OSLO}; {TIME}".replace("arguments", "parameters"),
    "mistral": f"[TOOL_CALLS][{OSLO}, {TIME}]",
}
CALLS = [("weather", '{"city": "Oslo"}'), ("time", "{}")]
THOUGHT_TEXT_AND_CALLS = "<think>Ask.</think>One moment.\n" + TWO_CALLS["hermes"]


@pytest.fixture(scope="module")
def api():
    folder = find_model(REAL_MODEL, weights=False)
    with ScriptedApi(folder, keep_alive_seconds=0.05).serving() as api:
        yield api


def openai_client(api):
    return openai.OpenAI(base_url=f"{api.url}/v1", api_key="none", max_retries=0)


def anthropic_client(api):
    return anthropic.Anthropic(base_url=api.url, api_key="none", max_retries=0)


def chat_both_ways(api, **fields):
    """(reasoning, text, calls, finish reason), after checking that a stream gives the same."""
    completions = openai_client(api).chat.completions
    choice = completions.create(**QUESTION, **fields).choices[0]
    calls = [(c.function.name, c.function.arguments) for c in choice.message.tool_calls or ()]
    reasoning = getattr(choice.message, "reasoning_content", "")
    whole = reasoning, choice.message.content or "", calls, choice.finish_reason

    chunks = [chunk.choices[0] for chunk in completions.create(**QUESTION, **fields, stream=True)]
    streamed = {}
    for part in (part for chunk in chunks for part in chunk.delta.tool_calls or ()):
        assert bool(part.id) == bool(part.function.name) == (part.index not in streamed)
        name, arguments = streamed.get(part.index, (part.function.name, ""))
        streamed[part.index] = name, arguments + part.function.arguments
    assert whole == (
        "".join(getattr(chunk.delta, "reasoning_content", "") for chunk in chunks),
        "".join(chunk.delta.content or "" for chunk in chunks),
        list(streamed.values()),
        chunks[-1].finish_reason,
    )
    return whole


def test_a_stop_string_across_tokens_leaks_no_fragment(api):
    api.say("Hello wonderful world")
    assert chat_both_ways(api, stop="lo wonderful wo") == ("", "Hel", [], "stop")
    assert api.runs[-1].stopped == {0}
    kept = chat_both_ways(api, stop="o won", extra_body={"include_stop_str_in_output": True})
    assert kept == ("", "Hello won", [], "stop")


def test_a_near_miss_of_a_stop_string_is_flushed_at_max_tokens(api):
    api.say("Hello wonderful world")
    reply = chat_both_ways(api, stop="lo wonderful wo", max_tokens=2)
    assert reply == ("", "Hello wonderful", [], "length")


@pytest.mark.parametrize(
    ("stop", "text"), [("b", "a "), (["b"], "a "), ([], "a b c"), ([""], "a b c")]
)
def test_stop_may_be_a_string_a_list_or_empty(api, stop, text):
    api.say("a b c")
    assert chat_both_ways(api, stop=stop)[1] == text


def test_stop_strings_wait_for_min_tokens(api):
    api.say("a b c b d")
    assert chat_both_ways(api, stop="b", extra_body={"min_tokens": 3})[1] == "a b c "


@pytest.mark.parametrize(("max_tokens", "text"), [(99, "a🦉界b"), (2, "a\ufffd")])
def test_characters_split_over_tokens_arrive_whole_with_their_raw_bytes(api, max_tokens, text):
    api.say("a🦉界b")
    assert chat_both_ways(api, max_tokens=max_tokens)[1] == text
    body = QUESTION | {"stream": True, "logprobs": True, "max_tokens": max_tokens}
    chunks = [
        e["choices"][0] for e in stream_events(api.http.post("/v1/chat/completions", json=body))
    ]
    raw = b"".join(bytes(chunk["logprobs"]["content"][0]["bytes"]) for chunk in chunks[1:])
    assert raw == ("a🦉界b<|im_end|>".encode() if max_tokens > 2 else b"a\xf0\x9f")


def test_end_of_sequence_as_the_first_token_is_an_empty_stop(api):
    api.say()
    assert chat_both_ways(api) == ("", "", [], "stop")


@pytest.mark.parametrize("form", TOOL_TEMPLATES)
def test_each_call_format_is_chosen_by_its_template_parsed_and_taken_back(tiny_model, form):
    with ScriptedApi(tiny_model, chat_template=TOOL_TEMPLATES[form]).serving() as api:
        api.say(TWO_CALLS[form])
        assert chat_both_ways(api, tools=TOOLS) == ("", "", CALLS, "tool_calls")
        assert chat_both_ways(api, tools=TOOLS, parallel_tool_calls=False)[2] == CALLS[:1]
        assert chat_both_ways(api, tools=TOOLS, tool_choice="none")[1:3] == (TWO_CALLS[form], [])

        call = {"id": "call_abc", "function": {"name": "weather", "arguments": '{"city":"Rome"}'}}
        history = [
            *QUESTION["messages"],
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "call_abc", "content": "Sunny"},
        ]
        openai_client(api).chat.completions.create(model=MODEL_NAME, messages=history, tools=TOOLS)
        assert '{"city": "Rome"}' in api.prompt and "tool\nSunny" in api.prompt
        assert "None" not in api.prompt


def test_a_call_cut_by_max_tokens_ends_with_length(api):
    api.say(TWO_CALLS["hermes"])
    before_oslo = len(api.tokenizer.encode(TWO_CALLS["hermes"].partition("Oslo")[0]))
    cut = chat_both_ways(api, tools=TOOLS, max_tokens=before_oslo)
    assert cut == ("", "", [("weather", '{"city": "')], "length")
    before_time = len(api.tokenizer.encode(TWO_CALLS["hermes"].partition("time")[0]))
    assert chat_both_ways(api, tools=TOOLS, max_tokens=before_time) == ("", "", CALLS[:1], "length")


def test_our_own_reply_is_accepted_as_history_and_no_tool_is_dropped(api):
    api.say(THOUGHT_TEXT_AND_CALLS)
    assert chat_both_ways(api, tools=TOOLS) == ("Ask.", "One moment.", CALLS, "tool_calls")
    completions = openai_client(api).chat.completions
    with completions.stream(**QUESTION, tools=TOOLS) as stream:
        reply = stream.get_final_completion().choices[0].message.model_dump()
    assert reply["reasoning_content"] == "Ask." and "index" in reply["tool_calls"][0]
    assert "parsed_arguments" in reply["tool_calls"][0]["function"]
    result = {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": "Sunny"}
    history = [*QUESTION["messages"], reply, result]
    completions.create(model=MODEL_NAME, messages=history, tools=TOOLS)
    # This model's template knows nothing of tools.
    assert all(part in api.prompt for part in (json.dumps(CITY), OSLO, "<tool_response>\nSunny"))


def test_template_variables_reach_the_template_and_may_open_the_thoughts(tiny_model):
    template = "{{ messages[0].content }}{% if enable_thinking %}<think>\n{% endif %}"
    with ScriptedApi(tiny_model, chat_template=template).serving() as api:
        api.say("Hm.</think>Yes")
        thinking = {"chat_template_kwargs": {"enable_thinking": True}}
        assert chat_both_ways(api, extra_body=thinking)[:2] == ("Hm.", "Yes")
        assert chat_both_ways(api, reasoning_effort="high")[:2] == ("Hm.", "Yes")
        assert chat_both_ways(api)[:2] == ("", "Hm.</think>Yes")


def test_anthropic_blocks_are_the_same_streamed_and_not_and_go_back_as_history(api):
    api.say(THOUGHT_TEXT_AND_CALLS)
    tools = [{"name": "weather", "input_schema": CITY}, {"name": "time", "input_schema": {}}]
    request = QUESTION | {"max_tokens": 200, "tools": tools}
    messages = anthropic_client(api).messages
    with messages.stream(**request) as stream:
        replies = [stream.get_final_message(), messages.create(**request)]
    for reply in replies:
        thought, text, *calls = reply.content
        assert (thought.thinking, text.text, reply.stop_reason) == (
            "Ask.",
            "One moment.",
            "tool_use",
        )
        assert [(c.name, c.input) for c in calls] == [("weather", {"city": "Oslo"}), ("time", {})]
        assert reply.usage.input_tokens == len(api.runs[-1].request.prompt)

    results = [{"type": "tool_result", "tool_use_id": c.id, "content": "Sunny"} for c in calls]
    turns = [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    messages.create(**request | {"messages": QUESTION["messages"] + turns})
    assert OSLO in api.prompt and api.prompt.count("<tool_response>\nSunny") == 2


def test_the_end_of_a_call_and_the_text_after_it_may_come_in_one_piece(api):
    api.say(f"<tool_call>{OSLO}.")
    held = {"stop_sequences": ["}}.!"]}
    tools = [{"name": "weather", "input_schema": CITY}]
    call, text = (
        anthropic_client(api)
        .messages.create(**QUESTION, max_tokens=99, tools=tools, **held)
        .content
    )
    assert (call.input, text.text) == ({"city": "Oslo"}, ".")


def test_claude_codes_billing_line_stays_out_of_the_prompt(api):
    api.say()
    lines = "x-anthropic-billing-header: cc_version=2; cch=1a2b3;", "Be kind"
    system = [{"type": "text", "text": line} for line in lines]
    anthropic_client(api).messages.create(**QUESTION, max_tokens=9, system=system)
    assert api.prompt.startswith("<|im_start|>system\nBe kind<|im_end|>")


def test_anthropic_names_the_stop_sequence(api):
    api.say("one two three")
    reply = anthropic_client(api).messages.create(**QUESTION, max_tokens=9, stop_sequences=["tw"])
    assert (reply.content[0].text, reply.stop_reason) == ("one ", "stop_sequence")
    assert reply.stop_sequence == "tw"


def test_response_items_are_the_same_streamed_and_not_and_go_back_as_input(api):
    api.say(THOUGHT_TEXT_AND_CALLS)
    tools = [{"type": "function", **tool["function"]} for tool in TOOLS]
    request = {"model": MODEL_NAME, "input": "Weather?", "instructions": "Be kind", "tools": tools}
    responses = openai_client(api).responses
    with responses.stream(**request) as stream:
        events = list(stream)
        replies = [stream.get_final_response(), responses.create(**request)]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    arguments = [e.delta for e in events if e.type == "response.function_call_arguments.delta"]
    assert len(arguments) > 2 and "".join(arguments) == '{"city": "Oslo"}{}'
    for reply in replies:
        thought, _, *calls = reply.output
        assert (thought.content[0].text, reply.output_text) == ("Ask.", "One moment.")
        assert [(call.name, call.arguments) for call in calls] == CALLS
    openai.types.responses.Response.model_validate(reply.to_dict())

    result = {"type": "function_call_output", "call_id": calls[0].call_id, "output": "Sunny"}
    responses.create(**request | {"input": [*QUESTION["messages"], *reply.output, result]})
    assert api.prompt.startswith("<|im_start|>system\nBe kind")
    assert f"assistant\nOne moment.\n<tool_call>\n{OSLO}" in api.prompt and "Sunny" in api.prompt


def test_a_quiet_stream_gets_keep_alives(api):
    api.say("a", 0.3, " b")
    response = api.http.post("/v1/completions", json={"prompt": "x", "stream": True})
    assert b"\n: keep-alive\n" in response.content
    assert "".join(event["choices"][0]["text"] for event in stream_events(response)) == "a b"


def test_a_failure_in_mid_stream_is_an_error_that_each_client_raises(api):
    api.say("a", RequestError("every node is gone", status=503))
    with pytest.raises(openai.APIError, match="every node is gone"):
        list(openai_client(api).chat.completions.create(**QUESTION, stream=True))
    with pytest.raises(openai.APIError, match="every node is gone"):
        list(openai_client(api).responses.create(model=MODEL_NAME, input="a", stream=True))
    with pytest.raises(anthropic.APIStatusError, match="every node is gone"):
        list(anthropic_client(api).messages.create(**QUESTION, max_tokens=9, stream=True))
    assert all(run.closed.is_set() for run in api.runs)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("status", [429, 503])
def test_a_refusal_before_the_first_token_keeps_its_status(tiny_model, status, stream):
    with ScriptedApi(tiny_model).serving() as api:
        api.say(RequestError("busy", status=status))
        response = api.http.post("/v1/completions", json={"prompt": ["a", "b"], "stream": stream})
        assert (response.status_code, response.headers["retry-after"]) == (status, "1")
        assert [run.closed.is_set() for run in api.runs] == [True, True]


def test_a_fault_of_the_router_is_a_500_with_an_id_that_the_log_has(api, monkeypatch, caplog):
    api.say(ZeroDivisionError())
    monkeypatch.setattr(api, "describe", lambda: 1 / 0)
    for reply in (api.http.post("/v1/completions", json={"prompt": "a"}), api.http.get("/cluster")):
        assert (reply.status_code, reply.json()["error"]["type"]) == (500, "server_error")
        assert f"request {reply.headers['x-request-id']} failed" in caplog.text


def test_the_fleet_is_told_the_request_id_and_a_well_formed_trace(api):
    api.say()
    trace = f"00-{'a' * 32}-{'b' * 16}-01"
    for sent, kept in [(trace, trace), ('x" y=1', None)]:
        response = api.http.post(
            "/v1/completions", json={"prompt": "a"}, headers={"traceparent": sent}
        )
        caller = api.runs[-1].caller
        assert (caller.request_id, caller.traceparent) == (response.headers["x-request-id"], kept)
