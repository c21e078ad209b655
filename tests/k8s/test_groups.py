"""The chart for nodes of several pods, which are the groups of a LeaderWorkerSet."""

from copy import deepcopy

import pytest

from support.fleet import eventually
from support.k8s.control_plane import CHART, PATIENCE_S, helm, render
from support.k8s.leader_worker_sets import Controller, define
from support.k8s.manifests import flags_of, matches, pod_of

QUEUE = {"kueue.x-k8s.io/queue-name": "gpus"}
SPREAD = {"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule"}
GROUPS = {
    "model": {"name": "org/model"},
    "nodes": {"tensorParallelSize": 2, "expertParallel": True},
    "prefill": {"pipelineParallelSize": 3, "expertParallel": False},
    "decode": {
        "dataParallelSize": 6,
        "machines": 3,
        "replicas": 2,
        "leaderWorkerSet": {"labels": QUEUE, "annotations": {"note": "a: b"}},
        "resources": {"requests": {"cpu": 1.5}},
        "topologySpreadConstraints": [SPREAD],
    },
}
WATCHED = GROUPS | {
    "decode": GROUPS["decode"] | {"autoscaling": {"enabled": True}},
    "disruptionBudget": {"maxUnavailable": "50%"},
    "monitoring": {
        "prometheusUrl": "http://prometheus.test",
        "podMonitor": {"enabled": True},
    },
}
DECODE = "LeaderWorkerSet", "llm-batonkv-decode"


@pytest.fixture(scope="module")
def objects():
    return render(WATCHED)


def templates_of(objects):
    group = objects[DECODE]["spec"]["leaderWorkerTemplate"]
    return group["leaderTemplate"], group["workerTemplate"]


def test_only_a_role_of_several_machines_is_a_leader_worker_set(objects):
    workloads = {key for key in objects if key[0] in ("Deployment", "LeaderWorkerSet")}
    others = {("Deployment", f"llm-batonkv-{each}") for each in ("router", "redis", "prefill")}
    assert workloads == others | {DECODE}
    assert objects[DECODE]["metadata"]["labels"].items() > QUEUE.items()
    assert objects[DECODE]["spec"]["leaderWorkerTemplate"]["size"] == 3

    prefill = pod_of(objects, "prefill")
    assert prefill["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": 6}
    expected = {"pipeline_parallel_size": 3, "enable_expert_parallel": False, "nnodes": 1}
    assert flags_of(prefill).items() >= expected.items()


def test_the_pods_of_a_group_run_one_command_each_with_its_rank_and_its_share_of_the_gpus(objects):
    leader, worker = (deepcopy(each["spec"]) for each in templates_of(objects))
    assert leader["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": 4}
    expected = {"tensor_parallel_size": 2, "data_parallel_size": 6, "enable_expert_parallel": True}
    expected |= {"nnodes": 3, "node_rank": 2, "master_addr": "leader.test"}
    flags = flags_of(worker, LWS_WORKER_INDEX="2", LWS_LEADER_ADDRESS="leader.test")
    assert flags.items() >= expected.items()
    del leader["topologySpreadConstraints"], leader["containers"][0]["lifecycle"]
    assert leader == worker


def test_prometheus_sees_only_the_leader_and_the_policy_admits_every_pod(objects):
    leader, worker = (each["metadata"]["labels"] for each in templates_of(objects))
    scraped = objects["PodMonitor", "llm-batonkv"]["spec"]["selector"]
    assert matches(scraped, leader) and not matches(scraped, worker)
    policy = objects["NetworkPolicy", "llm-batonkv-nodes"]["spec"]
    (any_port,) = (rule["from"] for rule in policy["ingress"] if "ports" not in rule)
    router = objects["Deployment", "llm-batonkv-router"]["spec"]["selector"]["matchLabels"]
    for selector in policy["podSelector"], *(peer["podSelector"] for peer in any_port):
        assert [matches(selector, pod) for pod in (leader, worker, router)] == [True, True, False]


