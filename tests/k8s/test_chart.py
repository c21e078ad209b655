"""What the chart renders, and what a real API server makes of it."""

import json
import math
import re
import shlex

import pytest
import yaml

from support.fleet import eventually
from support.k8s.control_plane import CHART, PATIENCE_S, helm, render
from support.k8s.manifests import env_of, flags_of, pod_of

BASIC = {"model": {"name": "org/model"}}
EXAMPLES = sorted(CHART.glob("examples/*.yaml"))
DIGEST = "sha256:" + "ab" * 32
PEER = {"namespaceSelector": {"matchLabels": {"team": "apps"}}}
PLACEMENT = {
    "nodeSelector": {"pool": "gpu"},
    "tolerations": [{"key": "dedicated", "operator": "Exists"}],
    "affinity": {
        "nodeAffinity": {
            "requiredDuringSchedulingIgnoredDuringExecution": {
                "nodeSelectorTerms": [{"matchExpressions": [{"key": "zone", "operator": "Exists"}]}]
            }
        }
    },
    "priorityClassName": "serving",
    "runtimeClassName": "nvidia",
}
EVERYTHING = {
    "model": {
        "name": "/models/my model",
        "revision": "123",
        "servedNames": ["first", "second"],
        "maxLength": 1048576,
        "token": {"existingSecret": "hub"},
    },
    "modelCache": {"existingClaim": "weights", "readOnly": True},
    "image": {
        "repository": "registry.test/kv",
        "pullSecrets": ["pull"],
        "node": {"digest": DIGEST},
    },
    "apiKey": {"existingSecret": "clients"},
    "tenants": {"existingSecret": "123", "key": "true"},
    "rdma": {"resources": {"rdma/ib": 1}},
    "nodes": {
        **PLACEMENT,
        "hostCacheGiB": 1.5,
        "gpuMemoryUtilization": 0.8,
        "extraArgs": ["--max-num-seqs", "64"],
        "extraEnv": [{"name": "HOME", "value": "/scratch"}],
        "extraVolumes": [{"name": "scratch", "emptyDir": {}}],
        "extraVolumeMounts": [{"name": "scratch", "mountPath": "/scratch"}],
        "podAnnotations": {"note": "a: b"},
        "podLabels": {"team": "true", "app.kubernetes.io/component": "mine"},
    },
    "prefill": {"nodeSelector": {"rack": "7"}, "tolerations": [], "hostCacheGiB": 0},
    "networkPolicy": {"clientsFrom": [PEER], "metricsFrom": [PEER]},
    "ingress": {"enabled": True, "host": "llm.test", "className": "nginx", "tlsSecret": "tls"},
    "monitoring": {"dashboards": {"enabled": True}},
}
OPERATORS = {
    "decode": {"autoscaling": {"enabled": True}},
    "monitoring": {
        "prometheusUrl": "http://prometheus.test",
        "podMonitor": {"enabled": True, "labels": {"release": "stack"}},
        "alerts": {"enabled": True},
    },
}


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_passes_lint_and_its_flags_are_real(example):
    helm("lint", "--strict", CHART, "--values", example)
    objects = render(values := yaml.safe_load(example.read_text()))
    for component in ("router", "prefill", "decode"):
        assert flags_of(pod_of(objects, component))["model"] == values["model"]["name"]


def test_two_renders_are_identical_and_hold_no_secret():
    first = render(EVERYTHING | OPERATORS)
    assert first == render(EVERYTHING | OPERATORS)
    assert first["Secret", "llm-batonkv"].keys().isdisjoint({"data", "stringData"})
    assert first["PodMonitor", "llm-batonkv"]["metadata"]["labels"]["release"] == "stack"
    assert "replicas" not in first["Deployment", "llm-batonkv-decode"]["spec"]  # KEDA owns it


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("model.name=", "set model.name"),
        ("modle.name=x", "modle"),
        ("decode.replica=2", "replica"),
        ("nodes.replicas=2", "replicas"),
        ("router.replicas=0", "replicas"),
        ("kvTransport=rdma", "kvTransport"),
        ("nodes.gpuMemoryUtilization=1.5", "gpuMemoryUtilization"),
        ("ingress.enabled=true", "ingress.host"),
        ("httpRoute.enabled=true", "httpRoute.parentRefs"),
        ("httpRoute.timeout=1d", "timeout"),
        ("decode.serviceAccount.annotations.role=reader", "serviceAccount.create"),
        ("nodes.initContainers[0].name=fetch", "image"),
        ("extraObjects[0].kind=ConfigMap", "apiVersion"),
        ("modelCache.downloadSize=20GB", "downloadSize"),
        ("prefill.autoscaling.enabled=true", "prometheusUrl"),
        ("modelCache.readOnly=true", "existingClaim"),
        ("redis.maxMemory=1Gi", "maxMemory"),
        ("decode.autoscaling.target=70", "target"),
        ("prefill.autoscaling.target=0.0", "target"),
        (
            "networkPolicy.clientsFrom[0].ipBlock.cidr=::1/128,monitoring.podMonitor.enabled=true",
            "metricsFrom",
        ),
    ],
)
def test_a_mistaken_value_is_named(setting, cause):
    result = helm("template", CHART, "--set", setting, values=BASIC, check=False)
    assert result.returncode and cause in result.stderr


