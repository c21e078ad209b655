"""One release that really runs: its pods are processes, and its model comes from a hub."""

import math
import pwd
import re
import socket
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import pytest

from support.fleet import GREEDY, free_port, http, token_ids
from support.k8s.confinement import can_confine
from support.k8s.control_plane import CHART, PATIENCE_S, render
from support.k8s.hub import MODEL, TOKEN, Hub
from support.k8s.kubelet import TOLERATION, Kubelet
from support.k8s.prometheus import prometheus
from support.k8s.release import API_KEY, Release, panel_queries
from support.models import assert_greedy, ids, save_tiny_model
from support.redis import RedisServer

pytestmark = pytest.mark.timeout(900)

PREFILL, DECODE = "x-batonkv-prefill-node", "x-batonkv-decode-node"
USER = 54321


def chart_values(hub):
    nowhere = f"127.0.0.1:{free_port()}"
    variables = {
        "HF_ENDPOINT": hub.url,
        "HF_HUB_DOWNLOAD_TIMEOUT": str(PATIENCE_S),
        # What Kubernetes sets for Services of these names, and a proxy that only the hub is spared.
        "BATONKV_PORT": f"tcp://{nowhere}",
        "REDIS_PORT": f"tcp://{nowhere}",
        "HTTP_PROXY": f"http://{nowhere}",
        "HTTPS_PROXY": f"http://{nowhere}",
        "NO_PROXY": hub.url.removeprefix("http://"),
    }
    pods = {
        "tolerations": [TOLERATION],
        "extraEnv": [{"name": name, "value": value} for name, value in variables.items()],
    }
    # The GPUs exist for the scheduler alone. The reference kernels are there to raise an alert.
    flags = ["--device=cpu", "--threads=1", "--kernels=reference"]
    patience = ["--node-timeout=60", f"--node-wait={PATIENCE_S}"]
    return {
        "model": {"name": MODEL, "dtype": "float32", "token": {"existingSecret": "keys"}},
        "modelCache": {"create": True, "size": "1Gi"},
        "apiKey": {"existingSecret": "keys"},
        "tenants": {"existingSecret": "keys", "key": "teams"},
        "responseStore": {"existingSecret": "keys"},
        "disaggregate": "always",
        "router": pods | {"replicas": 1, "extraArgs": patience},
        "nodes": pods,
        "prefill": {"extraArgs": [*flags, "--num-blocks=512"]},
        "decode": {"extraArgs": [*flags, "--num-blocks=32"]},
        "redis": {"tolerations": [TOLERATION]},
        "probes": {"periodSeconds": 1, "timeoutSeconds": 30},
        "preStopSeconds": 2,
        "podSecurityContext": {"runAsUser": USER},
    }


@pytest.fixture(scope="module")
def weights(tiny_model, tmp_path_factory):
    return {"main": tiny_model, "next": save_tiny_model(tmp_path_factory.mktemp("next"), seed=1)}


@pytest.fixture(scope="module")
def hub(weights):
    with Hub(**weights) as hub:
        yield hub


@pytest.fixture(scope="module")
def installed(plane, hub, tmp_path_factory):
    api = plane.namespace()
    # As `kubectl create secret --from-file` makes them: with the file's last line break.
    api.create("secrets", "keys", stringData={"api-key": f"{API_KEY}\n", "token": f"{TOKEN}\n"})
    api.patch("secrets/keys", stringData={"teams": "tenants: []"})
    volume = {
        "capacity": {"storage": "1Gi"},
        "accessModes": ["ReadWriteMany"],
        "hostPath": {"path": str(tmp_path_factory.mktemp("models"))},
        "claimRef": {"namespace": api.namespace, "name": "llm-batonkv-models"},
    }
    plane.api.create("persistentvolumes", api.namespace, spec=volume)
    with ExitStack() as stack:
        store = stack.enter_context(RedisServer()).start()
        api.patch("secrets/keys", stringData={"redis-url": f"{store.url}\n"})
        kubelet = Kubelet(plane, api, tmp_path_factory.mktemp("pods")).start(gpus=3)
        stack.callback(kubelet.close)
        release = Release(plane, api, kubelet, chart_values(hub))
        stack.enter_context(release.http)
        release.upgrade()
        yield release


@pytest.fixture
def release(installed):
    installed.wait_settled()
    yield installed
    installed.print_logs()


def current_weights(release, weights):
    return weights[release.values["model"].get("revision", "main")]


