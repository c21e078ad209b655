"""What agents and older clients put in their requests."""

import json

import anthropic
import openai
import pytest
from tokenizers import Tokenizer

from support.models import save_tiny_model
from support.scripted import MODEL_NAME, ScriptedApi, stream_events
from support.templates import STRICT_TEMPLATE, TOOL_TEMPLATES

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
HI = {"role": "user", "content": "Hi"}
PATH = {"type": "object", "properties": {"path": {"type": "string"}}}
USE = {
    "role": "assistant",
    "content": [{"type": "tool_use", "id": "1", "name": "read", "input": {"path": "a"}}],
}
CALLED = {
    "role": "assistant",
    "tool_calls": [{"id": "1", "function": {"name": "read", "arguments": "{}"}}],
}


@pytest.fixture(scope="module")
def served(tiny_model):
    with ScriptedApi(tiny_model, chat_template=TOOL_TEMPLATES["hermes"]).serving() as api:
        yield api


@pytest.fixture
def api(served):
    served.say("Hi")
    return served


@pytest.fixture(scope="module")
def strict(tiny_model):
    with ScriptedApi(tiny_model, chat_template=STRICT_TEMPLATE).serving() as api:
        yield api


def post(api, path, **body):
    body = {"max_tokens": 200} | body if path == MESSAGES else body
    reply = api.http.post(path, content=json.dumps(body))
    assert reply.status_code == 200, reply.text
    return stream_events(reply) if body.get("stream") else reply.json()


def prompt_of(api, path, **body):
    post(api, path, **body)
    return api.prompt


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def result(*content):
    return {"type": "tool_result", "tool_use_id": "1", "content": list(content)}


def function(name, **fields):
    return {"type": "function", "name": name, "parameters": PATH} | fields


def responses_client(api):
    return openai.OpenAI(base_url=f"{api.url}/v1", api_key="none", max_retries=0).responses


def test_nested_and_custom_tools_are_offered_called_and_taken_back(api):
    patch = 'line "one"\n\tlíne 🦉\\'
    tools = [
        function("read"),
        {"type": "namespace", "name": "db", "description": "Rows.", "tools": [function("read")]},
        {"type": "custom", "name": "patch", "format": {"type": "text"}},
    ]
    api.say(call("db__read", path="b"), call("patch", input=patch))
    request = {"model": MODEL_NAME, "input": [HI], "tools": tools}
    with responses_client(api).stream(**request) as stream:
        deltas = [e.delta for e in stream if e.type == "response.custom_tool_call_input.delta"]
        replies = [stream.get_final_response(), responses_client(api).create(**request)]
    assert len(deltas) > 5 and "".join(deltas) == patch
    for reply in replies:
        nested, custom = reply.output
        assert (nested.namespace, nested.name, nested.arguments) == ("db", "read", '{"path": "b"}')
        assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", patch)
    openai.types.responses.Response.model_validate(reply.to_dict())

    outputs = [
        {"type": "function_call_output", "call_id": nested.call_id, "output": "rows"},
        {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "patched"},
    ]
    responses_client(api).create(**request | {"input": [HI, *reply.output, *outputs]})
    assert '<tool_call>{"name": "db__read"' in api.prompt
    assert json.dumps(patch, ensure_ascii=False) in api.prompt and "tool\npatched" in api.prompt


@pytest.mark.parametrize(
    ("arguments", "text"),
    [({"input": 'a "b"\n\t🦉'}, 'a "b"\n\t🦉'), ({"other": 1}, '{"other": 1}')],
)
def test_a_chats_custom_tool_is_offered_called_and_taken_back(api, arguments, text):
    grammar = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "a.+"}}
    tools = [
        {"type": "custom", "custom": {"name": "patch", "format": grammar}},
        {"type": "function", "function": {"name": "read", "parameters": PATH}},
    ]
    api.say(call("patch", **arguments), call("read", path="b"))
    request = {"messages": [HI], "tools": tools, "n": 2}
    whole = openai.types.chat.ChatCompletion.model_validate(post(api, CHAT, **request))
    assert "follows this regex" in api.prompt
    chunks = [event["choices"][0] for event in post(api, CHAT, stream=True, **request)]
    for choice in whole.choices:
        patch, read = choice.message.tool_calls
        assert (patch.type, patch.custom.name, patch.custom.input) == ("custom", "patch", text)
        assert (read.type, read.function.arguments) == ("function", '{"path": "b"}')
        deltas = [chunk["delta"] for chunk in chunks if chunk["index"] == choice.index]
        parts = [
            part for each in deltas for part in each.get("tool_calls", ()) if not part["index"]
        ]
        assert (parts[0]["type"], parts[0]["custom"]["name"]) == ("custom", "patch")
        assert "".join(part["custom"]["input"] for part in parts) == text

    prompt = prompt_of(api, CHAT, messages=[HI, choice.message.to_dict(), HI], tools=tools)
    assert json.dumps({"input": text}, ensure_ascii=False) in prompt


