import dataclasses
import json
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batonkv.checkpoint.checkpoint import Checkpoint
from batonkv.checkpoint.opening import ModelSettings, open_model
from batonkv.common.errors import RequestError, StartupError
from batonkv.protocol.generation import Request
from batonkv.router.api.anthropic import anthropic_error
from batonkv.router.api.body import parse_body
from batonkv.router.api.completions import CompletionRequest
from batonkv.router.api.dialect import Context, Reply, encode
from batonkv.router.api.openai import openai_error
from batonkv.router.api.settings import parse_origins
from batonkv.router.app import ENDPOINTS
from batonkv.router.pooling import routes
from batonkv.text.request_builder import RequestBuilder
from batonkv.text.tokenizer import Tokenizer
from support.fleet import router
from support.models import TINY_VOCAB, ids

HI = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
CALL = {"id": "1", "function": {"name": "f", "arguments": "{}"}}
VALID = {
    "/v1/completions": {"prompt": "a"},
    "/v1/chat/completions": {"messages": HI},
    "/v1/responses": {"input": "a"},
    "/v1/messages": {"messages": HI, "max_tokens": 5},
    "/v1/messages/count_tokens": {"messages": HI},
    "/tokenize": {"prompt": "a"},
    "/detokenize": {"tokens": [5]},
}
TEXT, CHAT, RESPONSES, MESSAGES, *_ = VALID


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def required_tools(*schemas):
    tools = [
        {"function": {"name": f"f{i}", "parameters": s, "strict": True}}
        for i, s in enumerate(schemas)
    ]
    return {"tools": tools, "tool_choice": "required"}


def chain_of_references(length):
    links = {f"{i}": {"properties": {"a": {"$ref": f"#/$defs/{i + 1}"}}} for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {f"{length}": {}}}


