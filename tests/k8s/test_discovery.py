"""Watching pods on a real API server, as a process in a pod does."""

import asyncio
import base64
import logging
from contextlib import aclosing

import pytest
from kubernetes.aio.config import incluster_config

from batonkv.cluster.kubernetes import KubernetesDiscovery, fill_secret
from batonkv.common.errors import StartupError
from support.fleet import Process, eventually, free_port
from support.k8s.forwarder import Forwarder

RULES = [
    {"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch"]},
    {"apiGroups": [""], "resources": ["secrets"], "verbs": ["get", "patch"]},
]


@pytest.fixture
def route(plane):
    with Forwarder(lambda: ("127.0.0.1", plane.port)) as route:
        yield route


@pytest.fixture
def api(plane, route, tmp_path, monkeypatch):
    """A namespace. This process gets the files and variables of a pod in it."""
    api = plane.namespace("baseline")
    api.create("roles", "router", rules=RULES)
    role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": "router"}
    account = {"kind": "ServiceAccount", "name": "default", "namespace": api.namespace}
    api.create("rolebindings", "router", roleRef=role, subjects=[account])
    (tmp_path / "token").write_text(token := api.token("default"))
    with plane.client(token) as http:
        eventually(lambda: http.get(api.path("pods")).is_success)
    monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", str(tmp_path / "token"))
    monkeypatch.setattr(incluster_config, "SERVICE_CERT_FILENAME", str(plane.certificate))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(route.port))
    for name in ("KUBECONFIG", "NO_PROXY", "no_proxy", "https_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{free_port()}")  # meant for the hub
    return api


@pytest.fixture
def changes(api):
    """Gives the next set of URLs. Discovery runs only while it is called."""
    with asyncio.Runner() as runner:
        watch = KubernetesDiscovery("app=node", api.namespace).watch()

        async def next_change():
            return await asyncio.wait_for(anext(watch), 120)

        yield lambda: runner.run(next_change())


def add_pod(api, name, address, *, ready=True, app="node", ports=()):
    container = {"name": "node", "image": "none", "ports": list(ports)}
    spec = {"nodeName": "elsewhere", "containers": [container]}
    api.create("pods", name, metadata={"labels": {"app": app}}, spec=spec)
    api.patch(f"pods/{name}/status", status={"phase": "Running", "podIP": address})
    set_ready(api, name, ready)


def set_ready(api, name, ready):
    conditions = [{"type": "Ready", "status": str(ready)}]
    api.patch(f"pods/{name}/status", status={"conditions": conditions})


def remove(api, name):
    api.call("DELETE", f"pods/{name}", gracePeriodSeconds=0)


def urls(*numbers):
    return {f"http://127.0.0.{number}:8000" for number in numbers}


def test_only_ready_pods_that_are_not_terminating_get_work(api, changes):
    assert changes() == set()
    add_pod(api, "stranger", "127.0.0.9", app="other")
    add_pod(api, "loading", "127.0.0.2", ready=False)
    add_pod(api, "first", "127.0.0.3")
    assert changes() == urls(3)
    set_ready(api, "loading", True)
    assert changes() == urls(2, 3)
    api.call("DELETE", "pods/first")  # it stays, and stays ready, through its grace period
    assert changes() == urls(2)
    set_ready(api, "loading", False)
    assert changes() == set()


def test_a_url_has_the_port_named_http_and_may_be_ipv6(api, changes):
    ports = [{"name": "kv", "containerPort": 9002}, {"name": "http", "containerPort": 9000}]
    add_pod(api, "node", "::1", ports=ports)
    assert changes() == {"http://[::1]:9000"}


def test_an_address_stays_when_its_former_pod_is_deleted_after_a_new_one_has_it(api, changes):
    add_pod(api, "former", "127.0.0.2")
    assert changes() == urls(2)
    add_pod(api, "new", "127.0.0.2")
    remove(api, "former")
    add_pod(api, "other", "127.0.0.3")
    assert changes() == urls(2, 3)


def test_what_happened_during_an_expired_watch_is_caught_up_on(plane, api, changes, caplog):
    caplog.set_level(logging.INFO, "batonkv")
    add_pod(api, "first", "127.0.0.2")
    assert changes() == urls(2)
    remove(api, "first")
    add_pod(api, "second", "127.0.0.3")
    plane.forget_history()
    assert changes() == urls(3)
    assert "the watch has expired" in caplog.text


def test_an_outage_drops_no_node_and_is_logged_once(api, route, caplog):
    add_pod(api, "first", "127.0.0.2")

    async def through_an_outage():
        async with aclosing(KubernetesDiscovery("app=node", api.namespace).watch()) as watch:
            assert await anext(watch) == urls(2)
            route.down = True
            change = asyncio.ensure_future(anext(watch))
            add_pod(api, "second", "127.0.0.3")
            assert not (await asyncio.wait([change], timeout=2.5))[0]
            while "cannot watch" not in caplog.text:
                await asyncio.sleep(0.1)
            route.down = False
            return await change

    assert asyncio.run(through_an_outage()) == urls(2, 3)
    assert caplog.text.count("cannot watch") == 1


def test_a_malformed_selector_stops_the_start(api):
    async def first():
        await anext(KubernetesDiscovery("app in (", api.namespace).watch())

    with pytest.raises(StartupError, match=r"400: .*pars"):
        asyncio.run(first())


def test_a_router_that_may_not_list_pods_says_so_in_one_line(plane, tiny_model, tmp_path):
    api = plane.namespace()
    env = {"KUBECONFIG": str(plane.write_kubeconfig(tmp_path / "config", api.token("default")))}
    flags = "--kubernetes-selector=app=node", f"--kubernetes-namespace={api.namespace}"
    with Process("router", tiny_model, *flags, env=env) as router:
        assert router.process.wait() == 2
        assert "Traceback" not in router.log()
        assert "403: pods is forbidden" in router.log().splitlines()[-1]


def test_rivals_fill_a_secret_once_and_keep_what_it_had(api):
    created = api.create("secrets", "shared", stringData={"given": "kept"})

    async def race():
        keys = ["given", "one", "two"]
        await asyncio.gather(*(fill_secret("shared", keys, api.namespace) for _ in range(5)))

    asyncio.run(race())
    data = {k: base64.b64decode(v) for k, v in api.get("secrets/shared")["data"].items()}
    assert data["given"] == b"kept"
    assert len(data["one"]) == len(data["two"]) == 64 and data["one"] != data["two"]
    since = {"resourceVersion": created["metadata"]["resourceVersion"], "timeoutSeconds": 1}
    writes = api.http.get(api.path("secrets"), params={"watch": True, **since})
    assert len(writes.text.splitlines()) == 1
