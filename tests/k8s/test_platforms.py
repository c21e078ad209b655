"""The chart among a platform's gateways, identities, disks and charts."""

import json
import re
import shutil
from functools import partial

import httpx
import pytest
import yaml

from batonkv.checkpoint.pooling import wrong_task
from batonkv.common.errors import RequestError
from batonkv.router.api.openai import openai_error
from batonkv.router.app import ENDPOINTS
from support.fleet import eventually
from support.k8s.control_plane import CHART, PATIENCE_S, helm, render
from support.k8s.manifests import flags_of, pod_of

BASIC = {"model": {"name": "org/model"}}
INGRESS = {"ingress": {"enabled": True, "host": "llm.test"}}
ROUTE = {"httpRoute": {"enabled": True, "parentRefs": [{"name": "public", "namespace": "edge"}]}}


def test_the_default_redis_names_its_registry():
    def image(*flags):
        return pod_of(render(BASIC, *flags), "redis")["containers"][0]["image"]

    assert image().startswith("docker.io/library/redis:")
    assert image("--set=redis.image.repository=mirror.test/redis").startswith("mirror.test/redis:")


@pytest.mark.parametrize(
    ("setting", "requested"),
    [
        ("model.name=org/model", ["256Mi", "20Gi", "20Gi"]),
        ("modelCache.downloadSize=150Gi", ["256Mi", "150Gi", "150Gi"]),
        ("decode.resources.requests.ephemeral-storage=1Gi", ["256Mi", "20Gi", "1Gi"]),
        ("nodes.resources.limits.ephemeral-storage=1Gi", ["256Mi", None, None]),
        ("modelCache.downloadSize=", [None] * 3),
        ("modelCache.create=true", [None] * 3),
        ("model.name=/weights", [None] * 3),
    ],
)
def test_a_pod_requests_the_disk_that_it_downloads_to(setting, requested):
    objects = render(BASIC, "--set", setting)
    containers = [pod_of(objects, c)["containers"][0] for c in ("router", "prefill", "decode")]
    assert [c["resources"]["requests"].get("ephemeral-storage") for c in containers] == requested


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({}, True),
        (ROUTE, False),
        (INGRESS, False),
        ({"service": {"type": "LoadBalancer"}}, False),
        (ROUTE | {"router": {"extraArgs": ["--node-headers"]}}, True),
    ],
)
def test_an_exposed_router_keeps_the_pods_addresses_out_of_its_replies(values, named):
    assert flags_of(pod_of(render(BASIC | values), "router"))["node_headers"] is named


def test_the_routers_time_limits_are_values():
    flags = flags_of(pod_of(render(BASIC), "router"))
    assert (flags["queue_timeout"], flags["idle_timeout"]) == (None, 75)
    objects = render(BASIC, "--set=router.queueSeconds=2.5,router.idleSeconds=620")
    flags = flags_of(pod_of(objects, "router"))
    assert (flags["queue_timeout"], flags["idle_timeout"]) == (2.5, 620)


def test_a_role_gets_the_disk_cache_that_it_names():
    claim = {"persistentVolumeClaim": {"claimName": "kv"}}
    objects = render(BASIC | {"prefill": {"diskCache": {"sizeGiB": 500, "volume": claim}}})
    pod = pod_of(objects, "prefill")
    mounts = {m["mountPath"]: m["name"] for m in pod["containers"][0]["volumeMounts"]}
    flags = flags_of(pod)
    mount, _, own = str(flags["disk_cache_dir"]).rpartition("/")
    assert claim | {"name": mounts[mount]} in pod["volumes"] and own == "prefill"
    assert (flags["disk_cache_gib"], flags["disk_cache_wait"]) == (500, 30)
    assert flags_of(pod_of(objects, "decode"))["disk_cache_dir"] is None


def test_rebalancing_reaches_the_routers_but_not_beside_autoscaling():
    assert flags_of(pod_of(render(BASIC | {"rebalance": True}), "router"))["rebalance"]
    flags = "--set=rebalance=true,decode.autoscaling.enabled=true"
    assert "choose one" in helm("template", CHART, flags, values=BASIC, check=False).stderr