def chain_of_rules(length):
    links = "".join(f'r{i}: "a" r{i + 1}\n' for i in range(length))
    return f'start: r0\n{links}r{length}: "b"'


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (TEXT, {"prompt": None}, "prompt"),
        (TEXT, {"prompt": []}, "prompt"),
        (TEXT, {"prompt": ""}, "prompt"),
        (TEXT, {"prompt": [[5], []]}, "prompt"),
        (TEXT, {"prompt": [TINY_VOCAB]}, "prompt"),
        (TEXT, {"prompt": [-1]}, "prompt"),
        (TEXT, {"prompt": [10**30]}, "prompt"),
        (TEXT, {"prompt": [5, "a"]}, "prompt"),
        (TEXT, {"prompt": [True]}, "prompt[0]"),
        (TEXT, {"prompt": ["a"] * 2049}, "prompt"),
        (TEXT, {"prompt": "a\ud800"}, "prompt"),
        (TEXT, {"temperature": float("nan")}, "temperature"),
        (TEXT, {"temperature": 10**400}, "temperature"),
        (TEXT, {"temperature": "hot"}, "temperature"),
        (TEXT, {"top_p": 1.5}, "top_p"),
        (TEXT, {"n": 0}, "n"),
        (TEXT, {"n": 129}, "n"),
        (TEXT, {"max_tokens": -2}, "max_tokens"),
        (TEXT, {"min_tokens": 17}, "min_tokens"),
        (TEXT, {"logprobs": 21}, "logprobs"),
        (TEXT, {"priority": 2**63}, "priority"),
        (TEXT, {"stop": ["a"] * 257}, "stop"),
        (TEXT, {"stop": ["a" * 1025]}, "stop[0]"),
        (TEXT, {"stop_token_ids": [TINY_VOCAB]}, "stop_token_ids"),
        (TEXT, {"stop_token_ids": [5] * 1025}, "stop_token_ids"),
        (TEXT, {"max_tokens": 2.5}, "max_tokens"),
        (TEXT, {"logit_bias": {"a": 1}}, "logit_bias"),
        (TEXT, {"logit_bias": {"999": 1}}, "logit_bias"),
        (TEXT, {"best_of": 2}, "best_of"),
        (TEXT, {"suffix": "end"}, "suffix"),
        (TEXT, {"guided_regex": "("}, "guided_regex"),
        (TEXT, {"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice"),
        (TEXT, {"prompt_logprobs": 1, "stream": True}, "prompt_logprobs"),
        (TEXT, {"bad_words": [" "]}, "bad_words[0]"),
        (TEXT, {"bad_words": ["a"], "use_beam_search": True}, "bad_words"),
        (TEXT, {"use_beam_search": True, "top_k": 5}, "top_k"),
        (TEXT, {"use_beam_search": True, "n": 128, "stop_token_ids": ids(999)}, "n"),
        (TEXT, {"length_penalty": 2}, "length_penalty"),
        (TEXT, {"structured_outputs": {}}, "structured_outputs"),
        (TEXT, {"structured_outputs": {"regex": "("}}, "structured_outputs"),
        (TEXT, {"structured_outputs": {"grammar": "start: missing"}}, "structured_outputs"),
        (TEXT, {"structured_outputs": {"regex": "a"}, "ignore_eos": True}, "ignore_eos"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "robot"}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "user", "content": "\udc00"}]}, "messages[0].content"),
        (
            CHAT,
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
            "messages[0].content[0]",
        ),
        (CHAT, {"messages": [{"role": "user", "contents": "a"}]}, "messages[0].content"),
        (CHAT, {"max_tokens": 0}, "max_tokens"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"modalities": ["audio"]}, "modalities"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"tool_choice": {"type": "allowed_tools"}}, "tool_choice.allowed_tools"),
        (CHAT, required_tools({}) | {"functions": [{"name": "f"}]}, "functions"),
        (CHAT, {"messages": [{"role": "user", "content": {"a": 1}}]}, "messages[0].content"),
        (
            CHAT,
            {"messages": [{"role": "assistant", "tool_calls": [{"id": "1"}]}]},
            "messages[0].tool_calls[0].function",
        ),
        (CHAT, {"tools": [{"type": "custom"}]}, "tools[0].custom"),
        (CHAT, {"tools": [{"function": {"name": 'a"b'}}]}, "tools[0].function.name"),
        (CHAT, {"tools": [{"function": {"name": "f"}}] * 1025}, "tools"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
        (CHAT, with_schema({"type": "array", "uniqueItems": True}), "response_format"),
        (CHAT, with_schema({"type": "integer", "minimum": 2, "maximum": 1}), "response_format"),
        (CHAT, with_schema({"$ref": "#/$defs/missing"}), "response_format"),
        (CHAT, with_schema({"const": "a" * 2**20}), "response_format"),
        (CHAT, with_schema(chain_of_references(5000)), "response_format"),
        (CHAT, required_tools({}, chain_of_references(5000)), "tools"),
        (TEXT, {"structured_outputs": {"grammar": chain_of_rules(9000)}}, "structured_outputs"),
        (CHAT, {"metadata": nested(64)}, "metadata" + ".a" * 63),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"tools": [{"type": "custom"}]}, "tools[0].name"),
        (RESPONSES, {"tools": [{"type": "namespace", "tools": [1]}]}, "tools[0].tools[0]"),
        (RESPONSES, {"tool_choice": {"type": "web_search"}}, "tool_choice"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type"),
        (RESPONSES, {"input": [{"role": "user", "text": "a"}]}, "input[0].content"),
        (RESPONSES, {"background": True}, "background"),
        ("/tokenize", {"prompt": None}, "prompt"),
        ("/detokenize", {"tokens": [2**70]}, "tokens"),
    ],
)
def test_bad_input_gets_a_400_that_names_the_field(http, path, fields, param):
    reply = http.post(path, content=json.dumps(VALID[path] | fields))
    error = reply.json()["error"]
    assert (reply.status_code, error["type"], error["param"]) == (
        400,
        "invalid_request_error",
        param,
    )
    assert param in error["message"]


def test_a_long_grammar_is_served_or_refused_with_its_own_reason(http):
    def ask(path, fields):
        return http.post(path, json=VALID[path] | fields | {"max_tokens": 3})

    assert ask(CHAT, with_schema(chain_of_references(100))).is_success
    words = " | ".join(f'"界{number:03}"' for number in range(999))
    reply = ask(TEXT, {"structured_outputs": {"grammar": f"root ::= {words}"}})
    assert reply.json()["choices"][0]["text"].startswith("界")
    assert "'gone'" in ask(TEXT, {"structured_outputs": {"grammar": f"root ::= {words} gone"}}).text
    unique = {"properties": {"a": {"uniqueItems": True}}, "description": "a" * 5000}
    message = ask(CHAT, required_tools({}, unique)).json()["error"]["message"]
    assert message.startswith("tools: f1 cannot be enforced") and "uniqueItems" in message


def test_a_grammar_that_takes_minutes_to_compile_is_given_up(http):
    links = "".join(f'r{i} ::= "a" r{i + 1}\n' for i in range(30_000))
    slow = {"grammar": f'root ::= r0\n{links}r30000 ::= "b"'}
    reply = http.post(TEXT, json={"prompt": "a", "structured_outputs": slow})
    assert reply.status_code == 400 and "seconds to compile" in reply.text


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff\xfe{", b"[" * 100_000, b'{"\\ud800":1}'], ids=range(6)
)
def test_a_body_that_is_no_json_object_gets_a_400(http, body):
    reply = http.post(TEXT, content=body)
    assert reply.status_code == 400 and "the body" in reply.json()["error"]["message"]


def test_an_integer_too_long_to_parse_is_named_and_a_bom_is_fine(http):
    reply = http.post(TEXT, content=b'{"prompt": "a", "seed": %b}' % (b"9" * 5000))
    assert reply.json()["error"]["param"] == "seed"
    assert http.post(TEXT, content=json.dumps(VALID[TEXT]).encode("utf-8-sig")).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("length", "told"), [(2048, "2048"), (2_000_000, "at least")])