def test_a_chats_custom_tool_can_be_chosen(api):
    tools = [{"type": "custom", "custom": {"name": name}} for name in ("patch", "other")]
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[:1]}}
    for choice in tools[0], allowed:
        post(api, CHAT, messages=[HI], tools=tools, tool_choice=choice)
        grammar = api.runs[-1].request.sampling.grammar
        assert "patch" in grammar and "other" not in grammar


def test_a_result_may_be_an_object_and_a_part_a_bare_string(api):
    answer = {"role": "tool", "tool_call_id": "1", "content": {"café": 3}}
    question = {"role": "user", "content": ["One", {"type": "text", "text": "Two"}]}
    prompt = prompt_of(api, CHAT, messages=[HI, CALLED, answer, question])
    assert '{"café": 3}' in prompt and "One\nTwo" in prompt


def test_hosted_tools_are_left_out_with_one_log_line(api, caplog):
    for _ in range(2):
        tools = [{"type": "web_search"}, function("read")]
        assert "web_search" not in prompt_of(api, RESPONSES, input="Hi", tools=tools)
    tools = [{"type": "web_search_20250305", "name": "web_search"}]
    assert "web_search" not in prompt_of(api, MESSAGES, messages=[HI], tools=tools)
    named = [record.args for record in caplog.records if "hosted" in record.message]
    assert named == [("web_search",), ("web_search_20250305",)]


def test_what_hosted_tools_did_elsewhere_stays_in_the_history(api):
    search = {"type": "web_search_call", "action": {"query": "owls"}}
    shell = {"type": "shell_call_output", "output": [{"stdout": "total 0"}]}
    prompt = prompt_of(api, RESPONSES, input=[HI, search, shell, HI])
    assert "owls" in prompt and "total 0" in prompt
    hit = {"type": "web_search_result", "title": "Owls", "encrypted_content": "c2VjcmV0"}
    blocks = [{"type": "web_search_tool_result", "content": [hit]}]
    prompt = prompt_of(api, MESSAGES, messages=[HI, {"role": "assistant", "content": blocks}, HI])
    assert "Owls" in prompt and "c2VjcmV0" not in prompt


def test_a_strict_template_gets_one_system_turn_and_merged_neighbours(strict):
    developer = {"role": "developer", "content": "Be brief"}
    prompt = prompt_of(strict, RESPONSES, instructions="Be kind", input=[developer, HI])
    assert prompt.startswith("<|im_start|>system\nBe kind\n\nBe brief<|im_end|>\n<|im_start|>user")
    assert "user\nHi\n\nHi<" in prompt_of(strict, CHAT, messages=[HI, HI])
    blocks = [result({"type": "text", "text": "Sunny"}), {"type": "text", "text": "Go on"}]
    prompt = prompt_of(strict, MESSAGES, messages=[HI, USE, {"role": "user", "content": blocks}])
    assert "Sunny\n</tool_response>\n\nGo on<" in prompt


def test_a_template_that_takes_the_turns_gets_them_unchanged(api):
    system = {"role": "system", "content": "Be kind"}
    turns = [system, system, HI, HI, system]
    written = "".join(f"<|im_start|>{t['role']}\n{t['content']}<|im_end|>\n" for t in turns)
    assert prompt_of(api, CHAT, messages=turns) == f"{written}<|im_start|>assistant\n"


def test_a_deferred_tool_is_offered_once_a_result_refers_to_it(api):
    tools = [
        {"name": "read", "input_schema": PATH},
        {"name": "later", "description": "Deferred.", "input_schema": PATH, "defer_loading": True},
    ]
    assert "Deferred." not in prompt_of(api, MESSAGES, messages=[HI], tools=tools)
    found = {"role": "user", "content": [result({"type": "tool_reference", "tool_name": "later"})]}
    api.say(call("later"))
    assert (
        post(api, MESSAGES, messages=[HI, USE, found], tools=tools)["content"][0]["name"] == "later"
    )
    assert "Deferred." in api.prompt