def test_routers_send_traces_only_where_they_are_told_to():
    for endpoint in None, "grpc://collector.test:4317":
        objects = render(BASIC | {"monitoring": {"tracesEndpoint": endpoint}})
        assert flags_of(pod_of(objects, "router"))["otlp_traces_endpoint"] == endpoint


def test_only_routers_get_the_response_store_and_only_from_its_secret():
    def store_of(objects, component):
        env = {each["name"]: each for each in pod_of(objects, component)["containers"][0]["env"]}
        return env.get("BATONKV_RESPONSE_STORE", {}).get("valueFrom")

    objects = render(BASIC | {"responseStore": {"existingSecret": "db", "expirySeconds": 2592000}})
    assert store_of(objects, "router") == {"secretKeyRef": {"name": "db", "key": "redis-url"}}
    assert flags_of(pod_of(objects, "router"))["response_expiry"] == 2592000
    assert not store_of(objects, "decode") and not store_of(render(BASIC), "router")


def test_with_tenants_alone_the_notes_and_the_test_pod_expect_no_api_key(plane):
    values = BASIC | INGRESS | {"tenants": {"existingSecret": "teams"}}
    notes = plane.helm(plane.namespace(), "install", "x", CHART, "--dry-run=server", values=values)
    assert "Bearer $KEY" in notes.stdout and "WARNING" not in notes.stdout
    (script,) = render(values)["Pod", "llm-batonkv-test"]["spec"]["containers"][0]["args"]
    assert "/ready" in script and "/v1" not in script and compile(script, "test", "exec")


def test_the_test_pod_passes_where_no_model_generates_but_on_no_other_refusal(monkeypatch):
    (script,) = render(BASIC)["Pod", "llm-batonkv-test"]["spec"]["containers"][0]["args"]

    def run(error, readiness):
        def answer(request):
            if request.url.path == "/ready":
                return httpx.Response(readiness)
            return httpx.Response(error.status, json=openai_error(error))

        with monkeypatch.context() as patch:
            patch.setenv("URL", "http://router.test")
            client = partial(httpx.Client, transport=httpx.MockTransport(answer))
            patch.setattr(httpx, "Client", client)
            exec(script, {})

    only_embeds = wrong_task("org/model", None, "generate")
    run(only_embeds, 200)
    for error, readiness in (only_embeds, 503), (RequestError("too long"), 200):
        with pytest.raises(httpx.HTTPStatusError):
            run(error, readiness)


def test_the_http_route_leads_to_the_service_by_the_paths_that_the_ingress_has():
    objects = render(
        BASIC | INGRESS | ROUTE, "--set=service.port=80,httpRoute.hostnames={*.llm.test}"
    )
    route, ingress = (objects[kind, "llm-batonkv"]["spec"] for kind in ("HTTPRoute", "Ingress"))
    assert route["parentRefs"] == ROUTE["httpRoute"]["parentRefs"]
    assert route["hostnames"] == ["*.llm.test"]
    (rule,) = route["rules"]
    paths = [match["path"]["value"] for match in rule["matches"]]
    assert paths == [path["path"] for path in ingress["rules"][0]["http"]["paths"]]
    assert "/v1" in paths and not {"/", "/metrics", "/cluster"} & set(paths)
    for endpoint in ENDPOINTS:
        assert any(f"{endpoint.path}/".startswith(f"{path}/") for path in paths), endpoint.path
    assert rule["backendRefs"] == [{"name": "llm-batonkv", "port": 80}]
    assert rule["timeouts"] == {"request": "1h"}


def test_it_can_be_a_subchart_that_its_parent_turns_on_and_off(tmp_path):
    shutil.copytree(CHART, tmp_path / "charts" / "batonkv")
    needs = {"name": "batonkv", "version": "*", "alias": "llm", "condition": "llm.enabled"}
    parent = {"apiVersion": "v2", "name": "platform", "version": "1.0.0", "dependencies": [needs]}
    (tmp_path / "Chart.yaml").write_text(yaml.safe_dump(parent))
    for enabled, deployments in (True, 4), (False, 0):
        values = {"global": {"team": "apps"}, "llm": BASIC | {"enabled": enabled}}
        text = helm("template", tmp_path, values=values).stdout
        assert text.count("kind: Deployment") == deployments