def test_too_long_a_prompt_is_refused_in_the_words_that_libraries_look_for(
    http, length, told, stream
):
    reply = http.post(TEXT, json={"prompt": "a" * length, "stream": stream})
    error = reply.json()["error"]
    assert (reply.status_code, error["code"]) == (400, "context_length_exceeded")
    assert error["message"].startswith(f"prompt is too long: {told}")


def test_too_long_a_response_blames_its_input(http):
    assert http.post(RESPONSES, json={"input": "a" * 2048}).json()["error"]["param"] == "input"


def test_other_refusals_have_the_shape_of_their_dialect(http):
    def refusal(reply):
        return reply.status_code, reply.json().get("type"), reply.json()["error"]["type"]

    invalid = "invalid_request_error"
    assert refusal(http.post(TEXT, json={"prompt": "a", "model": "other"})) == (404, None, invalid)
    assert refusal(http.get(TEXT)) == (405, None, invalid)
    assert refusal(http.post(MESSAGES, json={"messages": HI})) == (400, "error", invalid)
    too_much = (b" " * 2**20 for _ in range(17))
    assert refusal(http.post(MESSAGES, content=too_much)) == (413, "error", "request_too_large")


def test_requests_are_counted_under_a_fixed_set_of_routes(split, http):
    for path in ("/secret-1", "/secret-2", "/v1/models/secret-3"):
        assert http.get(path).status_code == 404
    assert split.metric("batonkv_http_requests_total", route="other", status="404") == 2
    assert "secret" not in http.get("/metrics").text


def test_the_key_guards_all_but_the_probes_and_a_listed_origin_is_let_in(
    split_fleet, tiny_model, http
):
    origin = "http://localhost:5173"
    flags = "--api-key", "s3cret", "--allowed-origins", origin, "--tool-call-parser", "mistral"
    with router(tiny_model, split_fleet[2:], *flags) as guarded:
        guarded.wait_ready()
        url = guarded.url
        for path in ("/health", "/ready", "/metrics"):
            assert http.get(url + path).status_code == 200
        for path in (*VALID, "/v1/models", "/cluster", "/docs", "/openapi.json", "/health/"):
            for headers in ({}, {"authorization": "Bearer s3cre"}, {"x-api-key": "é".encode()}):
                assert http.post(url + path, headers=headers).status_code == 401
        for headers in ({"authorization": "Bearer s3cret"}, {"x-api-key": "s3cret"}):
            assert http.post(url + MESSAGES, json=VALID[MESSAGES], headers=headers).is_success

        with_tools = {"messages": HI, "tools": [{"function": {"name": "f"}}]}
        tokens = http.post(url + "/tokenize", json=with_tools, headers=headers).json()["tokens"]
        assert "[TOOL_CALLS]" in http.post("/detokenize", json={"tokens": tokens}).text

        def preflight(asker):
            asked = {"origin": asker, "access-control-request-method": "POST"}
            reply = http.options(
                url + CHAT, headers=asked | {"access-control-request-headers": "authorization"}
            )
            return reply.headers.get("access-control-allow-origin")

        assert (preflight(origin), preflight("http://localhost:1")) == (origin, None)
        assert "s3cret" not in guarded.log()


def test_origins_may_be_listed_as_vllm_lists_them():
    both = ("https://a.example", "http://[::1]:3000")
    assert parse_origins([json.dumps(both)]) == parse_origins(["/,".join(both)]) == both
    with pytest.raises(StartupError, match="--allowed-origins"):
        parse_origins(["a.example"])


RICH = {
    TEXT: {"prompt": [[5, 6], "a"], "stop": ["b"], "logit_bias": {"5": 1}, "echo": True}
    | {"structured_outputs": {"choice": ["a"]}},
    CHAT: with_schema(SCHEMA)
    | {
        "messages": [
            {"role": "assistant", "content": [{"type": "text", "text": "a"}], "tool_calls": [CALL]},
            {"role": "tool", "content": "b", "tool_call_id": "1"},
        ],
        "tools": [{"function": {"name": "f", "parameters": SCHEMA, "strict": True}}],
        "tool_choice": {"function": {"name": "f"}},
        "chat_template_kwargs": {"a": 1},
    },
    RESPONSES: {
        "input": [*HI, {"type": "function_call", "name": "f", "arguments": "{}", "call_id": "1"}],
        "tools": [{"type": "function", "name": "f", "parameters": SCHEMA}],
        "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
    },
    MESSAGES: {
        "max_tokens": 5,
        "messages": [
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1"}]},
        ],
        "tools": [{"name": "f", "input_schema": SCHEMA}],
        "tool_choice": {"type": "any"},
    },
}
ANY_TEXT = st.text(st.characters(categories=["L", "P", "Cs", "Cc"]), max_size=5)
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-3, 300) | st.integers() | st.floats() | ANY_TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(ANY_TEXT, inner, max_size=2),
    max_leaves=3,
)