def test_a_tool_search_is_called_and_what_it_finds_is_offered(api):
    later = function("later", description="Deferred.", defer_loading=True)
    tools = [{"type": "tool_search", "execution": "client", "parameters": PATH}, later]
    api.say(call("tool_search", path="late"))
    [search] = post(api, RESPONSES, input=[HI], tools=tools)["output"]
    assert (search["type"], search["arguments"]) == ("tool_search_call", {"path": "late"})
    assert "Deferred." not in api.prompt
    found = {"type": "tool_search_output", "call_id": search["call_id"], "tools": [later]}
    api.say(call("later"))
    [item] = post(api, RESPONSES, input=[HI, search, found], tools=tools[:1])["output"]
    assert item["name"] == "later" and "Deferred." in api.prompt


def test_an_image_from_a_tool_becomes_a_note_that_says_so(api):
    image = {"type": "image", "source": {"type": "base64", "data": "AAAA"}}
    url = [{"type": "image_url", "image_url": {"url": "data:AAAA"}}]
    used = {"type": "function_call", "name": "read", "call_id": "1"}
    output = {"type": "function_call_output", "output": [{"type": "input_image"}]}
    done = {"role": "tool", "tool_call_id": "1", "content": ""}
    for path, body in [
        (MESSAGES, {"messages": [HI, USE, {"role": "user", "content": [result(image)]}]}),
        (CHAT, {"messages": [HI, CALLED, done | {"content": url}]}),
        (CHAT, {"messages": [HI, CALLED, done, {"role": "user", "content": url}]}),
        (RESPONSES, {"input": [HI, used, output]}),
    ]:
        prompt = prompt_of(api, path, **body)
        assert "[image left out: this model reads only text]" in prompt and "AAAA" not in prompt


def test_a_plain_document_gives_its_text(api):
    source = {"type": "text", "media_type": "text/plain", "data": "Owls hoot."}
    turn = {"role": "user", "content": [{"type": "document", "title": "Birds", "source": source}]}
    assert "user\nBirds\nOwls hoot.<" in prompt_of(api, MESSAGES, messages=[turn])


@pytest.mark.parametrize("half", [rb"\ud83e", "🦉".encode()[:1]])
def test_a_character_that_a_tool_cut_in_half_is_replaced(api, half):
    body = {"messages": [HI, CALLED, {"role": "tool", "content": "an owl: HALF"}]}
    assert api.http.post(CHAT, content=json.dumps(body).encode().replace(b"HALF", half)).is_success
    assert "an owl: \ufffd<" in api.prompt


@pytest.mark.parametrize("arguments", ['{"path": "cut', '["cut"]', r'{"path": "cut\ud83e"}'])
def test_broken_arguments_of_an_earlier_call_are_kept(api, strict, arguments):
    broken = CALLED | {"tool_calls": [{"function": {"name": "read", "arguments": arguments}}]}
    for each in (api, strict):
        assert "cut" in prompt_of(each, CHAT, messages=[HI, broken, HI])


def test_functions_are_called_and_answered_as_before_there_were_tools(api):
    api.say(call("read", path="a"), call("read", path="b"))
    request = {"messages": [HI], "functions": [{"name": "read", "parameters": PATH}]}
    [choice] = post(api, CHAT, **request)["choices"]
    called = {"name": "read", "arguments": '{"path": "a"}'}
    assert choice["message"] == {"role": "assistant", "content": None, "function_call": called}
    chunks = [event["choices"][0] for event in post(api, CHAT, **request, stream=True)]
    parts = [c["delta"]["function_call"] for c in chunks if "function_call" in c["delta"]]
    assert {"name": parts[0]["name"], "arguments": "".join(p["arguments"] for p in parts)} == called
    assert choice["finish_reason"] == chunks[-1]["finish_reason"] == "function_call"

    request["messages"] += [choice["message"], {"role": "function", "name": "read", "content": "A"}]
    assert '{"path": "a"} }</tool_call><|im_end|>\n<|im_start|>tool\nA<' in prompt_of(
        api, CHAT, **request
    )
    assert (
        "function_call"
        not in post(api, CHAT, **request, function_call="none")["choices"][0]["message"]
    )