def test_a_chat_goes_through_the_prefill_and_decode_pods_that_the_router_found(release, weights):
    chat = {"messages": [{"role": "user", "content": "Who holds the baton now?"}], "max_tokens": 8}
    reply = release.http.post(f"{release.url}/v1/chat/completions", json=chat)
    assert reply.json()["usage"]["completion_tokens"]
    assert [reply.headers[PREFILL]] == [pod.server.url for pod in release.pods("prefill")]
    (decode,) = (pod for pod in release.pods("decode") if pod.server.url == reply.headers[DECODE])
    assert decode.server.prompt_tokens("fetched") > 16
    assert_greedy(current_weights(release, weights), ids(50), release.complete(ids(50), 8)[1])
    assert http.post(f"{release.url}/v1/chat/completions", json=chat).status_code == 401


def test_a_tenant_that_is_added_to_the_secret_is_served_with_no_restart(release):
    teams = "tenants: [{name: search, keys: [new], tokens_per_minute: 1000}]"
    release.api.patch("secrets/keys", stringData={"teams": teams})
    (router,) = release.pods("router")
    router.sync_secrets()
    ask = {"json": {"prompt": "Hi", "max_tokens": 1}, "headers": {"x-api-key": "new"}}
    url = f"{release.url}/v1/completions"
    release.wait(lambda: "x-ratelimit-remaining-tokens" in http.post(url, **ask).headers)
    assert router.starts == 1


def test_nodes_reach_the_charts_redis_with_its_password(release):
    for pod in release.pods("prefill", "decode"):
        release.wait(lambda pod=pod: pod.server.metric("batonkv_redis_up"))
    redis = release.pods("redis")[0]
    with socket.create_connection((redis.address, redis.port("redis"))) as stranger:
        stranger.sendall(b"KEYS *\r\n")
        assert stranger.recv(100).startswith(b"-NOAUTH")


def test_helm_test_passes(release):
    assert "Succeeded" in release.helm("test", "llm", f"--timeout={PATIENCE_S}s").stdout


def test_pods_serve_as_an_unknown_user_on_a_read_only_root(release):
    if not can_confine():
        pytest.skip("this kernel gives no user namespaces, so pods ran as the current user")
    with pytest.raises(KeyError):
        pwd.getpwuid(USER)
    for pod in release.pods("router", "prefill", "decode", "redis"):
        process = Path(f"/proc/{pod.process.pid}")
        assert int((process / "uid_map").read_text().split()[0]) == USER
        mounts = [line.split() for line in (process / "mountinfo").read_text().splitlines()]
        assert [mount[5] for mount in mounts if mount[4] == "/"][-1].startswith("ro")
    release.complete(ids(40), 4)


def test_routers_keep_serving_while_the_api_server_is_out_of_reach(release):
    routers = release.pods("router")
    before = [pod.log().count("cannot watch") for pod in routers]
    release.kubelet.api_route.down = True
    try:
        for pod, count in zip(routers, before, strict=True):
            release.wait(lambda pod=pod, count=count: pod.log().count("cannot watch") > count)
        for seed in range(6):
            assert PREFILL in release.complete(ids(40, seed), 4)[0]
    finally:
        release.kubelet.api_route.down = False


