"""One line to its result, through a server that may be busy, or down for a while."""

import asyncio
import random
import ssl
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
import msgspec
from msgspec import Raw

from ...common.errors import StartupError
from .lines import Line, Problem
from .results import Response, Result

_BACKOFF_S = 0.25, 10.0
_LONGEST_RETRY_AFTER_S = 300
_CONNECT_S = 30
_UNAVAILABLE = 408, 502, 503, 504


@dataclass(frozen=True)
class Server:
    url: str  # without /v1
    api_key: str | None = field(repr=False)
    ca_file: Path | None
    priority: int
    timeout_s: float
    patience_s: float


@dataclass(frozen=True)
class _Reply:
    status: int
    headers: Mapping[str, str]
    body: bytes

    def __str__(self) -> str:
        with suppress(ValueError, LookupError, TypeError):
            message = msgspec.json.decode(self.body)["error"]["message"]
            return f"status {self.status}, {message!s:.200}"
        return f"status {self.status}"


class Sender:
    def __init__(
        self, http: aiohttp.ClientSession, server: Server, on_wait: Callable[[str], None]
    ) -> None:
        self._http, self._server, self._on_wait = http, server, on_wait
        self._down_since: float | None = None

    async def check(self) -> None:
        """Or a wrong URL would fail every line."""
        if (reply := await self._answer("GET", "/v1/models")).status != 200:
            raise StartupError(f"{self._server.url}/v1/models answers with {reply}. Check --url")

    async def result_of(self, line: Line) -> Result:
        def failure(code: str, message: str) -> Result:
            return Result(line.id, line.custom_id, None, Problem(code, message, line.number))

        if line.problem:
            return Result(line.id, line.custom_id, None, line.problem)
        body: dict[str, object] = dict(line.body)
        if self._server.priority and body.get("priority") in (None, Raw(b"null")):
            body["priority"] = self._server.priority
        try:
            reply = await self._answer("POST", line.route, msgspec.json.encode(body))
        except TimeoutError:
            return failure("request_timeout", f"no reply in {self._server.timeout_s:g} s")
        try:
            one_line = Raw(msgspec.json.format(reply.body, indent=-1).decode())
        except ValueError:  # a proxy's page
            text = reply.body[:200].decode(errors="replace")
            return failure("invalid_response", f"status {reply.status}, and no JSON: {text}")
        response = Response(reply.status, reply.headers.get("x-request-id", ""), one_line)
        return Result(line.id, line.custom_id, response, None)

    async def _answer(self, method: str, route: str, data: bytes | None = None) -> _Reply:
        """The first that is about the request itself. What is the server's fault fails no line."""
        url, (delay_s, longest_s) = self._server.url, _BACKOFF_S
        while True:
            asked_s = 0
            try:
                reply = await self._once(method, url + route, data)
            except aiohttp.ClientConnectorCertificateError as error:
                reason = error.certificate_error
                raise StartupError(f"{url} is not trusted: {reason}. See --ca-file") from None
            except aiohttp.ClientError as error:
                self._is_down(str(error) or type(error).__name__)
            else:
                if reply.status in (401, 403):
                    raise StartupError(f"{url} answers with {reply}. Check --api-key")
                if reply.status in _UNAVAILABLE:
                    self._is_down(str(reply))
                else:
                    self._down_since = None
                    if reply.status != 429:
                        return reply
                    self._on_wait(str(reply))
                with suppress(ValueError):
                    asked_s = min(int(reply.headers.get("retry-after", "")), _LONGEST_RETRY_AFTER_S)
            await asyncio.sleep(max(asked_s, delay_s) * random.uniform(1, 1.5))
            delay_s = min(2 * delay_s, longest_s)

    async def _once(self, method: str, url: str, data: bytes | None) -> _Reply:
        async with (
            asyncio.timeout(self._server.timeout_s),
            self._http.request(method, url, data=data, allow_redirects=False) as reply,
        ):
            return _Reply(reply.status, reply.headers, await reply.read())

    def _is_down(self, reason: str) -> None:
        server, now = self._server, time.monotonic()
        self._down_since = self._down_since or now
        if now - self._down_since >= server.patience_s:
            raise StartupError(
                f"{server.url} has not served for {server.patience_s:g} s: {reason}. "
                "The same command does what is left"
            )
        self._on_wait(reason)


@asynccontextmanager
async def connect(server: Server, on_wait: Callable[[str], None]) -> AsyncIterator[Sender]:
    headers = {"content-type": "application/json"}
    if key := (server.api_key or "").strip():
        if not (key.isascii() and key.isprintable()):
            raise StartupError("--api-key must be printable ASCII")
        headers["authorization"] = f"Bearer {key}"
    try:
        trusted = ssl.create_default_context(cafile=server.ca_file)
    except OSError as error:
        raise StartupError(f"--ca-file {server.ca_file}: {error.strerror}") from None
    connector = aiohttp.TCPConnector(limit=0, ssl=trusted)
    timeout = aiohttp.ClientTimeout(total=None, connect=_CONNECT_S)
    async with aiohttp.ClientSession(connector=connector, headers=headers, timeout=timeout) as http:
        sender = Sender(http, server, on_wait)
        try:
            await sender.check()
        except TimeoutError:
            raise StartupError(f"{server.url} gives no reply in {server.timeout_s:g} s") from None
        yield sender
