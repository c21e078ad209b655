"""Streamed completions, timed. Whatever goes wrong becomes a request's error."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec
from msgspec import Struct

from ...common.errors import StartupError
from ...common.sockets import allow_many_sockets
from ..latency import Outcome


@dataclass(frozen=True)
class Server:
    url: str  # without /v1
    model: str | None = None
    api_key: str | None = field(default=None, repr=False)
    timeout_s: float = 900.0  # for a whole request
    ignore_eos: bool = True


class _Choice(Struct):
    text: str | None = None


class _Details(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _Details | None = None


class _Event(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode_event = msgspec.json.Decoder(_Event).decode


class _ReplyError(Exception):
    pass


class Client:
    def __init__(self, http: aiohttp.ClientSession, server: Server, model: str) -> None:
        self.model = model
        self.outcomes: list[Outcome] = []
        self.on_done: Callable[[Outcome], object] = lambda outcome: None
        self._http, self._server = http, server

    async def complete(
        self, prompt: str | list[int], tokens: int, *, show_special: bool = False
    ) -> tuple[Outcome, str]:
        body = {
            "model": self.model,
            "prompt": prompt,
            "max_tokens": tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        } | ({"ignore_eos": True} if self._server.ignore_eos else {})
        if show_special and self._server.ignore_eos:
            body["skip_special_tokens"] = False
        data, pieces = msgspec.json.encode(body), list[str]()
        self.outcomes.append(outcome := Outcome(time.perf_counter()))
        try:
            async with (
                asyncio.timeout(self._server.timeout_s),
                self._http.post(f"{self._server.url}/v1/completions", data=data) as reply,
            ):
                if reply.status != 200:
                    raise _ReplyError(f"HTTP {reply.status}: {_error_text(await reply.read())}")
                await _read_stream(reply, outcome, pieces)
            if self._server.ignore_eos and outcome.output_tokens != tokens:
                raise _ReplyError("the reply does not have the tokens asked for")
        except _ReplyError as error:
            outcome.error = str(error)
        except TimeoutError:
            outcome.error = f"no complete reply in {self._server.timeout_s:g} s"
        except (aiohttp.ClientError, OSError, ValueError) as error:
            outcome.error = f"{type(error).__name__}: {error}"[:200]
        if outcome.first_at is None:  # it failed, or none of its tokens showed as text
            outcome.hear(time.perf_counter())
        outcome.last_at = time.perf_counter()  # its last tokens may not have shown as text
        self.on_done(outcome)
        return outcome, "".join(pieces)


async def _read_stream(reply: aiohttp.ClientResponse, outcome: Outcome, pieces: list[str]) -> None:
    usage, done, rest = None, False, b""
    async for data in reply.content.iter_any():
        now = time.perf_counter()
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            if not line.startswith(b"data:"):
                continue
            if b"[DONE]" in line[:12]:
                done = True
                continue
            event = _decode_event(line[5:])
            if event.error:
                raise _ReplyError(f"in the stream: {_error_text(line[5:])}")
            usage = event.usage or usage
            if event.choices and (text := event.choices[0].text):
                pieces.append(text)
                outcome.hear(now)
    if not (usage or done or rest.endswith(b"[DONE]")):
        raise _ReplyError("the stream ended early")
    outcome.output_tokens = usage.completion_tokens if usage else len(pieces)
    if usage:
        outcome.prompt_tokens = usage.prompt_tokens
        outcome.cached_tokens = (usage.prompt_tokens_details or _Details()).cached_tokens or 0


def _error_text(body: bytes) -> str:
    try:
        text = str(msgspec.json.decode(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        text = body.decode(errors="replace")
    return " ".join(text.split())[:200]


@asynccontextmanager
async def connect(server: Server) -> AsyncIterator[Client]:
    """A client whose server has already answered one short request."""
    allow_many_sockets()
    headers = {"content-type": "application/json"}
    if server.api_key:
        headers["authorization"] = f"Bearer {server.api_key}"
    # A connection of its own for each request: none waits for a pool, or meets a stale one.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    timeout = aiohttp.ClientTimeout(total=None)
    async with aiohttp.ClientSession(connector=connector, headers=headers, timeout=timeout) as http:
        client = Client(http, server, server.model or await _first_model(http, server))
        warm_up, _ = await client.complete("Hello", 8)
        if warm_up.error:
            raise StartupError(f"a first request to {server.url} failed: {warm_up.error}")
        client.outcomes = []
        yield client


async def _first_model(http: aiohttp.ClientSession, server: Server) -> str:
    url = f"{server.url}/v1/models"
    try:
        async with asyncio.timeout(server.timeout_s), http.get(url) as reply:
            body = await reply.read()
    except (aiohttp.ClientError, OSError, ValueError) as error:
        raise StartupError(f"cannot reach {url}: {str(error) or 'no answer'}") from None
    if reply.status != 200:
        hint = "--api-key" if reply.status in (401, 403) else "--model"
        raise StartupError(f"{url} answers {reply.status}, {_error_text(body)!r}. Try {hint}")
    try:
        return str(msgspec.json.decode(body)["data"][0]["id"])
    except (ValueError, LookupError, TypeError):
        raise StartupError(f"{url} lists no model. Name one with --model") from None