def test_an_empty_list_or_map_may_be_left_blank():
    def blanked(values):
        maps = {key: blanked(value) for key, value in values.items() if isinstance(value, dict)}
        return maps | {key: None for key, value in values.items() if value in ([], {})}

    flags = (
        "--set=model.name=org/model",
        f"--set-json=networkPolicy.clientsFrom={json.dumps([PEER])}",
    )
    defaults = yaml.safe_load((CHART / "values.yaml").read_text())
    assert render(blanked(defaults), *flags) == render(None, *flags)


@pytest.mark.parametrize("flag", ["--set", "--set-json"], ids=["a string", "a number"])
def test_keda_gets_a_threshold_that_is_a_number(flag):
    objects = render(BASIC | OPERATORS, flag, "decode.autoscaling.target=0.8")
    (trigger,) = objects["ScaledObject", "llm-batonkv-decode"]["spec"]["triggers"]
    assert trigger["metadata"]["threshold"] == "0.8"
    assert trigger["metadata"]["ignoreNullValues"] == "false"  # no series is not no load


def test_values_reach_the_pods_and_a_role_overrides_what_nodes_share():
    objects = render(EVERYTHING, "--set=decode.gpuMemoryUtilization=0.85")
    router, prefill, decode = (pod_of(objects, c) for c in ("router", "prefill", "decode"))
    assert decode.items() >= PLACEMENT.items()
    assert prefill["nodeSelector"] == {"pool": "gpu", "rack": "7"} and "tolerations" not in prefill
    expected = {"host_cache_gib": 1.5, "gpu_memory_utilization": 0.85, "max_num_seqs": 64}
    expected |= {"device": "cuda", "max_model_len": 1048576, "revision": "123"}
    assert flags_of(decode).items() >= expected.items()
    assert flags_of(prefill)["host_cache_gib"] == 0
    assert decode["containers"][0]["image"] == f"registry.test/kv@{DIGEST}"
    assert router["containers"][0]["image"] == "registry.test/kv:0.1.0-router"
    assert decode["imagePullSecrets"] == [{"name": "pull"}]
    assert env_of(decode)["HOME"] == "/scratch"
    assert "BATONKV_API_KEY" in env_of(router).keys() - env_of(decode).keys()
    (spread,) = router["topologySpreadConstraints"]
    assert spread["labelSelector"]["matchLabels"]["app.kubernetes.io/component"] == "router"


def test_routers_and_nodes_open_the_model_alike():
    overrides = {"max_position_embeddings": 1048576, "note": "$(HOME): 'a'", "rope": {"f": 2.5}}
    model = {"name": "a/b", "tokenizer": "c/d", "tokenizerRevision": "7", "impl": "transformers"}
    objects = render(
        {"model": model | {"trustRemoteCode": True, "overrides": overrides, "textOnly": True}}
    )
    expected = {"tokenizer": "c/d", "tokenizer_revision": "7", "model_impl": "transformers"}
    expected |= {"trust_remote_code": True, "hf_overrides": overrides, "language_model_only": True}
    for component in ("router", "prefill", "decode"):
        assert flags_of(pod_of(objects, component)).items() >= expected.items()


def test_how_a_model_pools_reaches_every_process():
    pooling = {"runner": "pooling", "convert": "embed"}
    objects = render({"model": {"name": "a/b", "poolerConfig": {"truncate": True}} | pooling})
    for component in ("router", "prefill", "decode"):
        flags = flags_of(pod_of(objects, component))
        assert flags.items() >= (pooling | {"pooler_config": {"truncate": True}}).items()


