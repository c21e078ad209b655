"""Several models behind one router. All have one tokenizer, so only a name tells them apart."""

import shutil
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from support.fleet import (
    MODEL_NAME,
    Process,
    Server,
    cached_tokens,
    eventually,
    free_port,
    http,
    node,
    router,
    token_ids,
)
from support.models import assert_greedy, ids, save_tiny_model
from support.redis import RedisServer

OTHER = "acme/other"
PROMPT = ids(40)
HELLO = [{"role": "user", "content": "hi"}]
TENANTS = """
tenants:
  - { name: wide, keys: [wide] }
  - { name: narrow, keys: [narrow], models: [acme/other] }
  - { name: poor, keys: [poor], tokens_per_minute: 60 }
"""


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return [save_tiny_model(tmp_path_factory.mktemp("weights"), seed=seed) for seed in (1, 2, 3)]


@pytest.fixture(scope="module")
def fleet(weights, tmp_path_factory):
    """The router is given the first model. It learns the second, whose folder then goes."""
    first, second, _ = weights
    copy = shutil.copytree(second, tmp_path_factory.mktemp("node") / "second")
    (tenants := copy.parent / "tenants.yaml").write_text(TENANTS)
    (template := copy.parent / "own template").write_text("own: {{ messages[0].content }}")
    ports = free_port(), free_port()
    with ExitStack() as stack:
        index, store = (stack.enter_context(RedisServer()).start() for _ in range(2))
        shared = f"--redis-url={index.url}"

        def start(model, port, *flags):
            flags = "--num-blocks=64", shared, *flags
            return stack.enter_context(
                node("node", model, *flags, port=port, names=[OTHER, "alias"])
            )

        own = stack.enter_context(node("node", first, "--num-blocks=64", shared))
        nodes = own, *(Server(f"http://127.0.0.1:{port}") for port in ports)
        flags = shared, f"--response-store={store.url}", "--node-wait=0", "--startup-wait=0"
        flags += f"--tenants={tenants}", "--api-key=operator"
        front = stack.enter_context(router(first, nodes, *flags)).wait_ready()
        stack.enter_context(pytest.MonkeyPatch.context()).setitem(
            http.headers, "authorization", "Bearer operator"
        )
        unknown = front.post("/v1/completions", model=OTHER, prompt="a"), is_ready(front, OTHER)
        told = f"--router-flags=--chat-template '{template}' --disaggregate never"
        other = start(copy, ports[0], "--max-model-len=200", told)
        eventually(lambda: is_ready(front, OTHER), 180)
        shutil.rmtree(copy)
        yield SimpleNamespace(**locals())


def is_ready(front, model):
    return http.get(f"{front.url}/ready", params={"model": model}).is_success


def listed(front, **headers):
    cards = http.get(f"{front.url}/v1/models", headers=headers).json()["data"]
    return {card["id"]: card["max_model_len"] for card in cards}


def prompt_text(front, model):
    tokens = front.post("/tokenize", model=model, messages=HELLO).json()["tokens"]
    return front.post("/detokenize", model=model, tokens=tokens).json()["prompt"]


def test_a_router_learns_a_model_from_its_node(fleet):
    refusal, was_ready = fleet.unknown
    assert (refusal.json()["error"]["code"], was_ready) == ("model_not_found", False)
    assert listed(fleet.front) == {MODEL_NAME: 1025, OTHER: 200, "alias": 200}
    assert prompt_text(fleet.front, OTHER) == "own: hi"
    assert prompt_text(fleet.front, MODEL_NAME).startswith("<|im_start|>user")
    cluster = fleet.front.cluster()
    assert [(m["model"], m["disaggregate"], m["nodes"]) for m in cluster["models"]] == [
        (MODEL_NAME, "auto", [fleet.own.url]),
        (OTHER, "never", [fleet.other.url]),
    ]
    assert [each["model"] for each in cluster["nodes"]] == [MODEL_NAME, OTHER]