def test_no_request_fails_while_pods_are_added_and_deleted(release, weights, hub):
    (old_decode,), (old_router,) = release.pods("decode"), release.pods("router")
    hub_requests = len(hub.requests)
    with release.under_load(clients=3, max_tokens=150, pause_s=0.05) as replies:
        release.scale(decode=2, router=2)
        release.wait_settled()
        (added,) = set(release.pods("decode")) - {old_decode}
        release.wait(lambda: any(headers[DECODE] == added.server.url for _, headers, _ in replies))

        # By scaling down, so that no replacement has to start.
        go_first = {"annotations": {"controller.kubernetes.io/pod-deletion-cost": "-1"}}
        for pod in (old_decode, old_router):
            release.api.patch(f"pods/{pod.name}", metadata=go_first)
        release.scale(decode=1, router=1)
        release.wait(lambda: not old_decode.is_alive() and not old_router.is_alive())
        release.wait_settled()
    assert old_decode.process.returncode == old_router.process.returncode == 0
    for prompt, _, tokens in replies[:: len(replies) // 8 + 1]:
        assert_greedy(current_weights(release, weights), prompt, tokens)
    # The new pods started from the cache alone.
    assert len(hub.requests) == hub_requests
    assert set(Counter(hub.weight_downloads()).values()) == {1}


def test_dashboards_and_alerts_show_a_fleet_that_is_short_of_kv(release, tmp_path):
    monitoring = {
        "podMonitor": {"enabled": True, "interval": "1s"},
        "alerts": {"enabled": True, "for": "1s", "kvUsage": 0.4},
        "prometheusUrl": "http://127.0.0.1:1",
    }
    scaling = {"autoscaling": {"enabled": True}}
    values = {
        "model": {"name": MODEL},
        "monitoring": monitoring,
        "prefill": scaling,
        "decode": scaling,
    }
    objects = render(values, namespace=release.api.namespace)
    monitor, rules = (objects[kind, "llm-batonkv"] for kind in ("PodMonitor", "PrometheusRule"))
    nodes = {pod.name: pod.server for pod in release.pods("prefill", "decode")}
    decoders = {pod.name for pod in release.pods("decode")}
    queries, wait = panel_queries(release), release.wait

    def fill(query, pod=".*", window="1h"):
        return query.replace("$pod", pod).replace("$__rate_interval", window)

    def counters(name):
        return {pod: node.metric(name) for pod, node in nodes.items()}

    rates = {
        "Preemptions a minute": ("vllm:num_preemptions_total", 60),
        "Evicted blocks a second": ("batonkv_kv_evictions_total", 1),
        "Recomputed tokens a second": ("batonkv_recomputed_tokens_total", 1),
    }
    with prometheus(tmp_path, release.plane.kubeconfig, monitor, rules) as server:

        def panel(title, label="pod", pod=".*", window="1h", **params):
            return server.values(fill(queries[title][0], pod, window), label, **params)

        def firing(alert):
            return set(server.values(f'ALERTS{{alertname="{alert}",alertstate="firing"}}', "pod"))

        def blocks(pod):
            states = ("active", "cached", "free")
            return {state: nodes[pod].metric("batonkv_kv_blocks", state=state) for state in states}

        def scraped_moment():
            """A moment at which every pod's last scrape had worked, and none was under way."""
            moment = time.time() - 2
            up = server.values("up", "pod", time=moment)
            return moment if sum(up.values()) == len(nodes) + len(release.pods("router")) else None

        wait(scraped_moment)
        before = {name: counters(name) for name, _ in rates.values()}
        # Routers let in only what fits, but one request's choices can outgrow a pool together.
        with release.under_load(clients=4, max_tokens=200, n=3):
            wait(lambda: firing("BatonkvKvPressure") == firing("BatonkvPreemption") == decoders)
            # A preempted request may find its blocks still cached, and recompute nothing.
            wait(lambda: all(counters(n)[pod] > before[n][pod] for n in before for pod in decoders))
            assert not server.query('ALERTS{alertname="BatonkvRedisFailing"}')
            now = wait(scraped_moment)
            usage = panel("KV utilisation", time=now)
            for pod in decoders:
                shown = panel("Blocks of $pod", "state", pod, time=now)
                assert usage[pod] == shown["active"] / 32 and sum(shown.values()) == 32
        wait(lambda: firing("BatonkvFallbackKernels") == set(nodes))

        # At rest, the panels come to the nodes' own numbers.
        wait(lambda: not any(counters("vllm:kv_cache_usage_perc").values()))
        wait(lambda: panel("KV utilisation") == dict.fromkeys(nodes, 0))
        wait(lambda: all(panel("Blocks of $pod", "state", pod) == blocks(pod) for pod in nodes))
        wait(lambda: panel("Preemptions since start") == counters("vllm:num_preemptions_total"))
        for title, (name, seconds) in rates.items():
            for pod in decoders:
                (series,) = server.query(f'{name}{{pod="{pod}"}}[1h]')
                first, last = series["values"][0][0], series["values"][-1][0]
                window = f"{round((last - first) * 1000) + 1}ms"
                rate = (counters(name)[pod] - before[name][pod]) / (last - first)
                shown = panel(title, window=window, time=last)[pod]
                assert rate > 0 and shown == pytest.approx(rate * seconds, rel=0.01), title

        now = wait(scraped_moment)
        for title, expressions in queries.items():
            for expression in map(fill, expressions):
                if variable := re.fullmatch(r"label_values\((.+), (\w+)\)", expression):
                    assert server.values(variable[1], variable[2], time=now), title
                else:
                    found = [float(r["value"][1]) for r in server.query(expression, time=now)]
                    assert found and all(map(math.isfinite, found)), title
        for role in ("prefill", "decode"):
            (trigger,) = objects["ScaledObject", f"llm-batonkv-{role}"]["spec"]["triggers"]
            assert len(server.query(trigger["metadata"]["query"], time=now)) == 1
        (group,) = server.get("rules")["groups"]
        assert [rule["health"] for rule in group["rules"]] == ["ok"] * 8
        (failing,) = (rule for rule in group["rules"] if rule["name"] == "BatonkvTransfersFailing")
        assert decoders <= server.values(failing["query"].replace("> 0.05", ">= 0"), "pod").keys()
        query = {rule["name"]: rule["query"] for rule in group["rules"]}
        waiting = query["BatonkvRequestsWaiting"].replace("min_", "max_").replace("1m", "1h")
        assert server.values(waiting, "pod").keys() == {p.name for p in release.pods("router")}
        assert server.query(query["BatonkvTenantsFileBroken"].replace("== 0", "== 1"))
        assert server.query(query["BatonkvResponseStoreFailing"].replace("> 0", ">= 0"))
        writing = query["BatonkvRedisFailing"].replace("== 0", "== 1")
        assert server.values(writing, "release") == {"llm": len(nodes)}


def test_every_metric_is_documented_once(release):
    page = (CHART.parents[1] / "docs" / "monitoring.md").read_text()
    documented = re.findall(r"^\| `((?:vllm:|batonkv_)\w+)`", page, re.MULTILINE)
    scrapes = [http.get(f"{p.server.url}/metrics").text for p in release.pods("router", "decode")]
    served = re.findall(r"^# TYPE (?!process_)(\S+)", "".join(scrapes), re.MULTILINE)
    embedders = {"batonkv_pooled_texts_total", "batonkv_pooling_steps_total"}  # see test_pooling.py
    assert sorted(documented) == sorted(set(served) | embedders)


def test_a_rollout_to_other_weights_needs_no_spare_gpu_and_never_mixes_kv(release, weights, hub):
    old = set(release.pods("prefill", "decode"))
    release.kubelet.set_gpus(len(old))

    # The decode pod is held back, so that old and new nodes serve side by side for certain.
    release.api.patch("deployments/llm-batonkv-decode", spec={"paused": True})
    hub.weights_flow.clear()
    with release.under_load(clients=2, max_tokens=4, pause_s=0.25) as replies:
        release.values["model"]["revision"] = "next"
        release.upgrade()

        # While its weights trickle in, the new pod is alive, is left alone, and gets no work.
        release.wait(lambda: len(hub.weight_downloads()) == 2)
        (new,) = set(release.pods("prefill")) - old
        failures = new.failures["startup"]
        release.wait(lambda: new.failures["startup"] > failures + 1)
        assert http.get(f"{new.server.url}/health").is_success and not new.ready
        hub.weights_flow.set()

        release.wait_settled("prefill", "router")
        for seed in range(4):
            headers, tokens = release.complete(ids(80, seed), 4)
            assert PREFILL not in headers
            by_new = headers[DECODE] == new.server.url
            assert_greedy(weights["next" if by_new else "main"], ids(80, seed), tokens)
        assert new.server.metric("batonkv_kv_transfer_bytes_total") == 0

        release.api.patch("deployments/llm-batonkv-decode", spec={"paused": False})
        release.wait_settled()
    assert not old & set(release.pods("prefill", "decode"))
    assert replies
    headers, tokens = release.complete(ids(90), 8)
    assert headers[PREFILL] == new.server.url
    assert_greedy(weights["next"], ids(90), tokens)


@pytest.mark.real
def test_a_model_that_is_added_to_the_values_gets_its_own_requests(release, weights):
    own = "main" if current_weights(release, weights) == weights["next"] else "next"
    nodes = set(release.pods("prefill", "decode"))
    entry = {"model": {"name": MODEL, "revision": own, "servedNames": ["other"]}}
    release.values["models"] = [entry | {"gpu": {"enabled": False}, "prefill": {"replicas": 0}}]
    release.upgrade()
    release.wait(lambda: release.http.get(f"{release.url}/ready?model=other").is_success)
    release.wait_settled("router")
    (added,) = set(release.pods("prefill", "decode")) - nodes
    assert nodes < set(release.pods("prefill", "decode"))
    body = {"model": "other", "prompt": ids(50), "max_tokens": 8} | GREEDY
    reply = release.http.post(f"{release.url}/v1/completions", json=body)
    assert reply.headers[DECODE] == added.server.url
    assert_greedy(weights[own], ids(50), token_ids(reply))
    assert_greedy(current_weights(release, weights), ids(50), release.complete(ids(50), 8)[1])
