"""The real API over HTTP, in front of a fleet that says what a test tells it to."""

import asyncio
import contextlib
import json
import socket
import threading
import time

import httpx
import uvicorn
from prometheus_client import CollectorRegistry

from batonkv.checkpoint.checkpoint import Checkpoint
from batonkv.protocol.generation import Logprobs, Token
from batonkv.router.api.settings import ApiSettings
from batonkv.router.app import create_app
from batonkv.router.catalog import Catalog
from batonkv.router.served import ServedModel
from batonkv.router.stored.responses import StoredResponses
from batonkv.text.request_builder import RequestBuilder
from batonkv.text.tokenizer import Tokenizer

MODEL_NAME = "acme/tiny"


class ScriptedRun:
    decode_node = "http://decode.invalid"
    prefill_node = None
    cached_tokens = 0

    def __init__(self, request, caller, script, produced=()):
        self.request, self.caller, self.script = request, caller, script
        self.produced = list(produced)
        self.stopped = set()
        self.closed = threading.Event()

    async def __aiter__(self):
        sampling = self.request.sampling
        position = len(self.produced)
        for step in self.script[position:]:
            if isinstance(step, Exception):
                raise step
            if isinstance(step, float):
                await asyncio.sleep(step)
                continue
            finish = "length" if position + 1 == sampling.max_tokens else None
            finish = "stop" if step in sampling.stop_token_ids else finish
            scores = None if sampling.logprobs is None else Logprobs(-0.5, [(step, -0.5)])
            running = [choice for choice in range(sampling.n) if choice not in self.stopped]
            yield [Token(choice, position, step, finish, scores) for choice in running]
            position += 1
            if finish or len(self.stopped) == sampling.n:
                return

    def stop_choice(self, choice):
        self.stopped.add(choice)

    def close(self):
        self.closed.set()


class ScriptedApi:
    """Also the fleet behind the API. `runs` keeps what it was asked."""

    ready = True

    def __init__(
        self,
        folder,
        *,
        chat_template=None,
        context_tokens=2048,
        store=None,
        name=MODEL_NAME,
        tenancy=None,
        **settings,
    ):
        self.tokenizer = Tokenizer.load(folder, chat_template)
        self.context_tokens, self.adapters = context_tokens, {}
        self.runs, self._reply_to = [], None
        self.say("Hi")
        checkpoint, registry = Checkpoint.open(folder), CollectorRegistry()
        builder = RequestBuilder.of_model(checkpoint, self.tokenizer)
        self.model = ServedModel((name, MODEL_NAME), checkpoint, builder, self, registry)
        stored = store and StoredResponses(store, tenancy)
        self._background = stored and stored.add(self.model, "digest")
        api, catalog = ApiSettings(**settings), Catalog([self.model])
        self.app = create_app(api, catalog, CollectorRegistry(), tenancy, stored=stored)

    def say(self, *script):
        """Each part is text, a token id, seconds to pause (a float), or an error to raise."""
        self._script = []
        for part in [*script, self.tokenizer.eos_token_id]:
            self._script += self.tokenizer.encode(part, False) if isinstance(part, str) else [part]

    def answer(self, reply_to):
        """From now on, the text of each reply is `reply_to(prompt)`."""
        self._reply_to = reply_to

    async def start(self, request, caller, produced=()):
        if self._reply_to:
            self.say(self._reply_to(self.tokenizer.decode(request.prompt)))
        self.runs.append(ScriptedRun(request, caller, self._script, produced))
        return self.runs[-1]

    def describe(self):
        return {"nodes": []}

    @property
    def prompt(self):
        """The text of the latest prompt."""
        return self.tokenizer.decode(self.runs[-1].request.prompt)

    @contextlib.contextmanager
    def serving(self, listener=None):
        listener = listener or socket.create_server(("127.0.0.1", 0))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        config = uvicorn.Config(self.app, log_config=None, timeout_graceful_shutdown=1)
        server = uvicorn.Server(config)
        thread = threading.Thread(
            target=asyncio.run, args=[self._serve(server, listener)], daemon=True
        )
        thread.start()
        while not server.started and thread.is_alive():
            time.sleep(0.005)
        try:
            # Plain HTTP, and loading the public authorities would take longer than most tests.
            with httpx.Client(
                base_url=self.url, trust_env=False, timeout=30, verify=False
            ) as self.http:
                yield self
        finally:
            server.should_exit = True
            thread.join()

    async def _serve(self, server, listener):
        background = self._background
        sweeping = background and asyncio.create_task(background.run())
        await server.serve([listener])
        if background:
            sweeping.cancel()
            await background.hand_over()


def stream_events(response):
    """The JSON of each server-sent event, parsed strictly."""
    assert response.status_code == 200, response.text
    lines = response.content.split(b"\n")
    data = [line.removeprefix(b"data: ") for line in lines if line.startswith(b"data: ")]
    return [json.loads(each, parse_constant=_not_json) for each in data if each != b"[DONE]"]


def _not_json(constant):
    raise AssertionError(f"{constant} is not JSON")
