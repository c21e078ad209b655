"""The official client, a real Redis, and routers whose model says what a test tells it to."""

import json
import logging
from contextlib import contextmanager

import openai
import pytest
from prometheus_client import CollectorRegistry

from batonkv.checkpoint.files import find_model
from batonkv.cluster import redis_client
from batonkv.cluster.budgets import MemoryBudgets
from batonkv.common.errors import RequestError
from batonkv.router.stored.responses import StoreSettings
from batonkv.router.tenancy.file import TenantFile
from batonkv.router.tenancy.metrics import TenantMetrics
from batonkv.router.tenancy.tenancy import Tenancy
from support.fleet import Server, eventually
from support.models import REAL_MODEL
from support.redis import PASSWORD, RedisServer
from support.scripted import MODEL_NAME, ScriptedApi
from support.templates import TOOL_TEMPLATES

FOREVER = 3600.0
TOOLS = [{"type": "function", "name": "weather", "parameters": {"type": "object"}}]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Tromsø"}}\n</tool_call>'
UNKNOWN = "resp_" + "0" * 32


@pytest.fixture(scope="module")
def redis():
    with RedisServer() as server:
        yield server.start()


@contextmanager
def router(redis, fleet_name, **settings):
    """Only routers of one `fleet_name` take each other's work over."""
    store = StoreSettings(redis.url, 1000, keep_alive_s=0.05)
    folder, template = find_model(REAL_MODEL, weights=False), TOOL_TEMPLATES["hermes"]
    api = ScriptedApi(folder, chat_template=template, store=store, name=fleet_name, **settings)
    with api.serving(), openai.OpenAI(base_url=f"{api.url}/v1", api_key="-", max_retries=0) as ai:
        api.responses = ai.responses
        yield api


@pytest.fixture(scope="module")
def api(redis):
    with router(redis, "shared", max_body_bytes=5000) as api:
        yield api


def create(api, text="Hi", **fields):
    return api.responses.create(model=MODEL_NAME, input=text, **fields)


def ended(api, response):
    eventually(lambda: api.responses.retrieve(response.id).status != "in_progress")
    return api.responses.retrieve(response.id)


def key_of(response):
    return f"batonkv:responses:v1:(api-key):{response.id}"


def keys_of(redis, response):
    return sorted(key.decode() for key in redis.client.keys(f"*{response.id}*"))


def stalled(api, redis, *script, **fields):
    """A background response whose script is all stored, and which then says no more."""
    api.say(*script, FOREVER)
    tokens = sum(len(api.tokenizer.encode(text, False)) for text in script)
    response = create(api, background=True, **fields)
    eventually(lambda: redis.client.strlen(f"{key_of(response)}:tokens") == 4 * tokens)
    return response


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("stream", [False, True])
def test_a_stored_history_gives_the_prompt_that_sending_it_would(api, stream, background):
    def ask(items, **fields):
        answer = create(api, items, tools=TOOLS, stream=stream, background=background, **fields)
        return list(answer)[-1].response if stream else ended(api, answer)

    api.say("Let me look. " + CALL)
    first = ask(question := [{"role": "user", "content": "Weather?"}], instructions="Be rude.")
    assert api.responses.retrieve(first.id) == first and first.output[1].name == "weather"
    api.say("Snow.")
    result = [{"type": "function_call_output", "call_id": first.output[1].call_id, "output": "-3"}]
    second = ask(result, previous_response_id=first.id, metadata={"turn": "2"})
    assert (second.previous_response_id, second.metadata) == (first.id, {"turn": "2"})
    api.responses.delete(first.id)
    ask("Thanks", previous_response_id=second.id)
    stored = api.prompt

    outputs = [[item.to_dict() for item in each.output] for each in (first, second)]
    ask([*question, *outputs[0], *result, *outputs[1], {"role": "user", "content": "Thanks"}])
    assert stored == api.prompt and "Tromsø" in stored and "rude" not in stored


def test_a_stored_history_needs_no_new_input(api):
    api.say("One")
    api.responses.create(model=MODEL_NAME, previous_response_id=create(api).id)
    assert "One" in api.prompt
    with pytest.raises(openai.BadRequestError, match="input: must not be empty"):
        api.responses.create(model=MODEL_NAME)


def test_what_is_not_stored_or_is_deleted_leaves_nothing(api, redis):
    api.say("Hi")
    private, deleted = create(api, store=False), ended(api, create(api, background=True))
    assert keys_of(redis, deleted) == [key_of(deleted), f"{key_of(deleted)}:events"]
    api.responses.delete(deleted.id)
    assert deleted.store and not private.store
    for response in private, deleted:
        assert not keys_of(redis, response)
        for call in api.responses.retrieve, api.responses.cancel, api.responses.delete:
            with pytest.raises(openai.NotFoundError):
                call(response.id)
        with pytest.raises(openai.BadRequestError) as refusal:
            create(api, previous_response_id=response.id)
        assert refusal.value.code == "previous_response_not_found"


