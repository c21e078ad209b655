"""However much one request asks for, its reply is made in small steps: counted, not timed."""

import asyncio
import json
import time
from unittest.mock import Mock

import pytest

from batonkv.checkpoint.checkpoint import Checkpoint
from batonkv.protocol.generation import Logprobs, Token
from batonkv.router.api import completions
from batonkv.router.api.body import parse_body
from batonkv.router.api.dialect import Context
from batonkv.router.api.exchange import Exchange
from batonkv.router.api.openai import openai_error
from batonkv.router.contract import Caller
from batonkv.text.reader import ChoiceReader
from batonkv.text.request_builder import RequestBuilder
from batonkv.text.tokenizer import Tokenizer
from support.models import ids
from support.scripted import ScriptedRun

SCORES = Logprobs(-1.0, [(token, -1.0) for token in range(40, 60)])


class Backlog(ScriptedRun):
    """A run whose every token has come before the first is read."""

    async def __aiter__(self):
        sampling = self.request.sampling
        prompt = [SCORES] * (len(self.request.prompt) - 1) if sampling.prompt_logprobs else None
        yield [
            Token(choice, place, 50, finish, SCORES, None if choice or place else prompt)
            for place, finish in enumerate([None] * (sampling.max_tokens - 1) + ["length"])
            for choice in range(sampling.n)
        ]


class Measured:
    """One exchange, with the most that it did in any one pass of the event loop."""

    def __init__(self, folder, **fields):
        tokenizer = Tokenizer.load(folder)
        builder = RequestBuilder.of_model(Checkpoint.open(folder), tokenizer)
        [endpoint] = completions.ENDPOINTS
        body = parse_body(json.dumps(fields).encode(), endpoint.body)
        self._reply = endpoint.prepare(body, Context(builder, "m", "1"))
        self.body, self.most_tokens, self.most_bytes, self.names = bytearray(), 0, 0, 0
        name = tokenizer.vocabulary.name

        def counted(token):
            self.names += 1
            return name(token)

        tokenizer.vocabulary.name = counted
        asyncio.run(self._watch())

    async def start(self, request, caller):
        return Backlog(request, caller, [])

    async def _watch(self):
        async def send(message):
            self.body += message.get("body", b"")

        exchange = Exchange(self._reply, self, Caller("1", None), openai_error, 60, False)
        answering = asyncio.create_task(exchange({"type": "http"}, asyncio.Event().wait, send))
        while not answering.done():
            tokens, size = self._reply.usage.output_tokens, len(self.body)
            await asyncio.sleep(0)
            self.most_tokens = max(self.most_tokens, self._reply.usage.output_tokens - tokens)
            self.most_bytes = max(self.most_bytes, len(self.body) - size)
        answering.result()
        self.freed_at_once = len(exchange._deltas)

    def choices(self):
        events = [line[6:] for line in self.body.split(b"\n") if line.startswith(b"data: {")]
        return [
            choice for event in events or [self.body] for choice in json.loads(event)["choices"]
        ]


@pytest.mark.parametrize("stream", [False, True])
def test_an_echoed_prompt_is_scored_once_and_written_a_few_choices_at_a_time(tiny_model, stream):
    fields = {"prompt": ids(600), "n": 32, "max_tokens": 1, "echo": True, "logprobs": 20}
    exchange = Measured(tiny_model, **fields, stream=stream)
    assert exchange.names < 2 * 600 * 22
    assert exchange.most_bytes < len(exchange.body) / 4
    choices = exchange.choices()
    assert len(choices) == 32
    for choice in choices:
        assert {len(column) for column in choice["logprobs"].values()} == {601}
        assert choice["logprobs"]["text_offset"][-1] == len(choice["text"]) - 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_backlog_of_tokens_is_read_in_turns_however_many_prompts_it_is_for(tiny_model, stream):
    fields = {"prompt": ["a"] * 16, "n": 8, "max_tokens": 40, "logprobs": 20, "stream": stream}
    exchange = Measured(tiny_model, **fields)
    assert sum(len(choice["text"]) for choice in exchange.choices()) == 16 * 8 * 40
    assert exchange.most_tokens <= 256 and exchange.freed_at_once <= 256


def test_a_token_that_is_slow_to_read_ends_the_turn(tiny_model, monkeypatch):
    def slowly(reader, token, read=ChoiceReader.read):
        time.sleep(0.001)
        return read(reader, token)

    monkeypatch.setattr(ChoiceReader, "read", slowly)
    assert Measured(tiny_model, prompt="a", n=8, max_tokens=4).most_tokens == 1


def test_bad_words_are_tokenised_once_for_all_prompts(tiny_model, monkeypatch):
    monkeypatch.setattr(Tokenizer, "encode", encode := Mock(return_value=[9]))
    Measured(tiny_model, prompt=[[9]] * 100, max_tokens=1, bad_words=["bad"])
    assert encode.call_count < 100


@pytest.mark.parametrize(
    "wide",
    [
        {"prompt": ["a", "b"], "n": 2, "max_tokens": 30},
        {"prompt": "a", "max_tokens": 30, "logprobs": 20},
        {"prompt": ids(30), "max_tokens": 1, "logprobs": 20, "echo": True},
    ],
)
def test_a_reply_too_large_to_keep_is_stopped_and_may_be_streamed(tiny_model, monkeypatch, wide):
    monkeypatch.setattr("batonkv.router.api.exchange._MAX_KEPT_BYTES", 40_000)
    assert json.loads(Measured(tiny_model, **wide).body)["error"]["code"] == "reply_too_large"
    assert Measured(tiny_model, **wide, stream=True).choices()[-1]["finish_reason"] == "length"
    assert Measured(tiny_model, prompt="a", max_tokens=30).choices()
