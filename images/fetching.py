"""Downloading a request's images, from the hosts that the operator has allowed and no others."""

import asyncio
from collections.abc import Callable, Collection
from contextlib import aclosing

import httpx

from ..common.errors import ImageError

_MAX_SECONDS, _MAX_BYTES = 10.0, 32 << 20  # for all the images of a request together
_MAX_REDIRECTS, _CONNECTIONS = 5, 8
# Nothing is unpacked, so what is counted is what is held.
_HEADERS = {"accept": "image/*", "accept-encoding": "identity", "user-agent": "batonkv"}

Hold = Callable[[int], None]  # is told the bytes so far, and may raise to refuse them


class Fetcher:
    def __init__(self, hosts: frozenset[str]) -> None:
        self._hosts = hosts
        self._trust = httpx.create_ssl_context() if hosts else True  # slow to make

    async def fetch(self, urls: Collection[str], hold: Hold) -> dict[str, bytes | ImageError]:
        """Each URL's file, or why there is none."""
        if not (urls and self._hosts):
            problem = "only data: URLs are read, since no --allowed-media-domains are set"
            return dict.fromkeys(urls, ImageError(problem))
        limits = httpx.Limits(max_connections=_CONNECTIONS)
        http = httpx.AsyncClient(verify=self._trust, headers=_HEADERS, timeout=None, limits=limits)
        downloads = _Downloads(http, self._hosts, hold)
        async with http:
            tasks = {url: asyncio.create_task(downloads.file(url)) for url in urls}
            try:
                return {url: await task for url, task in tasks.items()}
            finally:
                for task in tasks.values():
                    task.cancel()
                await asyncio.gather(*tasks.values(), return_exceptions=True)


class _Downloads:
    """One request's."""

    def __init__(self, http: httpx.AsyncClient, hosts: frozenset[str], hold: Hold) -> None:
        self._http, self._hosts, self._hold, self._bytes = http, hosts, hold, 0

    async def file(self, url: str) -> bytes | ImageError:
        try:
            async with asyncio.timeout(_MAX_SECONDS):
                return await self._follow(self._http.build_request("GET", url))
        except ImageError as error:
            return error
        except TimeoutError:
            return ImageError(f"fetching it took more than {_MAX_SECONDS:g} s")
        except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
            return ImageError(f"fetching it failed: {str(error) or type(error).__name__}")

    async def _follow(self, request: httpx.Request) -> bytes:
        for _ in range(1 + _MAX_REDIRECTS):
            self._check(request.url)
            async with aclosing(await self._http.send(request, stream=True)) as reply:
                if not reply.next_request:
                    return await self._body(reply)
                request = reply.next_request
        raise ImageError(f"it is redirected more than {_MAX_REDIRECTS} times")

    def _check(self, url: httpx.URL) -> None:
        if url.scheme not in ("http", "https") or (url.port or 0) not in range(2**16):
            raise ImageError("its URL is not a valid data:, http: or https: URL")
        if not self._hosts & {name.removesuffix(".") for name in (url.host, url.raw_host.decode())}:
            raise ImageError(f"the host {url.host[:255]!r} is not in --allowed-media-domains")

    async def _body(self, reply: httpx.Response) -> bytes:
        if not reply.is_success:
            raise ImageError(f"its host answered {reply.status_code}")
        pieces = []
        async for piece in reply.aiter_raw():
            self._bytes += len(piece)
            if self._bytes > _MAX_BYTES:
                raise ImageError(f"a request's fetched images are past {_MAX_BYTES >> 20} MiB")
            self._hold(self._bytes)
            pieces.append(piece)
        return b"".join(pieces)