def test_values_that_an_upgrade_reuses_need_none_of_the_newer_keys():
    absent = "httpRoute", "modelCache.downloadSize", "router.queueSeconds", "router.idleSeconds"
    added = "envFrom", "initContainers", "serviceAccount"
    absent += (
        "extraObjects",
        "tenants",
        *(f"{pods}.{key}" for pods in ("router", "nodes") for key in added),
    )
    objects = render(BASIC, *(f"--set={key}=null" for key in absent))
    assert flags_of(pod_of(objects, "router")) == flags_of(pod_of(render(BASIC), "router"))


def test_the_openshift_example_installs_and_leaves_the_ids_to_the_platform(plane):
    api = plane.namespace()
    result = plane.helm(api, "install", "llm", CHART, "--values", CHART / "examples/openshift.yaml")
    assert not result.stderr
    eventually(lambda: len(api.list("pods")) == 5, PATIENCE_S)
    assert not re.search(r'"(runAsUser|runAsGroup|fsGroup)"', json.dumps(api.list("pods")))
    plane.helm(api, "uninstall", "llm")


@pytest.mark.parametrize(
    ("values", "used", "made"),
    [
        ({}, [None, None], []),
        ({"nodes": {"serviceAccount": {"name": "ours"}}}, ["ours", "ours"], []),
        ({"nodes": {"serviceAccount": {"name": "123", "create": True}}}, ["123", "123"], ["123"]),
        ({"decode": {"serviceAccount": {"name": "own", "create": True}}}, [None, "own"], ["own"]),
    ],
)
def test_nodes_use_an_account_of_the_charts_or_of_the_operators(values, used, made):
    objects = render(BASIC | values)
    assert [pod_of(objects, r).get("serviceAccountName") for r in ("prefill", "decode")] == used
    accounts = {name for kind, name in objects if kind == "ServiceAccount"}
    assert accounts == {"llm-batonkv-router", *made}


@pytest.mark.parametrize("own_secret", [True, False])
def test_pods_are_admitted_with_what_an_operator_adds(plane, own_secret):
    identity, literal = {"cloud.test/role": "a: b"}, {"alert": "{{ $labels.pod }}"}
    added = {
        "envFrom": [{"configMapRef": {"name": "llm-proxy"}}],
        "initContainers": [
            {"name": "copy", "image": "tools.test/copy"},
            {"name": "wait", "image": "tools.test/wait", "volumeMounts": []},
        ],
    }
    values = BASIC | {
        "nodes": added | {"serviceAccount": {"create": True, "annotations": identity}},
        "router": added | {"replicas": 1, "serviceAccount": {"annotations": identity}},
        "redis": {"enabled": False},
        "clusterSecret": {"existingSecret": "" if own_secret else "ours"},
        "extraObjects": [
            "{apiVersion: v1, kind: ConfigMap, metadata: {name: {{ .Release.Name }}-proxy } }",
            {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "as"}, "data": literal},
        ],
    }
    api = plane.namespace()
    assert not plane.helm(api, "install", "llm", CHART, values=values).stderr
    eventually(lambda: len(api.list("pods")) == 3, PATIENCE_S)
    for pod in (each["spec"] for each in api.list("pods")):
        (main,), (*ours, copy, wait) = pod["containers"], pod["initContainers"]
        assert len(ours) == (own_secret and main["name"] == "router")
        assert main["envFrom"] == added["envFrom"]
        mounts = [{m["name"] for m in each.get("volumeMounts", [])} for each in (copy, wait)]
        assert "models" in mounts[0] - mounts[1]
        account = api.get(f"serviceaccounts/{pod['serviceAccountName']}")["metadata"]
        assert account["name"] == f"llm-batonkv-{main['name']}"
        assert account["annotations"].items() >= identity.items()
        assert pod.get("automountServiceAccountToken", True) is (main["name"] == "router")
    assert api.get("configmaps/llm-proxy") and api.get("configmaps/as")["data"] == literal
    plane.helm(api, "uninstall", "llm")
    assert not api.list("configmaps")