def test_each_name_reaches_its_own_weights_and_cache(fleet, weights):
    asked = [(None, 0), (OTHER, 1), (MODEL_NAME, 0), ("alias", 1)]
    for turn, (name, which) in enumerate(asked):
        reply = fleet.front.complete(PROMPT, model=name)
        assert_greedy(weights[which], PROMPT, token_ids(reply))
        assert reply.headers["x-batonkv-decode-node"] == (fleet.own, fleet.other)[which].url
        assert reply.json()["model"] == (name or MODEL_NAME)
        assert cached_tokens(reply) == (32 if turn >= 2 else 0)
    page = http.get(f"{fleet.front.url}/metrics").text
    assert page.count("# TYPE vllm:request_success_total") == 1
    for name in MODEL_NAME, OTHER:
        assert fleet.front.metric("vllm:request_success_total", model_name=name) == 2


def test_a_tenant_has_its_models_and_one_limit_for_all(fleet):
    def ask(key, model):
        body = {"model": model, "prompt": PROMPT, "max_tokens": 1}
        headers = {"authorization": f"Bearer {key}"}
        return http.post(f"{fleet.front.url}/v1/completions", json=body, headers=headers)

    assert list(listed(fleet.front, authorization="Bearer narrow")) == [OTHER]
    assert ask("narrow", MODEL_NAME).status_code == 404
    assert ask("narrow", None).json()["model"] == OTHER
    assert [ask("poor", name).status_code for name in (OTHER, MODEL_NAME)] == [200, 429]
    assert all(ask("wide", name).is_success for name in (MODEL_NAME, "alias", OTHER))
    for name, requests in (MODEL_NAME, 1), (OTHER, 2):
        labels = {"tenant": "wide", "model_name": name}
        tokens = fleet.front.metric("batonkv_tenant_tokens_total", kind="prompt", **labels)
        assert tokens == requests * len(PROMPT)


def test_a_stored_response_runs_on_its_model_and_can_go_on_with_another(fleet):
    front, body = fleet.front, {"input": "hi", "max_output_tokens": 16}
    before = fleet.other.metric("vllm:generation_tokens_total")
    begun = front.post("/v1/responses", model=OTHER, background=True, **body).json()
    url = f"{front.url}/v1/responses/{begun['id']}"
    eventually(lambda: http.get(url).json()["status"] != "in_progress")
    ended = http.get(url).json()
    made = fleet.other.metric("vllm:generation_tokens_total") - before
    assert (ended["model"], ended["usage"]["output_tokens"]) == (OTHER, made)
    later = front.post("/v1/responses", previous_response_id=begun["id"], **body)
    assert later.headers["x-batonkv-decode-node"] == fleet.own.url
    alone = front.post("/v1/responses", **body)
    assert later.json()["usage"]["input_tokens"] > alone.json()["usage"]["input_tokens"]


def test_new_weights_roll_out_under_a_name_that_never_borrows_a_node(fleet, weights):
    front = fleet.front
    newer = fleet.start(weights[2], fleet.ports[1])
    eventually(lambda: len(front.cluster()["models"][1]["nodes"]) == 2, 180)
    assert prompt_text(front, OTHER) == "own: hi"
    fleet.other.kill()
    assert_greedy(weights[2], PROMPT, token_ids(front.complete(PROMPT, model=OTHER)))
    eventually(lambda: prompt_text(front, OTHER).startswith("<|im_start|>user"))
    assert listed(front)[OTHER] == 1025
    assert front.metric("vllm:request_success_total", model_name=OTHER) > 2

    newer.kill()
    assert front.post("/v1/completions", model=OTHER, prompt="a").status_code == 503
    assert front.is_ready() and not is_ready(front, OTHER)
    assert_greedy(weights[0], PROMPT, token_ids(front.complete(PROMPT)))


@pytest.mark.real
def test_serve_runs_each_model_with_its_own_nodes(weights):
    first, second, _ = weights
    own = f"--model-flags={second} --prefill 1 --disaggregate always --max-model-len 100"
    flags = second, "--dtype=float32", "--num-blocks=64", own, "--served-model-name", "a", "b"
    with Process("serve", first, *flags, names=()) as front:
        assert listed(front.wait_ready()) == {"a": 1025, "b": 100}
        for name, model in ("a", first), ("b", second):
            reply = front.complete(PROMPT, model=name)
            assert_greedy(model, PROMPT, token_ids(reply))
            assert ("x-batonkv-prefill-node" in reply.headers) == (name == "b")
        assert "serves a, b" in front.log()