def test_routers_get_the_limits_on_images():
    media = {"allowedDomains": ["a.example", "::1"], "maxImages": 4, "maxPixels": 20_000_000}
    flags = flags_of(pod_of(render(BASIC | {"media": media}), "router"))
    assert list(flags["allowed_media_domains"]) == media["allowedDomains"]
    assert (flags["max_images"], flags["max_image_pixels"]) == (4, 20_000_000)


def test_both_roles_round_their_weights_alike():
    objects = render({"model": {"name": "a/b", "quantization": "int4"}})
    for role in ("prefill", "decode"):
        assert flags_of(pod_of(objects, role))["quantization"] == "int4"


def test_both_roles_keep_kv_in_one_format():
    objects = render({"model": {"name": "a/b", "kvCacheDtype": "fp8", "keepWholeWindows": True}})
    for role in ("prefill", "decode"):
        assert flags_of(pod_of(objects, role))["kv_cache_dtype"] == "fp8"
        assert flags_of(pod_of(objects, role))["keep_whole_windows"]


def test_gpus_follow_the_tensor_parallel_size_and_rdma_is_for_nodes_alone():
    example = CHART / "examples" / "qwen-72b-rdma.yaml"
    objects = render(None, "--values", example, "--set=prefill.tensorParallelSize=8")
    for role, size in (("prefill", 8), ("decode", 4)):
        (container,) = (pod := pod_of(objects, role))["containers"]
        assert container["resources"]["limits"] == {"nvidia.com/gpu": size, "rdma/ib": 1}
        assert flags_of(pod)["tensor_parallel_size"] == size
        assert container["securityContext"]["capabilities"] == {
            "add": ["IPC_LOCK"],
            "drop": ["ALL"],
        }
        # Any other user would lose the capability when the container starts.
        assert pod["securityContext"].items() >= {"runAsUser": 0, "runAsNonRoot": False}.items()
    assert "IPC_LOCK" not in json.dumps(pod_of(objects, "router"))


@pytest.mark.parametrize(
    ("values", "transport"),
    [([], "tcp"), (["rdma.resources.rdma/ib=1"], "auto"), (["kvTransport=nixl"], "nixl")],
)
def test_gpu_pods_take_nixl_only_with_rdma_or_when_told_to(values, transport):
    example = CHART / "examples" / "llama-8b.yaml"
    objects = render(None, "--values", example, *(f"--set={value}" for value in values))
    assert flags_of(pod_of(objects, "decode"))["kv_transport"] == transport


