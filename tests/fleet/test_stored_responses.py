"""Stored responses on real routers, before a real node and a real Redis."""

import json
import signal
from contextlib import ExitStack
from types import SimpleNamespace

import openai
import pytest

from support.fleet import MODEL_NAME, eventually, node, router
from support.redis import PASSWORD, RedisServer

# The schema keeps the model from stopping, and its state must survive a takeover too.
DIGITS = {"type": "array", "items": {"enum": list(range(10))}, "minItems": 1000}
LONG = {
    "model": MODEL_NAME,
    "input": "Go on",
    "max_output_tokens": 900,
    "text": {"format": {"type": "json_schema", "name": "digits", "schema": DIGITS}},
    "extra_body": {"seed": 1},
}


@pytest.fixture(scope="module")
def site(tiny_model, tmp_path_factory):
    tenants = tmp_path_factory.mktemp("tenants") / "tenants.yaml"
    tenants.write_text(json.dumps({"tenants": [{"name": n, "keys": [n]} for n in "ab"]}))
    with ExitStack() as stack:
        redis = stack.enter_context(RedisServer()).start()
        worker = stack.enter_context(node("decode", tiny_model))
        flags = f"--tenants={tenants}", "--api-key=operator", "--node-timeout=60"
        flags += (f"--response-store={redis.url}",)
        routers = [stack.enter_context(router(tiny_model, [worker], *flags)) for _ in range(3)]
        stays, *doomed = (front.wait_ready() for front in routers)
        yield SimpleNamespace(node=worker, stays=stays, doomed=doomed)


def responses(front, key="a"):
    return openai.OpenAI(base_url=f"{front.url}/v1", api_key=key, max_retries=0).responses


@pytest.fixture(scope="module")
def undisturbed(site):
    return responses(site.stays).create(**LONG, store=False)


@pytest.mark.parametrize("stranger", ["b", "operator"])
def test_a_response_is_its_tenants_alone_on_every_router(site, stranger):
    short = LONG | {"max_output_tokens": 4}
    made = responses(site.stays).create(**short, background=True)
    theirs, own = responses(site.stays, stranger), responses(site.doomed[-1])
    for call in theirs.retrieve, theirs.cancel, theirs.delete:
        with pytest.raises(openai.NotFoundError):
            call(made.id)
    with pytest.raises(openai.NotFoundError):
        theirs.retrieve(made.id, stream=True)
    done = list(own.retrieve(made.id, stream=True))[-1].response
    with pytest.raises(openai.BadRequestError, match="is stored for this key"):
        theirs.create(**short, previous_response_id=made.id)
    later = own.create(**short, previous_response_id=made.id)
    assert later.usage.input_tokens > done.usage.total_tokens


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM], ids=["killed", "stopped"])
def test_a_background_response_outlives_its_router(site, undisturbed, how):
    def counted(name, **labels):
        return sum(front.metric(name, **labels) for front in (site.stays, *site.doomed))

    doomed, client = site.doomed.pop(), responses(site.stays)
    for front in site.doomed:  # so that it has an account to read
        responses(front).create(**LONG | {"max_output_tokens": 1})
    takeovers = counted("batonkv_background_takeovers_total")
    billed = counted("batonkv_tenant_tokens_total", tenant="a", kind="prompt")

    events = []
    with responses(doomed).create(**LONG, background=True, stream=True) as stream:
        while not events or not events[-1].type.endswith(".delta"):
            events.append(next(stream))
        site.node.process.send_signal(signal.SIGSTOP)  # or it might finish first
    try:
        doomed.process.send_signal(how)
        doomed.process.wait()
    finally:
        site.node.process.send_signal(signal.SIGCONT)
    response_id, last = events[0].response.id, events[-1].sequence_number
    events += client.retrieve(response_id, stream=True, starting_after=last)

    assert [event.sequence_number for event in events] == list(range(len(events)))
    text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
    final = client.retrieve(response_id)
    assert text == final.output_text == undisturbed.output_text and final == events[-1].response
    assert final.usage.output_tokens == LONG["max_output_tokens"]
    assert counted("batonkv_background_takeovers_total") == takeovers + 1
    assert counted("batonkv_tenant_tokens_total", tenant="a", kind="prompt") == billed
    eventually(lambda: not (counted("batonkv_background_responses") or site.node.active_blocks()))


@pytest.mark.parametrize(
    ("store", "problem"),
    [
        (f"redis://:{PASSWORD}@127.0.0.1/1", "needs a Redis of its own"),
        (f"http://:{PASSWORD}@127.0.0.1", "--response-store must look like redis://"),
    ],
)
def test_a_store_that_cannot_serve_is_refused_at_the_start(tiny_model, store, problem):
    flags = "--node=http://127.0.0.1:1", "--redis-url=redis://127.0.0.1:6379"
    with router(tiny_model, [], *flags, env={"BATONKV_RESPONSE_STORE": store}) as front:
        assert front.process.wait(120) == 2
        assert problem in front.log() and PASSWORD not in front.log()
