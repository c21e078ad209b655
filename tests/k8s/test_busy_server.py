"""An API server that asks for patience. A real one cannot be made to on cue."""

import asyncio
import json
from contextlib import aclosing, asynccontextmanager
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from batonkv.cluster import kubernetes
from batonkv.cluster.kubernetes import KubernetesDiscovery, fill_secret

POD = {
    "metadata": {"uid": "1"},
    "spec": {"containers": []},
    "status": {"podIP": "127.0.0.2", "conditions": [{"type": "Ready", "status": "True"}]},
}


def listing(*pods):
    return web.json_response({"metadata": {}, "items": pods})


def busy(retry_after):
    return web.Response(status=429, text="Too many requests", headers={"Retry-After": retry_after})


def busy_event(seconds):
    status = {"code": 429, "details": {"retryAfterSeconds": seconds}}
    return web.Response(text=json.dumps({"type": "ERROR", "object": status}) + "\n")


@pytest.fixture
def scripted(tmp_path, monkeypatch):
    """Serves these replies in turn. Yields the seconds that the client slept for."""

    @asynccontextmanager
    async def serving(*replies):
        left, waits_s = list(replies), []

        async def answer(_):
            return left.pop(0)

        async def sleep(seconds):
            waits_s.append(seconds)

        monkeypatch.setattr(kubernetes, "asyncio", SimpleNamespace(sleep=sleep))
        async with RawTestServer(answer, host="127.0.0.1") as server, asyncio.timeout(60):
            kubeconfig = {
                "clusters": [{"name": "a", "cluster": {"server": str(server.make_url(""))}}],
                "contexts": [{"name": "a", "context": {"cluster": "a"}}],
                "current-context": "a",
            }
            (tmp_path / "config").write_text(json.dumps(kubeconfig))
            monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
            yield waits_s
        assert not left

    return serving


@pytest.mark.parametrize(
    ("refusal", "wait_s"),
    [
        (lambda: [busy("7")], 7),
        (lambda: [listing(), busy("7")], 7),
        (lambda: [listing(), busy_event(9)], 9),
        (lambda: [busy("86400")], 300),
        (lambda: [busy("soon")], 1),
    ],
    ids=["of a list", "of a watch", "within a watch", "for too long", "unreadably"],
)
def test_discovery_waits_for_as_long_as_it_is_asked_to(scripted, refusal, wait_s):
    async def run():
        watch = KubernetesDiscovery("app=node", "serving").watch()
        async with scripted(*refusal(), listing(POD)) as waits_s, aclosing(watch):
            while not await anext(watch):
                pass
        return waits_s

    assert asyncio.run(run()) == [wait_s]


def test_filling_a_secret_outlasts_a_busy_server(scripted):
    async def run():
        empty = [web.json_response({"metadata": {}}) for _ in range(3)]
        async with scripted(busy("2"), empty[0], busy("3"), *empty[1:]) as waits_s:
            await fill_secret("shared", ["key"], "serving")
        return waits_s

    assert asyncio.run(run()) == [2, 3]