def test_a_budget_in_percent_is_a_share_of_nodes(objects):
    budgets = [objects["PodDisruptionBudget", f"llm-batonkv-{r}"] for r in ("prefill", "decode")]
    assert [each["spec"]["maxUnavailable"] for each in budgets] == ["50%", "16%"]


def test_keda_scales_groups_under_the_name_that_a_long_one_is_cut_to():
    entry = {"model": {"name": "org/a-model-with-a-long-name"}}
    objects = render(WATCHED | {"models": [entry]}, release="a-release-of-some-length")
    groups = {name: each for (kind, name), each in objects.items() if kind == DECODE[0]}
    assert len(groups) == 2 and not any("replicas" in each["spec"] for each in groups.values())
    targets = [o["spec"]["scaleTargetRef"] for o in objects.values() if o["kind"] == "ScaledObject"]
    assert targets == [
        {"apiVersion": each["apiVersion"], "kind": each["kind"], "name": name}
        for name, each in groups.items()
    ]


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("decode.machines=5", "decode nodes of org/model: 5 machines cannot share 12 ranks"),
        ("decode.expertParallel=false", "dataParallelSize needs expertParallel"),
        ("model.impl=transformers", "model.impl=transformers takes neither"),
        ("model.runner=pooling", "model.runner=pooling takes neither"),
        ("nodes.rollingUpdate.maxUnavailable=25%", "rounds down to 0 of 2 nodes"),
        ("nodes.machines=0", "machines"),
    ],
)
def test_a_shape_that_cannot_work_is_refused(setting, cause):
    result = helm("template", CHART, "--set", setting, values=GROUPS, check=False)
    assert result.returncode and cause in result.stderr


@pytest.fixture(scope="module")
def installed(plane):
    """Under the longest name, with pods that never run."""
    define(plane)
    api = plane.namespace()
    assert not plane.helm(api, "install", "a" * 53, CHART, values=GROUPS).stderr
    with Controller(api):
        eventually(lambda: len(groups_pods(api)) == 6, PATIENCE_S)  # Pod Security admits them
    return api


def groups_pods(api):
    pods = api.list("pods", labelSelector="app.kubernetes.io/component in (decode,decode-worker)")
    return sorted(pod["metadata"]["name"] for pod in pods)


def test_the_api_server_takes_a_group_strictly_and_refuses_a_spoilt_one(installed):
    def refusal(manifest):
        path, strictly = installed.path("leaderworkersets"), "fieldValidation=Strict&dryRun=All"
        reply = installed.http.post(f"{path}?{strictly}", json=manifest)
        return "" if reply.is_success else reply.json()["message"]

    objects = render(WATCHED, namespace=installed.namespace)
    assert refusal(objects[DECODE]) == ""
    (container,) = templates_of(objects)[1]["spec"]["containers"]
    container["resources"]["requests"]["cpu"] = 1.5  # which a Deployment takes
    assert "requests.cpu" in refusal(objects[DECODE])
    container["misspelt"] = 1
    assert 'workerTemplate.spec.containers[0].misspelt"' in refusal(objects[DECODE])


def test_a_routers_selector_finds_one_pod_of_each_node(installed):
    (router, *_) = installed.list("pods", labelSelector="app.kubernetes.io/component=router")
    selector = flags_of(router["spec"])["kubernetes_selector"]
    found = {p["metadata"]["name"] for p in installed.list("pods", labelSelector=selector)}
    assert found & set(groups_pods(installed)) == set(groups_pods(installed)[::3])


def test_once_a_worker_is_evicted_no_pod_of_another_node_may_be(installed):
    def allowed():
        budgets = installed.list("poddisruptionbudgets")
        (status,) = (b["status"] for b in budgets if b["metadata"]["name"].endswith("-decode"))
        return status["disruptionsAllowed"]

    def evict(name):
        body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        return installed.http.post(installed.path(f"pods/{name}/eviction"), json=body).status_code

    ready = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
    for name in (pods := groups_pods(installed)):
        installed.patch(f"pods/{name}/status", status=ready)
    eventually(allowed, PATIENCE_S)
    assert [evict(pods[1]), evict(pods[3]), evict(pods[4])] == [201, 429, 429]
