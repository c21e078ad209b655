"""The router's flags, on real processes."""

import socket

import pytest

from support.fleet import Process, http, node, token_ids

KEYS = "first", "second"
CONFIG = """
root-path: /llm/
chat-template: "{{ greeting }}|{{ messages[0].content }}"
default-chat-template-kwargs: {greeting: hello}
override-generation-config: {max_new_tokens: 12}
seed: 0
idle-timeout: 1
"""


@pytest.fixture(scope="module")
def start_router(tiny_model, tmp_path_factory):
    (config := tmp_path_factory.mktemp("flags") / "router.yaml").write_text(CONFIG)
    with node("decode", tiny_model) as decode:
        flags = "--node", decode.url, "--config", config, "--api-key", *KEYS
        yield lambda: Process("router", tiny_model, *flags)


@pytest.fixture(scope="module")
def front(start_router):
    with start_router() as process:
        yield process.wait_ready()


def post(server, path, key=KEYS[0], **body):
    headers = {"authorization": f"Bearer {key}", "connection": "close"}
    return http.post(server.url + path, json=body, headers=headers)


def sampled(server, **options):
    options |= {"temperature": 2, "ignore_eos": True, "return_token_ids": True}
    return token_ids(post(server, "/v1/completions", prompt=[5], max_tokens=99, **options))


def test_with_a_seed_the_same_requests_get_the_same_replies_after_a_restart(front, start_router):
    first, second = sampled(front), sampled(front)
    assert first != second and len(first) == 12
    with start_router() as again:
        assert sampled(again.wait_ready(), seed=1) not in (first, second)
        assert [sampled(again), sampled(again)] == [first, second]


@pytest.mark.parametrize("root", ["", "/llm"])
def test_any_of_the_keys_opens_the_api_with_and_without_the_root_path(front, root):
    replies = [post(front, f"{root}/tokenize", key, prompt="a") for key in (*KEYS, "first second")]
    assert [reply.status_code for reply in replies] == [200, 200, 401]
    assert http.get(f"{front.url}{root}/health", headers={"connection": "close"}).is_success


def test_the_root_path_reaches_the_docs_page_and_draws_no_warning(front):
    headers = {"x-api-key": KEYS[0], "connection": "close"}
    assert "/llm/openapi.json" in http.get(f"{front.url}/llm/docs", headers=headers).text
    assert "deprecat" not in front.log().lower()


@pytest.mark.parametrize(("own", "text"), [({}, "hello|Hi"), ({"greeting": "yo"}, "yo|Hi")])
def test_a_requests_template_variables_win_over_the_defaults(front, own, text):
    messages = [{"role": "user", "content": "Hi"}]
    tokens = post(front, "/tokenize", messages=messages, chat_template_kwargs=own).json()["tokens"]
    assert post(front, "/detokenize", tokens=tokens).json()["prompt"] == text


def test_an_idle_connection_is_closed_long_before_the_default_time(front):
    with socket.create_connection(("127.0.0.1", front.port), timeout=40) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nhost: a\r\n\r\n")
        assert connection.makefile("rb").read().startswith(b"HTTP/1.1 200")
