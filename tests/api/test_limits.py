"""The edges of the context and of the router's queues. Work is held at a gate, never timed."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from functools import partial
from unittest.mock import Mock

import pytest

from batonkv.bench.processes import samples
from batonkv.common.errors import RequestError
from support.fleet import eventually, fleet, http
from support.models import ids
from support.scripted import ScriptedApi, stream_events

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"


def test_a_chat_without_max_tokens_may_fill_the_context_but_for_one_token(tiny_model):
    with fleet(tiny_model, ["decode", "--max-model-len", 128]) as (router, _):
        frame = router.post("/tokenize", messages=[{"role": "user", "content": ""}]).json()["count"]

        def chat(tokens):
            messages = [{"role": "user", "content": "a" * (tokens - frame)}]
            return router.post(CHAT, messages=messages, ignore_eos=True)

        reply = chat(127).json()
        assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (127, 1)
        assert reply["choices"][0]["finish_reason"] == "length"
        for tokens in (128, 129):
            refusal = chat(tokens)
            assert refusal.status_code == 400
            assert f"{tokens} tokens, but the context holds 128" in refusal.text


@contextmanager
def tokenizing_held(api):
    """No text of 8,000 characters or more is tokenised until the end. Yields "one is waiting"."""
    encode, entered, released = api.tokenizer.encode, threading.Event(), threading.Event()

    def held(text, *args):
        if len(text) >= 8000:
            entered.set()
            released.wait()
        return encode(text, *args)

    api.tokenizer.encode = held
    try:
        yield entered
    finally:
        released.set()


def test_health_answers_while_twenty_long_prompts_are_tokenised(tiny_model):
    with ScriptedApi(tiny_model, context_tokens=8192).serving() as api, ThreadPoolExecutor(20) as t:
        with tokenizing_held(api) as entered:
            posts = [t.submit(api.http.post, TEXT, json={"prompt": "a" * 8000}) for _ in range(20)]
            assert entered.wait(60)
            assert api.http.get("/health").is_success
            assert not api.runs
        assert [post.result().json()["usage"]["prompt_tokens"] for post in posts] == [8000] * 20


def test_health_answers_while_the_metrics_of_tenants_are_written(tiny_model, monkeypatch):
    scripted = ScriptedApi(tiny_model, tenancy=Mock())
    monkeypatch.setattr(
        "batonkv.router.app.generate_latest", lambda _: scripted.http.get("/health").text
    )
    with scripted.serving() as api:
        assert api.http.get("/metrics").json() == {"status": "ok"}


def test_large_bodies_past_the_bound_get_a_429_and_hold_up_no_small_one(tiny_model):
    large = json.dumps({"prompt": "a" * 19_986})
    scripted = ScriptedApi(tiny_model, context_tokens=20_000, max_body_bytes=len(large))
    with scripted.serving() as api, ThreadPoolExecutor(17) as threads:
        with tokenizing_held(api):
            posts = [threads.submit(api.http.post, TEXT, content=large) for _ in range(17)]
            refusal = next(as_completed(posts)).result()
            assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
            assert api.http.post(TEXT, json={"prompt": "a"}).is_success
        assert sum(post.result().is_success for post in posts) == 16
        assert api.http.post(TEXT, content=large).is_success


@pytest.mark.parametrize("stream", [False, True])
def test_the_most_prompts_that_a_request_may_hold_do_not_overflow_a_queue(tiny_model, stream):
    class Bounded(ScriptedApi):
        async def start(self, request, caller):
            if sum(not run.closed.is_set() for run in self.runs) == 1024:
                raise RequestError("every node's queue is full", status=429)
            return await super().start(request, caller)

    with Bounded(tiny_model).serving() as api:
        prompts = [str(number) for number in range(2048)]
        api.say(0.0, "!")
        reply = api.http.post(TEXT, json={"prompt": prompts, "echo": True, "stream": stream})
        assert reply.status_code == 200
        texts = [""] * 2048
        for body in stream_events(reply) if stream else [reply.json()]:
            for choice in body["choices"]:
                texts[choice["index"]] += choice["text"]
        assert texts == [f"{prompt}!" for prompt in prompts]
        assert [run.caller.accepted for run in api.runs] == [False] * 128 + [True] * 1920
        assert len({run.caller.party for run in api.runs}) == 1


def test_a_client_that_stops_reading_delays_no_one_and_keeps_no_block(split_fleet):
    def ended():
        """A request is counted a moment after its client has the reply."""
        page = http.get(f"{router.url}/metrics").text
        return sum(samples(page, "batonkv_http_requests_total", {"route": TEXT, "status": "200"}))

    router, _, decode = split_fleet
    earlier = ended()
    router.complete("a")
    eventually(lambda: ended() > earlier)
    ended_before = ended()
    pauses = partial(router.metric, "batonkv_resumes_total", cause="paused")
    pauses_before = pauses()
    fields = {"prompt": ids(8), "n": 64, "max_tokens": 300, "logprobs": 20, "ignore_eos": True}
    body = json.dumps(fields | {"stream": True}).encode()
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", router.port))
        connection.sendall(b"POST %b HTTP/1.0\r\n" % TEXT.encode())
        connection.sendall(b"content-length: %d\r\n\r\n%b" % (len(body), body))
        eventually(lambda: pauses() > pauses_before, 300)
        with router.stream(ids(8), 20) as other:
            assert len(other.read().tokens[0]) == 20
        eventually(lambda: decode.active_blocks() == 0 and ended() > ended_before)
        # The first reply is far larger than the sockets' buffers, so it has not ended.
        assert ended() == ended_before + 1
        assert connection.makefile("rb").read().count(b'"finish_reason":"length"') == 64


def test_huge_bodies_hold_up_no_body_of_an_agents_size(tiny_model):
    huge = {"prompt": "a" * 8000, "metadata": " " * 2**20}
    with ScriptedApi(tiny_model, context_tokens=8192).serving() as api, ThreadPoolExecutor(4) as t:
        with tokenizing_held(api) as entered:
            posts = [t.submit(api.http.post, TEXT, json=huge) for _ in range(4)]
            assert entered.wait(60)
            assert api.http.post(TEXT, json={"prompt": "a", "metadata": " " * 18_000}).is_success
        assert all(post.result().is_success for post in posts)