def test_hints_and_older_spellings_are_taken(api):
    post(api, CHAT, messages=[HI], verbosity="low", n=2, best_of=2)
    post(api, RESPONSES, input="Hi", text={"verbosity": "low"}, truncation="auto")
    for path, body in [(CHAT, {"messages": [HI]}), (TEXT, {"prompt": "a"})]:
        post(api, path, **body, max_tokens=-1)
        request = api.runs[-1].request
        assert request.sampling.max_tokens == api.context_tokens - len(request.prompt)


@pytest.mark.parametrize(
    ("path", "fields", "on"),
    [
        (CHAT, {"enable_thinking": False}, False),
        (CHAT, {"thinking": True}, True),
        (CHAT, {"thinking": {"type": "disabled"}, "reasoning_effort": "high"}, False),
        (CHAT, {"reasoning": {"effort": "none"}}, False),
        (CHAT, {"reasoning": {"enabled": True}}, True),
        (CHAT, {"enable_thinking": False, "chat_template_kwargs": {"thinking": True}}, True),
        (RESPONSES, {"reasoning": {"effort": "low", "summary": "auto"}}, True),
        (MESSAGES, {"thinking": {"type": "adaptive", "display": "omitted"}}, True),
        (MESSAGES, {"thinking": {"type": "between_tools"}}, False),
    ],
)
def test_each_clients_thinking_switch_reaches_both_of_its_names(switched, path, fields, on):
    turns = {"input" if path == RESPONSES else "messages": [HI]}
    assert prompt_of(switched, path, **turns, **fields) == f"{on} {on} Hi"


@pytest.fixture(scope="module")
def switched(tiny_model):
    template = (
        "{% if reasoning_effort == 'max' %}{{ raise_exception('no such effort') }}{% endif %}"
        "{{ enable_thinking }} {{ thinking }} {{ messages | map(attribute='content') | join }}"
    )
    with ScriptedApi(tiny_model, chat_template=template).serving() as api:
        yield api


def test_an_effort_that_the_template_does_not_know_only_turns_thinking_on(switched):
    assert prompt_of(switched, CHAT, messages=[HI], reasoning_effort="max") == "True True Hi"


def test_reasoning_may_be_kept_out_of_the_reply(api):
    api.say("<think>Hm.</think>Yes")
    for fields in ({"include_reasoning": False}, {"reasoning": {"exclude": True}}):
        message = post(api, CHAT, messages=[HI], **fields)["choices"][0]["message"]
        assert message == {"role": "assistant", "content": "Yes"}


def test_thoughts_are_signed_so_that_clients_send_them_back_as_thoughts(api):
    api.say("<think>Hm.</think>Yes")
    messages = anthropic.Anthropic(base_url=api.url, api_key="none", max_retries=0).messages
    request = {"model": MODEL_NAME, "messages": [HI], "max_tokens": 99}
    with messages.stream(**request) as stream:
        for reply in (stream.get_final_message(), messages.create(**request)):
            assert (reply.content[0].thinking, reply.content[0].signature) == ("Hm.", "unsigned")


def test_no_tokens_at_all_warms_the_cache_and_the_client_finds_the_request_id(api):
    messages = anthropic.Anthropic(base_url=api.url, api_key="none", max_retries=0).messages
    request = {"model": MODEL_NAME, "messages": [HI], "max_tokens": 0}
    whole = messages.create(**request)
    assert whole._request_id == api.runs[-1].caller.request_id
    with messages.stream(**request) as stream:
        for reply in (whole, stream.get_final_message()):
            assert (reply.content, reply.stop_reason) == ([], "max_tokens")
            assert reply.usage.output_tokens == 0
    assert "Hi" in api.prompt and api.runs[-1].request.sampling.max_tokens == 1


def test_a_suffix_is_filled_in_by_a_model_with_the_tokens_for_it(tmp_path):
    folder = save_tiny_model(tmp_path, vocab_size=270)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    with ScriptedApi(folder).serving() as api:
        api.say("b<|endoftext|>and more")
        [choice] = post(api, TEXT, prompt="a", suffix="c")["choices"]
        assert api.prompt == "<|fim_prefix|>a<|fim_suffix|>c<|fim_middle|>"
        assert (choice["text"], choice["finish_reason"]) == ("b", "stop")
        for fields in ({"prompt": [5]}, {"prompt": "a", "echo": True}):
            refusal = api.http.post(TEXT, json=fields | {"suffix": "c"})
            assert refusal.json()["error"]["param"] == "suffix"