def test_nodes_get_a_large_shm_and_time_to_load_and_to_drain():
    pod = pod_of(render(BASIC, "--set=model.startupSeconds=3601"), "decode")
    (container,) = pod["containers"]
    (mount,) = (mount for mount in container["volumeMounts"] if mount["mountPath"] == "/dev/shm")
    assert {"name": mount["name"], "emptyDir": {"medium": "Memory", "sizeLimit": "8Gi"}} in pod[
        "volumes"
    ]
    startup = container["startupProbe"]
    assert startup["failureThreshold"] == math.ceil(3601 / startup["periodSeconds"])
    delay = container["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert pod["terminationGracePeriodSeconds"] > delay + flags_of(pod)["shutdown_timeout"]


def test_with_secrets_supplied_the_router_may_only_watch_pods():
    supplied = {"clusterSecret": {"existingSecret": "ours"}, "redis": {"existingSecret": "redis"}}
    objects = render(BASIC | supplied)
    assert not {("Secret", "llm-batonkv"), ("Deployment", "llm-batonkv-redis")} & objects.keys()
    assert [rule["resources"] for rule in objects["Role", "llm-batonkv-router"]["rules"]] == [
        ["pods"]
    ]
    assert "initContainers" not in pod_of(objects, "router")
    env = env_of(pod_of(objects, "decode"))
    assert env["BATONKV_CLUSTER_SECRET"]["secretKeyRef"]["name"] == "ours"
    assert env["BATONKV_REDIS_URL"]["secretKeyRef"]["name"] == "redis"
    assert "BATONKV_REDIS_URL" not in env_of(
        pod_of(render(BASIC, "--set=redis.enabled=false"), "decode")
    )


def test_a_models_name_stays_text_in_arguments_and_in_the_notes(plane):
    name = '-it\'s $(HOME): {a} #"b"'
    values = {"model": {"name": name}, "apiKey": {"existingSecret": "clients"}}
    pod = pod_of(render(values), "router")
    assert flags_of(pod)["model"] == name and "$$(HOME)" in pod["containers"][0]["args"][-1]
    printed = plane.helm(
        plane.namespace(), "install", "llm", CHART, "--dry-run=server", values=values
    )
    curl = re.search(r"curl (.*\\\n)*.*", printed.stdout.split("NOTES:")[1])[0]
    assert json.loads(shlex.split(curl)[-1])["model"] == name and "Bearer $KEY" in curl


@pytest.mark.parametrize("release", ["123", "true", "a.b-" + "c" * 49])
def test_the_api_server_accepts_every_option_under_any_release_name(plane, release):
    api = plane.namespace()
    result = plane.helm(api, "install", release, CHART, values=EVERYTHING)
    assert not result.stderr  # where warnings of unknown fields and of Pod Security go
    boards = [
        json.loads(*m["data"].values())
        for m in api.list("configmaps", labelSelector="grafana_dashboard=1")
    ]
    assert {board["uid"] for board in boards} == {
        f"batonkv-{name}" for name in ("kv-cache", "requests", "tenants")
    }
    (ingress,) = api.list("ingresses")
    assert (
        ingress["metadata"]["annotations"]["nginx.ingress.kubernetes.io/proxy-buffering"] == "off"
    )
    plane.helm(api, "uninstall", release)


def test_install_upgrade_and_uninstall_in_a_restricted_namespace(plane):
    api = plane.namespace()

    def wait_for_pods(**wanted):
        def counts():
            found = [
                p["metadata"]["labels"]["app.kubernetes.io/component"] for p in api.list("pods")
            ]
            return {component: found.count(component) for component in found}

        eventually(lambda: counts() == wanted, PATIENCE_S)

    plane.helm(api, "install", "llm", CHART, "--set=model.name=org/model")
    wait_for_pods(router=2, prefill=1, decode=1, redis=1)  # the level is enforced on Pods alone

    with plane.client(api.token("llm-batonkv-router")) as router:
        assert router.get(api.path("secrets/llm-batonkv")).is_success
        for forbidden in (api.path("secrets"), api.path("secrets/other"), "/api/v1/pods"):
            assert router.get(forbidden).status_code == 403
    filled = api.patch("secrets/llm-batonkv", stringData={"cluster-secret": "made once"})

    sizes = "--set=prefill.replicas=0,decode.replicas=3,router.replicas=1"
    plane.helm(api, "upgrade", "llm", CHART, "--reuse-values", sizes)
    wait_for_pods(router=1, decode=3, redis=1)
    assert api.get("secrets/llm-batonkv")["data"] == filled["data"]

    plane.helm(api, "uninstall", "llm")
    wait_for_pods()
    for kind in ("secrets", "services", "networkpolicies", "poddisruptionbudgets", "roles"):
        eventually(lambda kind=kind: not api.list(kind), PATIENCE_S)


def test_network_policies_open_the_kv_ports_to_nodes_alone():
    objects = render(BASIC)

    def may_reach(policy, component, port):
        labels = {"app.kubernetes.io/name": "batonkv", "app.kubernetes.io/instance": "llm"}

        def selects(selector):
            (components,) = selector["matchExpressions"]
            return selector["matchLabels"] == labels and component in components["values"]

        return any(
            {"port": port} in rule.get("ports", [{"port": port}])
            and ("from" not in rule or any(selects(peer["podSelector"]) for peer in rule["from"]))
            for rule in objects["NetworkPolicy", f"llm-batonkv-{policy}"]["spec"]["ingress"]
        )

    ours = {"router", "prefill", "decode"}
    for policy, port, allowed in [
        ("nodes", "kv", {"prefill", "decode"}),
        ("nodes", "peer", ours),
        ("nodes", "http", ours | {"other"}),
        ("router", "http", ours | {"other"}),
        ("redis", "redis", ours),
    ]:
        ports = pod_of(objects, policy.replace("nodes", "decode"))["containers"][0]["ports"]
        # By number, because not every network plugin resolves names.
        (number,) = (each["containerPort"] for each in ports if each["name"] == port)
        assert {c for c in ours | {"other"} if may_reach(policy, c, number)} == allowed


def test_every_alert_links_to_a_section_of_the_runbook():
    (group,) = render(BASIC | OPERATORS)["PrometheusRule", "llm-batonkv"]["spec"]["groups"]
    for rule in group["rules"]:
        page, anchor = rule["annotations"]["runbook_url"].split("#")
        headings = re.findall(r"^#+ (.+)", (CHART.parents[1] / page).read_text(), re.MULTILINE)
        assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
