"""A router's links to its nodes."""

import asyncio
from unittest.mock import Mock

import httpx

from batonkv.common.http import PeerTransport
from batonkv.router.finder import NodeFinder


def test_a_node_that_dies_as_it_accepts_is_only_tried_again(monkeypatch):
    url, links, attempts = "http://127.0.0.1:1", NodeFinder("", Mock()), []

    async def reset(transport, request):
        attempts.append(links.problems.get(url))
        if len(attempts) == 2:
            links._wanted.clear()
        raise AttributeError("'NoneType' object has no attribute 'getpeername'")

    async def keep():
        links._wanted, links._keepers[url] = {url}, None
        async with httpx.AsyncClient(transport=PeerTransport()) as http:
            await links._keep(url, Mock(), http)

    monkeypatch.setattr(httpx.AsyncHTTPTransport, "handle_async_request", reset)
    asyncio.run(keep())
    assert attempts == [None, "the connection was reset"]