@st.composite
def damaged(draw, value):
    """`value`, with one part of it replaced by anything."""
    if not value or not isinstance(value, dict | list) or not draw(st.integers(0, 5)):
        return draw(ANY_JSON)
    copy = value.copy()
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    copy[key] = draw(damaged(value[key]))
    return copy


@pytest.fixture(scope="module")
def context(tiny_model):
    return Context(
        RequestBuilder.of_model(Checkpoint.open(tiny_model), Tokenizer.load(tiny_model)), "m", "1"
    )


@pytest.fixture(scope="module")
def embedding(tiny_model, context):
    checkpoint = open_model(str(tiny_model), ModelSettings(runner="pooling"), "config")
    return dataclasses.replace(context, served=SimpleNamespace(checkpoint=checkpoint))


@pytest.mark.parametrize(
    "endpoint", [e for e in ENDPOINTS if e not in routes.ENDPOINTS], ids=lambda e: e.path
)
@settings(max_examples=120)
@given(data=st.data())
def test_any_body_is_refused_cleanly_or_becomes_a_request_that_a_node_accepts(
    context, endpoint, data
):
    valid = RICH.get(endpoint.path, VALID[endpoint.path])
    endpoint.prepare(parse_body(json.dumps(valid).encode(), endpoint.body), context)
    extra = st.dictionaries(st.sampled_from(endpoint.body.__struct_fields__), ANY_JSON, max_size=1)
    bodies = damaged(valid) | extra.map(lambda fields: VALID[endpoint.path] | fields)
    body = data.draw(bodies.map(lambda body: json.dumps(body).encode()) | st.binary())
    try:
        reply = endpoint.prepare(parse_body(body, endpoint.body), context)
    except RequestError as error:
        assert 400 <= error.status < 500
        assert encode(openai_error(error)) and encode(anthropic_error(error))
        return
    for job in reply.jobs if isinstance(reply, Reply) else ():
        request = msgspec.msgpack.decode(msgspec.msgpack.encode(job.request), type=Request)
        assert 1 <= request.sampling.max_tokens <= 2048 - len(request.prompt)
        assert all(0 <= token < TINY_VOCAB for token in request.prompt)


@pytest.mark.parametrize(
    ("path", "valid"),
    [
        ("/v1/embeddings", {"input": [[4, 5], [6]], "dimensions": 8, "truncate_prompt_tokens": 1}),
        ("/v1/embeddings", {"messages": [{"role": "user", "content": "Hi"}]}),
        ("/v1/rerank", {"query": "a", "documents": ["b", {"text": "c"}], "top_n": 1}),
        ("/score", {"text_1": ["a", "b"], "text_2": ["c", "d"]}),
    ],
)
@settings(max_examples=60)
@given(data=st.data())
def test_any_body_for_an_embedder_is_refused_cleanly_or_answered(embedding, path, valid, data):
    (endpoint,) = [each for each in routes.ENDPOINTS if each.path == path]
    extra = st.dictionaries(st.sampled_from(endpoint.body.__struct_fields__), ANY_JSON, max_size=1)
    body = data.draw(damaged(valid) | extra.map(lambda fields: valid | fields))
    try:
        reply = endpoint.prepare(parse_body(json.dumps(body).encode(), endpoint.body), embedding)
    except RequestError as error:
        assert body != valid and error.status == 400 and encode(openai_error(error))
        return
    assert all(0 <= min(text.tokens) <= max(text.tokens) < TINY_VOCAB for text in reply.job.texts)
    assert json.loads(reply.write(np.ones((len(reply.job.texts), 64), np.float32)))["model"] == "m"


def test_a_bias_may_list_1024_tokens_and_no_more():
    def parse(count):
        body = {"prompt": "a", "logit_bias": dict.fromkeys(range(count), 1)}
        return parse_body(json.dumps(body).encode(), CompletionRequest)

    assert len(parse(1024).logit_bias) == 1024
    with pytest.raises(RequestError, match=r"logit_bias: .* 1024"):
        parse(1025)


def test_a_body_of_countless_lists_is_refused_unparsed():
    body = json.dumps({"prompt": "a", "metadata": [[]] * 500_000}).encode()
    with pytest.raises(RequestError, match="opening brackets"):
        parse_body(body, CompletionRequest)