def test_the_records_are_as_the_manual_says_and_all_expire(api, redis):
    api.say("Hi")
    plain, running = create(api), stalled(api, redis, "One two", extra_body={"seed": 7})
    assert set(redis.client.hgetall(key_of(plain))) == {b"status", b"response", b"history"}
    record = {name.decode(): value for name, value in redis.client.hgetall(key_of(running)).items()}
    assert set(record) == {
        *("status", "response", "history", "body", "request", "owner", "queue", "cached_tokens")
    }
    assert record["queue"] == b"batonkv:responses:v1:unfinished:digest:shared"
    assert redis.client.zscore(record["queue"], key_of(running)) > redis.client.time()[0]
    assert json.loads(record["request"])["sampling"]["seed"] == 7
    packed = b"".join(t.to_bytes(4, "little") for t in api.tokenizer.encode("One two", False))
    assert redis.client.get(f"{key_of(running)}:tokens") == packed
    keys = keys_of(redis, plain) + keys_of(redis, running)
    assert len(keys) == 4 and all(0 < redis.client.ttl(key) <= 1000 for key in keys)
    api.responses.cancel(running.id)
    assert not redis.client.exists(record["queue"], f"{key_of(running)}:tokens")


@pytest.mark.parametrize("verb", ["cancel", "delete"])
def test_stopping_a_background_response_ends_its_run_and_its_streams(api, redis, verb):
    response = stalled(api, redis, "One")
    with pytest.raises(openai.BadRequestError, match="status is in_progress"):
        create(api, previous_response_id=response.id)
    stream = api.responses.retrieve(response.id, stream=True, starting_after=3)
    assert next(stream).delta == "One"
    answer = getattr(api.responses, verb)(response.id)
    assert api.runs[-1].closed.wait(60) and not list(stream)
    if verb == "cancel":
        assert answer.status == "cancelled" and answer == api.responses.cancel(response.id)
        assert answer == api.responses.retrieve(response.id)
    else:
        assert not keys_of(redis, response)


def test_cancelling_too_late_changes_nothing(api):
    api.say("Hi")
    response = ended(api, create(api, background=True))
    assert api.responses.cancel(response.id) == response and response.output_text == "Hi"


def test_a_call_cut_in_two_by_a_takeover_is_one_call(redis):
    begin, rest = CALL.split("Trom")
    with router(redis, "pair") as other:
        other.ready = False
        with router(redis, "pair") as first:
            response = stalled(first, redis, "Look. " + begin, tools=TOOLS)
        other.say("Look. " + begin, "Trom" + rest)
        other.ready = True
        events = list(other.responses.retrieve(response.id, stream=True))
        assert [event.sequence_number for event in events] == list(range(len(events)))
        added = [event.item for event in events if event.type == "response.output_item.added"]
        with other.responses.stream(response_id=response.id, starting_after=5) as stream:
            final = stream.get_final_response()
    (run,), call = other.runs, final.output[1]
    assert run.request == first.runs[0].request and run.produced
    assert len(added) == 2 and call.call_id == added[1].call_id
    deltas = [e.delta for e in events if e.type == "response.function_call_arguments.delta"]
    assert "".join(deltas) == call.arguments == '{"city": "Tromsø"}'
    assert (final.created_at, final.usage.output_tokens) == (response.created_at, len(run.script))


def test_a_router_that_has_lost_its_lease_stops_and_writes_no_more(api, redis):
    response = stalled(api, redis, "One")
    key, run = key_of(response), api.runs[-1]
    redis.client.hset(key, "owner", "another router")
    assert run.closed.wait(60)
    assert redis.client.hget(key, "owner") == b"another router"
    api.responses.delete(response.id)


def test_after_a_failover_that_lost_writes_it_goes_on_from_what_is_left(api, redis):
    response = stalled(api, redis, "One two three")
    key, queue = key_of(response), "batonkv:responses:v1:unfinished:digest:shared"
    api.say("One two three four")
    one_token = redis.client.get(f"{key}:tokens")[:4]
    rollback = redis.client.pipeline().ltrim(f"{key}:events", 0, 4).zadd(queue, {key: 0})
    rollback.set(f"{key}:tokens", one_token, keepttl=True).execute()
    events = list(api.responses.retrieve(response.id, stream=True))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert "".join(deltas) == events[-1].response.output_text == "One two three four"


def test_in_the_background_overload_is_waited_out_and_a_failure_is_kept(api):
    api.say("One", 0.2, RequestError("no node", status=503))
    response = create(api, background=True)
    api.say("One two", RequestError("nodes died", status=500))
    failed = ended(api, response)
    assert (failed.status, failed.error.message) == ("failed", "nodes died")
    assert failed.output_text == "One two"
    with pytest.raises(openai.APIError, match="nodes died"):
        list(api.responses.retrieve(response.id, stream=True))


