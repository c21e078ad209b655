"""Fields of older vLLM and OpenAI clients, through a prefill node and a decode node."""

import json
import re

import pytest

from support.fleet import eventually, token_ids
from support.models import NEAR_TIE, ids, reference_logprobs

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]
NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


def tokens_of(split, text):
    return split.post("/tokenize", prompt=text).json()["tokens"]


@pytest.mark.parametrize(
    ("field", "pattern"),
    [
        ({"guided_json": {"type": "boolean"}}, "true|false"),
        ({"guided_json": '{"enum": [12, 34]}'}, "12|34"),
        ({"guided_choice": ["owl", "heron"]}, "owl|heron"),
        ({"guided_regex": "[a-c]{4}"}, "[a-c]{4}"),
        ({"guided_grammar": 'root ::= "(" ("x" | "y") ")"'}, r"\([xy]\)"),
    ],
)
def test_guided_fields_are_enforced(split, field, pattern):
    fields = field | {"n": 4, "seed": 1, "guided_decoding_backend": "outlines"}
    texts = [c["text"] for c in split.post(TEXT, prompt="a", **fields).json()["choices"]]
    texts += [
        c["message"]["content"] for c in split.post(CHAT, messages=HI, **fields).json()["choices"]
    ]
    assert len(texts) == 8 and all(re.fullmatch(pattern, text) for text in texts)


def test_only_the_token_that_would_complete_a_bad_word_is_banned(split, tiny_model):
    letters, prompt = tokens_of(split, "abc"), ids(40) + tokens_of(split, "a")
    bias = dict(zip(letters, (100, 90, 80), strict=True))

    def written(*bad_words):
        reply = split.complete(prompt, 6, logit_bias=bias, bad_words=bad_words)
        return reply.json()["choices"][0]["text"]

    assert written() == "aaaaaa"
    assert written("aaa") == "aabaab"  # the prompt's own "a" does not count
    assert written("aa", "ab") == "acacac"
    assert written("a") == "bbbbbb"

    free = token_ids(split.complete(prompt, 30))
    word = next(filter(str.isalnum, split.post("/detokenize", tokens=free).json()["prompt"]))
    [banned] = tokens_of(split, word)
    output = token_ids(split.complete(prompt, 30, bad_words=[word]))
    scores = reference_logprobs(tiny_model, prompt, output).clone()
    scores[:, banned] = -1e9
    assert (scores.amax(-1) - scores[range(30), output]).max() <= NEAR_TIE


@pytest.mark.parametrize(("path", "body"), [(TEXT, {"prompt": ids(30)}), (CHAT, {"messages": HI})])
def test_prompt_logprobs_are_transformers_in_vllms_shape(split, tiny_model, path, body):
    reply = split.post(path, **body, max_tokens=1, prompt_logprobs=2, return_token_ids=True).json()
    holder = reply["choices"][0] if path == TEXT else reply
    prompt, (first, *entries) = holder["prompt_token_ids"], holder["prompt_logprobs"]
    assert first is None
    rows = reference_logprobs(tiny_model, prompt[:1], prompt[1:])
    for token, entry, row in zip(prompt[1:], entries, rows, strict=True):
        assert entry[str(token)]["logprob"] == pytest.approx(row[token].item(), abs=1e-3)
        ranked = {each["rank"]: each["logprob"] for each in entry.values()}
        assert [ranked[1], ranked[2]] == pytest.approx(row.topk(2).values.tolist(), abs=1e-3)


def test_allowed_tools_are_the_only_ones_called_and_the_prompt_stays_the_same(split):
    functions = [{"name": name, "parameters": NO_ARGUMENTS} for name in "abcd"]
    tools = [{"type": "function", "function": function} for function in functions]
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[1:3]}}
    chat = {"messages": HI, "tools": tools, "parallel_tool_calls": False, "seed": 1}
    reply = split.post(CHAT, **chat, tool_choice=allowed, n=16, temperature=50).json()
    assert {c["message"]["tool_calls"][0]["function"]["name"] for c in reply["choices"]} == {*"bc"}
    free = split.post(CHAT, **chat, max_tokens=1).json()
    assert free["usage"]["prompt_tokens"] == reply["usage"]["prompt_tokens"]

    tools = [{"type": "function"} | function for function in functions]
    allowed = {"type": "allowed_tools", "mode": "required", "tools": tools[2:3]}
    body = {"input": "Hi", "tools": tools, "tool_choice": allowed, "parallel_tool_calls": False}
    assert [item["name"] for item in split.post("/v1/responses", **body).json()["output"]] == ["c"]


def test_a_gateways_request_id_is_logged_as_text(split, http):
    theirs = 'gw-123" outcome=500 %s'
    body = {"prompt": "a", "max_tokens": 1}
    ours = http.post(TEXT, json=body, headers={"x-request-id": theirs}).headers["x-request-id"]
    [line] = eventually(lambda: [line for line in split.log().splitlines() if ours in line])
    assert f"gateway_id={json.dumps(theirs)}" in line
