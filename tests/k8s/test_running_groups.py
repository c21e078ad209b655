"""A release whose nodes run as two pods each: two stages for prefill, two engines for decode."""

import re
from contextlib import ExitStack

import pytest

from support.families import save_family
from support.k8s.control_plane import PATIENCE_S, render
from support.k8s.hub import MODEL, TOKEN, Hub
from support.k8s.kubelet import TOLERATION, Kubelet
from support.k8s.leader_worker_sets import Controller, define
from support.k8s.prometheus import prometheus
from support.k8s.release import Release, panel_queries
from support.models import assert_greedy, ids

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]

PREFILL, DECODE = "x-batonkv-prefill-node", "x-batonkv-decode-node"
COMPONENTS = "prefill", "prefill-worker", "decode", "decode-worker"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("model"), "qwen3-moe")


def chart_values(hub):
    pods = {"tolerations": [TOLERATION], "extraEnv": [{"name": "HF_ENDPOINT", "value": hub.url}]}
    flags = ["--device=cpu", "--threads=1", "--kernels=reference", "--num-blocks=64"]
    patience = ["--node-timeout=60", f"--node-wait={PATIENCE_S}"]
    return {
        "model": {"name": MODEL, "dtype": "float32", "token": {"existingSecret": "keys"}},
        "modelCache": {"downloadSize": ""},  # the stand-in's machine has no disk to request
        "disaggregate": "always",
        "router": pods | {"replicas": 1, "extraArgs": patience},
        "nodes": pods | {"machines": 2, "extraArgs": [*flags, "--rank-timeout=60"]},
        "prefill": {"pipelineParallelSize": 2},
        "decode": {"dataParallelSize": 2, "expertParallel": True},
        "redis": {"tolerations": [TOLERATION]},
        "probes": {"periodSeconds": 1, "timeoutSeconds": 30},
        "preStopSeconds": 2,
    }


def wait_for_groups(release):
    release.wait(lambda: sum(pod.ready for pod in release.pods(*COMPONENTS, "router")) == 5)
    (router,), (prefill,), (decode,) = map(release.pods, ("router", "prefill", "decode"))
    engines = {prefill.server.url, decode.server.url, f"{decode.server.url}/replicas/1"}
    release.wait(lambda: release.nodes_seen_by(router) == engines)


@pytest.fixture(scope="module")
def installed(plane, model, tmp_path_factory):
    define(plane)
    api = plane.namespace()
    api.create("secrets", "keys", stringData={"token": TOKEN})
    with ExitStack() as stack:
        hub = stack.enter_context(Hub(main=model))
        kubelet = Kubelet(plane, api, tmp_path_factory.mktemp("pods")).start(gpus=4)
        stack.callback(kubelet.close)
        stack.enter_context(Controller(api))
        release = Release(plane, api, kubelet, chart_values(hub))
        stack.enter_context(release.http)
        release.upgrade()
        yield release


@pytest.fixture
def release(installed):
    wait_for_groups(installed)
    yield installed
    installed.print_logs()


def test_a_request_is_handed_from_one_group_to_another(release, model):
    (prefill,), (decode,) = release.pods("prefill"), release.pods("decode")
    headers, tokens = release.complete(ids(50), 8)
    assert headers[PREFILL] == prefill.server.url and headers[DECODE].startswith(decode.server.url)
    assert decode.server.prompt_tokens("fetched") == 49
    assert_greedy(model, ids(50), tokens)


def test_panels_alerts_and_keda_count_a_node_once(release, tmp_path):
    monitoring = {"podMonitor": {"enabled": True, "interval": "1s"}, "alerts": {"enabled": True}}
    values = release.values | {"monitoring": monitoring | {"prometheusUrl": "http://127.0.0.1:1"}}
    objects = render(
        values, "--set=decode.autoscaling.enabled=true", namespace=release.api.namespace
    )
    monitor, rules = (objects[kind, "llm-batonkv"] for kind in ("PodMonitor", "PrometheusRule"))
    alerts = {rule["alert"]: rule["expr"] for rule in rules["spec"]["groups"][0]["rules"]}
    (trigger,) = objects["ScaledObject", "llm-batonkv-decode"]["spec"]["triggers"]
    leaders = sorted(pod.name for pod in release.pods("prefill", "decode"))
    with prometheus(tmp_path, release.plane.kubeconfig, monitor, rules) as server:

        def pods_in(query):
            return sorted(each["metric"]["pod"] for each in server.query(query))

        def panel(title, label):
            (query,) = panel_queries(release)[title]
            return server.values(query.replace("$pod", ".*"), label)

        scraped = sorted([*leaders, release.pods("router")[0].name])
        release.wait(lambda: pods_in("count_over_time(up[1m]) > 2") == scraped)
        assert panel("Usable nodes", "role") == {"prefill": 1, "decode": 1, "both": 0}
        assert sorted(panel("KV utilisation", "pod")) == leaders
        assert pods_in(alerts["BatonkvFallbackKernels"]) == leaders
        for name in "KvPressure", "Preemption", "TransfersFailing":
            assert pods_in(re.sub(r"> \S+$", "!= -1", alerts[f"Batonkv{name}"])) == leaders, name
        writing = alerts["BatonkvRedisFailing"].replace("== 0", "== 1")
        assert server.values(writing, "release") == {"llm": 2}
        # With every pool full, there is one full node.
        full = re.sub(r"vllm:\w+\{.*\}", r"\g<0> * 0 + 1", trigger["metadata"]["query"])
        assert [each["value"][1] for each in server.query(full)] == ["1"]


def test_deleting_a_worker_drains_its_node_and_the_group_is_made_anew(release, model):
    old = leader, worker = (*release.pods("decode"), *release.pods("decode-worker"))
    with release.under_load(clients=2, max_tokens=150, pause_s=0.05) as replies:
        release.wait(lambda: leader.server.metric("vllm:num_requests_running"))
        release.api.call("DELETE", f"pods/{worker.name}")
        release.wait(lambda: not any(pod.is_alive() for pod in old))
    assert [pod.process.returncode for pod in old] == [0, 0]
    for prompt, _, tokens in replies:
        assert_greedy(model, prompt, tokens)
    wait_for_groups(release)
    headers, tokens = release.complete(ids(50, seed=1), 8)
    assert PREFILL in headers
    assert_greedy(model, ids(50, seed=1), tokens)