def test_a_background_prompt_counts_against_the_limit_while_it_waits(redis, tmp_path):
    (path := tmp_path / "t").write_text("tenants: [{name: a, keys: ['-'], tokens_per_minute: 300}]")
    metrics = TenantMetrics(MODEL_NAME, CollectorRegistry(), file := TenantFile(path), len)
    with router(redis, "limited", tenancy=Tenancy(file, MemoryBudgets(lambda: 0), metrics)) as api:
        api.say(FOREVER)  # and a scripted fleet never reports a prompt as sent
        create(api, " word" * 200, background=True)
        with pytest.raises(openai.RateLimitError):
            create(api, " word" * 200, background=True)


def test_a_record_that_cannot_be_taken_over_fails_with_the_cause(api, redis):
    response = stalled(api, redis, "One")
    key, queue = key_of(response), "batonkv:responses:v1:unfinished:digest:shared"
    later = {"body": json.dumps({"input": "Hi", "novelty": 1}), "owner": "a later release"}
    redis.client.pipeline().hset(key, mapping=later).zadd(queue, {key: 0}).execute()
    assert ended(api, response).error.message == "novelty: not supported"


def test_bad_input_names_its_field(api):
    def param(method, path="", status=400, **body):
        reply = api.http.request(method, f"/v1/responses{path}", json=body or None)
        assert reply.status_code == status, reply.text
        return reply.json()["error"]["param"]

    api.say("Hi")
    plain = create(api, "x" * 2500)
    follows = {"previous_response_id": plain.id}
    assert param("POST", input="Hi", background=True, store=False) == "background"
    assert param("POST", input="Hi", store="no") == "store"
    assert param("POST", input=[{"role": "user"}], **follows) == "input[0].content"
    assert param("POST", status=413, input="x" * 2500, **follows) == "previous_response_id"
    assert param("GET", f"/{plain.id}?stream=true") == "stream"
    assert param("GET", f"/{plain.id}?stream=maybe") == "stream"
    assert param("GET", f"/{plain.id}?starting_after=²") == "starting_after"
    assert param("POST", f"/{plain.id}/cancel") is None
    for odd in f"{plain.id}:events", "*", "é" * 500, UNKNOWN:
        assert param("GET", f"/{odd}", 404) is param("DELETE", f"/{odd}", 404) is None
        assert param("POST", input="Hi", previous_response_id=odd) == "previous_response_id"
    metrics = api.http.get("/metrics").text
    assert 'route="/v1/responses/{response_id}/cancel"' in metrics and plain.id not in metrics
    assert "delete" in api.http.get("/openapi.json").json()["paths"]["/v1/responses/{response_id}"]


@pytest.mark.parametrize("fault", ["down", "full"])
def test_a_failing_store_costs_no_reply(fault, monkeypatch, caplog):
    monkeypatch.setattr(redis_client, "_REST_S", 0.05)
    with RedisServer() as redis, router(redis.start(), "alone") as api:
        running = stalled(api, redis, "One")
        if fault == "down":
            redis.client.save()
            redis.stop()
        else:
            redis.client.config_set("maxmemory", 1)
            assert api.responses.retrieve(running.id) == running
        api.say("Hi")
        for plain in create(api), list(create(api, stream=True))[-1].response:
            assert plain.output_text == "Hi" and plain.store is False
        with pytest.raises(openai.InternalServerError, match="the response store"):
            create(api, background=True)
        assert api.runs[-1].closed.is_set() and not api.runs[0].closed.is_set()
        warnings = [r.getMessage() for r in caplog.records if r.levelno == logging.WARNING]
        assert any({"down": "failed", "full": "is full"}[fault] in line for line in warnings)

        redis.start() if fault == "down" else redis.client.config_set("maxmemory", 0)
        eventually(lambda: create(api).store)
        assert api.responses.cancel(running.id).status == "cancelled"


def test_after_an_outage_a_living_router_keeps_its_responses(monkeypatch):
    monkeypatch.setattr(redis_client, "_REST_S", 0.05)
    monkeypatch.setattr("batonkv.router.stored.background._SWEEP_S", 0.01)
    monkeypatch.setattr("batonkv.router.stored.background.LEASE_S", FOREVER)
    with RedisServer() as redis, router(redis.start(), "alone") as api:
        key = key_of(stalled(api, redis, "One"))
        owner, queue = redis.client.hmget(key, "owner", "queue")
        redis.client.config_set("requirepass", "another")  # our own connection stays
        redis.client.client_kill_filter(_type="normal", skipme=True)
        errors = "batonkv_response_store_errors_total"
        eventually(lambda: Server(api.url).metric(errors) > 5)
        redis.client.zadd(queue, {key: 0})  # as after a long outage
        redis.client.config_set("requirepass", PASSWORD)
        eventually(lambda: redis.client.zscore(queue, key))
        assert redis.client.hget(key, "owner") == owner and len(api.runs) == 1


def test_a_store_that_evicts_is_warned_of(caplog):
    with RedisServer() as redis:
        redis.start().client.config_set("maxmemory", "1gb", "maxmemory-policy", "allkeys-lru")
        with router(redis, "alone"):
            eventually(lambda: "its policy is allkeys-lru" in caplog.text)
