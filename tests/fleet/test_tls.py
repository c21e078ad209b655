"""HTTPS in front of real processes, and mutual TLS between them."""

import json
import socket
import ssl
import subprocess
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import httpx
import pytest
import trustme

from support.certificates import issue, trusting
from support.fleet import (
    GREEDY,
    Process,
    Server,
    Stream,
    eventually,
    free_port,
    node,
    router,
    token_ids,
    wait_linked,
)
from support.models import assert_greedy, ids
from support.programs import program

HOST = "127.0.0.1"


def answers(url, authority):
    with suppress(httpx.HTTPError):
        return httpx.get(url, verify=trusting(authority), trust_env=False).is_success
    return False


@pytest.fixture(scope="module")
def site(tiny_model, tmp_path_factory):
    """The decode node has two ranks, each with a KV port of its own."""
    folder = issue(tmp_path_factory.mktemp("cluster"), authority := trustme.CA())
    flag, kv_port = f"--cluster-tls-dir={folder}", free_port()
    with ExitStack() as stack:
        prefill = stack.enter_context(node("prefill", tiny_model, flag, "--kv-port", kv_port))
        decode = stack.enter_context(node("decode", tiny_model, flag, "-tp", 2))
        nodes, patient = [prefill, decode], "--node-timeout=60"
        front = stack.enter_context(
            router(tiny_model, nodes, flag, "--disaggregate=always", patient)
        )
        wait_linked(front, 2)
        ports = [kv_port, *(each["peer_port"] for each in front.cluster()["nodes"])]
        yield SimpleNamespace(
            front=front, nodes=nodes, ports=ports, folder=folder, authority=authority
        )


def assert_handed_off(site, model, prompt):
    before = site.nodes[1].prompt_tokens("fetched")
    assert_greedy(model, prompt, token_ids(site.front.complete(prompt)))
    assert site.nodes[1].prompt_tokens("fetched") - before == len(prompt) - 1


def handshake(port, context):
    with socket.create_connection((HOST, port), 30) as raw:
        return context.wrap_socket(raw, server_hostname=HOST)


def test_kv_is_handed_off_under_tls_before_and_after_a_new_authority(site, tiny_model):
    assert_handed_off(site, tiny_model, ids(200, seed=1))
    issue(site.folder, authority := trustme.CA())
    site.authority = authority
    eventually(lambda: [n.log().count("took up") for n in site.nodes] == [1, 2])
    for port in site.ports:
        handshake(port, trusting(authority)).close()
    assert_handed_off(site, tiny_model, ids(200, seed=2))


def test_peer_and_kv_ports_hang_up_on_a_caller_with_no_certificate(site):
    for port in site.ports:
        with handshake(port, trusting(site.authority)) as caller, suppress(ssl.SSLError):
            caller.settimeout(4)  # below the wait for a first message, which also hangs up
            with suppress(ConnectionError):
                assert caller.recv(1) == b""


@pytest.mark.parametrize("stranger", [False, True])
def test_a_router_says_why_it_cannot_use_the_nodes(site, tiny_model, tmp_path, stranger):
    flags = [f"--cluster-tls-dir={issue(tmp_path)}"] * stranger
    said = "certificate verify failed" if stranger else "only the node has --cluster-tls-dir"
    with router(tiny_model, site.nodes, *flags) as front:
        eventually(lambda: front.log().count(said) >= 2)
        assert not front.is_ready()


@pytest.fixture(scope="module")
def https(tiny_model, tmp_path_factory):
    folder = issue(tmp_path_factory.mktemp("front"), authority := trustme.CA())
    flags = f"--ssl-certfile={folder}/tls.crt", f"--ssl-keyfile={folder}/tls.key"
    with Process("serve", tiny_model, "--dtype=float32", "--enable-ssl-refresh", *flags) as served:
        url = f"https://{HOST}:{served.port}"
        eventually(lambda: f"ready: {url}/v1" in served.log(), 180)
        yield SimpleNamespace(served=served, url=url, folder=folder, authority=authority)


def test_a_renewal_reaches_new_clients_and_breaks_no_stream(https, tiny_model):
    old, new = https.authority, trustme.CA()
    assert not https.served.is_ready() and not answers(f"{https.url}/ready", new)
    body = GREEDY | {"prompt": ids(20), "max_tokens": 200, "stream": True}
    with (
        httpx.Client(verify=trusting(old), trust_env=False, timeout=120) as client,
        client.stream("POST", f"{https.url}/v1/completions", json=body) as reply,
    ):
        stream = Stream(reply).read(1)
        issue(https.folder, new)
        https.authority = new
        eventually(lambda: answers(f"{https.url}/ready", new))
        assert len(stream.read().tokens[0]) == 200
    assert_greedy(tiny_model, ids(20), stream.tokens[0])
    assert not answers(f"{https.url}/ready", old)


def test_clients_that_keep_their_connections_do_not_hold_up_an_exit(site, tiny_model, tmp_path):
    issue(tmp_path, authority := trustme.CA())
    flags = f"--ssl-certfile={tmp_path}/tls.crt", f"--ssl-keyfile={tmp_path}/tls.key"
    body = GREEDY | {"prompt": ids(20), "max_tokens": 100, "stream": True}
    with (
        router(tiny_model, site.nodes, f"--cluster-tls-dir={site.folder}", *flags) as front,
        httpx.Client(verify=trusting(authority), trust_env=False, timeout=120) as client,
        httpx.Client(verify=trusting(authority), trust_env=False, timeout=120) as idle,
    ):
        url = f"https://{HOST}:{front.port}"
        eventually(lambda: answers(f"{url}/ready", authority))
        with client.stream("POST", f"{url}/v1/completions", json=body) as reply:
            assert idle.get(f"{url}/health").is_success
            front.process.terminate()
            assert len(Stream(reply).read().tokens[0]) == 100
        assert front.process.wait() == 0 and "timeout graceful shutdown" not in front.log()


def test_a_key_without_its_certificate_is_refused(tiny_model):
    with router(tiny_model, [Server(f"http://{HOST}:{free_port()}")], "--ssl-keyfile=k") as front:
        assert front.process.wait() == 2 and "needs --ssl-certfile" in front.log()


@pytest.mark.real
def test_traefik_streams_from_a_router_whose_certificate_it_checks(https, tiny_model, tmp_path):
    balancer = {"servers": [{"url": https.url}], "serversTransport": "checked"}
    routes = {
        "routers": {"llm": {"rule": "PathPrefix(`/`)", "service": "llm"}},
        "services": {"llm": {"loadBalancer": balancer}},
        "serversTransports": {"checked": {"rootCAs": [str(https.folder / "ca.crt")]}},
    }
    (tmp_path / "routes.yml").write_text(json.dumps({"http": routes}))
    proxy = Server(f"http://{(address := f'{HOST}:{free_port()}')}")
    flags = [
        f"--entrypoints.web.address={address}",
        f"--providers.file.filename={tmp_path}/routes.yml",
        *("--global.checknewversion=false", "--global.sendanonymoususage=false"),
    ]
    with subprocess.Popen([program("traefik"), *flags]) as traefik, ExitStack() as stack:
        stack.callback(traefik.kill)
        eventually(proxy.is_ready)
        with proxy.stream(ids(30), 40) as stream:
            assert len(stream.read().tokens[0]) == 40
    assert_greedy(tiny_model, ids(30), stream.tokens[0])
