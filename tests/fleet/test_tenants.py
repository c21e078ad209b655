"""Tenants on two real routers that share a Redis, before a prefill and a decode node."""

import json
import re
from contextlib import ExitStack
from types import SimpleNamespace

import anthropic
import openai
import pytest

from support.fleet import GREEDY, MODEL_NAME, cached_tokens, eventually, http, node, router, serve
from support.models import ids
from support.redis import RedisServer

TENANTS = {
    "a": {},
    "b": {"models": ["alias"]},
    "friend": {"kv_group": "a"},
    "nothing": {"models": []},
    "counted": {},
    **{name: {"tokens_per_minute": 60} for name in ("limited", "talker", "spent")},
}


def write(path, tenants):
    """Each tenant's key is its name."""
    listed = [{"name": name, "keys": [name]} | terms for name, terms in tenants.items()]
    path.with_suffix(".new").write_text(json.dumps({"tenants": listed}))
    path.with_suffix(".new").replace(path)


def get(front, path, key):
    return http.get(front.url + path, headers={"x-api-key": key})


def complete(front, key, prompt="Hi", max_tokens=1, **options):
    body = GREEDY | {"prompt": prompt, "max_tokens": max_tokens} | options
    return http.post(f"{front.url}/v1/completions", json=body, headers={"x-api-key": key})


@pytest.fixture(scope="module")
def site(tiny_model, tmp_path_factory):
    write(path := tmp_path_factory.mktemp("tenants") / "tenants.yaml", TENANTS)
    with ExitStack() as stack:
        redis = stack.enter_context(RedisServer()).start()
        shared = "--redis-url", redis.url
        nodes = [stack.enter_context(node(r, tiny_model, *shared)) for r in ("prefill", "decode")]
        flags = *shared, f"--tenants={path}", "--api-key=operator", "--disaggregate=always"
        flags += "--served-model-name=alias", "--node-timeout=60"
        routers = [stack.enter_context(router(tiny_model, nodes, *flags)) for _ in range(2)]
        for front in routers:
            front.wait_ready()
            eventually(lambda at=front: len(get(at, "/cluster", "operator").json()["nodes"]) == 2)
        yield SimpleNamespace(path=path, redis=redis, one=routers[0], other=routers[1])


def test_a_key_opens_its_tenants_models_and_only_the_operators_shows_the_nodes(site):
    def listed(key):
        return [card["id"] for card in get(site.one, "/v1/models", key).json()["data"]]

    assert listed("a") == listed("operator") == [MODEL_NAME, "alias"] and listed("b") == ["alias"]
    assert complete(site.one, "b").json()["model"] == "alias"
    assert complete(site.one, "b", model=MODEL_NAME).status_code == 404
    assert get(site.one, f"/v1/models/{MODEL_NAME}", "b").status_code == 404
    assert complete(site.one, "nothing").status_code == 404
    assert complete(site.one, "stranger").status_code == 401
    assert get(site.one, "/cluster", "a").status_code == 403


def test_tenants_share_kv_only_where_the_file_says_so(site):
    keys = "a", "b", "operator", "friend", "b"
    reused = [cached_tokens(complete(site.one, key, ids(80, seed=1))) > 0 for key in keys]
    assert reused == [False, False, False, True, True]


def test_usage_reaches_the_metrics_and_the_log(site):
    options = {"prompt": [ids(40, seed=2), ids(50, seed=3)], "max_tokens": 7, "n": 2}
    usages = [complete(site.one, "counted", **options).json()["usage"] for _ in range(2)]
    complete(site.one, "counted", max_tokens="many")
    counted = {
        kind: site.one.metric("batonkv_tenant_tokens_total", tenant="counted", kind=kind)
        for kind in ("prompt", "cached", "output")
    }
    cached = usages[1]["prompt_tokens_details"]["cached_tokens"]
    assert cached and counted == {"prompt": 180, "cached": cached, "output": 56}
    requests = "batonkv_tenant_requests_total"
    assert site.one.metric(requests, tenant="counted", status="200") == 2
    assert site.one.metric(requests, tenant="counted", status="400") == 1
    assert site.one.metric("batonkv_tenant_first_token_seconds_count", tenant="counted") == 4
    assert 'tenant="counted"' in site.one.log()


def test_a_limit_holds_across_routers_and_real_clients_understand_it(site):
    first = complete(site.one, "limited", ids(1000), stream=True)
    assert first.is_success and first.headers["x-ratelimit-limit-tokens"] == "60"
    assert first.headers["x-ratelimit-remaining-tokens"] == "0"
    assert first.headers["x-ratelimit-reset-tokens"] == "16m40s"
    options = {"api_key": "limited", "max_retries": 0}
    chat = {"model": MODEL_NAME, "max_tokens": 1, "messages": [{"role": "user", "content": "Hi"}]}
    with pytest.raises(openai.RateLimitError) as refusal:
        openai.OpenAI(base_url=f"{site.other.url}/v1", **options).chat.completions.create(**chat)
    assert refusal.value.code == "rate_limit_exceeded"
    assert 600 < int(refusal.value.response.headers["retry-after"]) <= 1001
    with pytest.raises(anthropic.RateLimitError):
        anthropic.Anthropic(base_url=site.other.url, **options).messages.create(**chat)
    assert not re.search("ratelimit", str(complete(site.other, "a").headers))


def test_output_counts_against_the_limit_on_the_other_router(site):
    assert complete(site.one, "talker", max_tokens=300, n=4).is_success
    reset = "x-ratelimit-reset-tokens"
    eventually(lambda: re.match(r"[12]\dm", complete(site.other, "talker").headers.get(reset, "")))


def test_keys_rotate_and_a_broken_file_changes_nothing(site):
    site.path.write_text("tenants: [")
    eventually(lambda: not site.one.metric("batonkv_tenants_file_ok"))
    assert "keeping the last good tenants" in site.one.log() and complete(site.one, "a").is_success
    write(site.path, TENANTS | {"friend": {"keys": ["rotated"]}})
    eventually(lambda: complete(site.one, "rotated").is_success)
    assert complete(site.one, "friend").status_code == 401
    eventually(lambda: site.one.metric("batonkv_tenants_file_ok"))


def test_limits_fail_open_while_redis_is_down(site):
    eventually(lambda: complete(site.one, "spent", ids(1000)).status_code == 429)
    site.redis.stop()
    reply = complete(site.one, "spent", ids(1000))
    assert reply.is_success and "x-ratelimit-remaining-tokens" not in reply.headers
    site.redis.start()
    eventually(lambda: complete(site.one, "spent", ids(1000)).status_code == 429)


def test_a_server_with_no_redis_keeps_its_own_limits(tiny_model, tmp_path):
    write(path := tmp_path / "tenants.yaml", {"a": {"tokens_per_minute": 60}})
    with serve(tiny_model, "--tenants", path, "--num-blocks", 64) as front:
        assert http.post(f"{front.url}/v1/completions", json={"prompt": "Hi"}).status_code == 401
        assert complete(front, "a", ids(1500)).status_code == 400
        assert [complete(front, "a", ids(900)).status_code for _ in range(2)] == [200, 429]
