"""The chart's `models`."""

import json
import re
import shlex

import pytest

from batonkv.cli.flags import ModelFlags, ProcessFlags, RouterFlags
from batonkv.cli.model_flags import for_each_model, with_flags
from support.k8s.control_plane import CHART, helm, render
from support.k8s.manifests import flags_of, matches, pod_of

AWKWARD = """{{ 'it\\'s' }} "$(HOME)\""""
TOP = {
    "model": {"name": "org/big", "revision": "v2", "dtype": "float16", "maxLength": 99},
    "decode": {"tensorParallelSize": 4, "replicas": 3, "autoscaling": {"enabled": True}},
    "nodes": {"hostCacheGiB": 2, "diskCache": {"volume": {"emptyDir": {}}}},
    "monitoring": {"prometheusUrl": "http://prometheus", "podMonitor": {"enabled": True}},
}
SMALL = {
    "model": {"name": "org/Small_1.5B", "trustRemoteCode": True},
    "gpu": {"enabled": False},
    "disaggregate": "never",
    "nodes": {"tensorParallelSize": 1, "serviceAccount": {"create": True}},
    "prefill": {"replicas": 0},
    "router": {"queueSeconds": 3, "extraArgs": ["--chat-template", AWKWARD]},
}
TUNED = {"model": {"name": "s3://models/v7", "servedNames": ['my "tuned" model']}}


@pytest.fixture(scope="module")
def objects():
    return render(TOP | {"models": [SMALL, TUNED]})


def of_kind(objects, kind):
    return {name: each for (own, name), each in objects.items() if own == kind}


def id_of(objects, start):
    (name,) = [n for n in of_kind(objects, "Deployment") if re.search(f"-{start}.*-decode$", n)]
    return name.removeprefix("llm-batonkv-").removesuffix("-decode")


def selected(objects, selector):
    deployments = of_kind(objects, "Deployment").items()
    return {
        name
        for name, each in deployments
        if matches(selector, each["spec"]["template"]["metadata"]["labels"])
    }


def test_an_entry_has_its_own_values_on_those_that_are_not_one_checkpoints(objects):
    small, tuned = id_of(objects, "small-1-5b"), id_of(objects, "my-tuned-model")
    flags = flags_of(pod_of(objects, f"{small}-decode"))
    assert (flags["model"], flags["revision"], flags["max_model_len"]) == (
        "org/Small_1.5B",
        None,
        None,
    )
    assert (flags["dtype"], flags["device"], flags["host_cache_gib"]) == ("float16", "cpu", 2)
    assert flags["tensor_parallel_size"] == 1
    assert list(flags["served_model_name"]) == ["org/Small_1.5B"]
    assert flags_of(pod_of(objects, f"{tuned}-decode"))["tensor_parallel_size"] == 4
    assert objects["Deployment", f"llm-batonkv-{small}-prefill"]["spec"]["replicas"] == 0
    assert ("ServiceAccount", pod_of(objects, f"{small}-decode")["serviceAccountName"]) in objects
    (told,) = with_flags((RouterFlags(rebalance=True),), shlex.split(flags["router_flags"]), "")
    assert told == RouterFlags(disaggregate="never", queue_timeout=3, chat_template=AWKWARD)
    nodes = ["decode", f"{small}-decode", f"{tuned}-decode"]
    assert len({flags_of(pod_of(objects, each))["disk_cache_dir"] for each in nodes}) == 3
    assert flags_of(pod_of(objects, "router"))["trust_node_code"]


def test_each_model_is_selected_and_scaled_by_itself(objects):
    for kind in "Deployment", "PodDisruptionBudget":
        for name, each in of_kind(objects, kind).items():
            assert selected(objects, each["spec"]["selector"]) == {name}
    nodes = {
        name for name in of_kind(objects, "Deployment") if name.endswith(("prefill", "decode"))
    }
    policy = objects["NetworkPolicy", "llm-batonkv-nodes"]["spec"]
    assert len(nodes) == 6 and selected(objects, policy["podSelector"]) == nodes
    assert selected(objects, objects["PodMonitor", "llm-batonkv"]["spec"]["selector"]) > nodes

    scaled = {}
    for each in of_kind(objects, "ScaledObject").values():
        query = each["spec"]["triggers"][0]["metadata"]["query"]
        pod = objects["Deployment", each["spec"]["scaleTargetRef"]["name"]]["spec"]["template"]
        scaled[json.loads(re.search("model_name=(.*)}", query)[1])] = flags_of(pod["spec"])["model"]
    assert scaled == {
        "org/big": "org/big",
        "org/Small_1.5B": "org/Small_1.5B",
        'my "tuned" model': "s3://models/v7",
    }


def test_another_entry_restarts_no_pod_and_the_first_restarts_only_routers(objects):
    def changed(before):
        return {
            name
            for name, each in of_kind(before, "Deployment").items()
            if each != objects["Deployment", name]
        }

    assert not changed(render(TOP | {"models": [SMALL]}))
    assert changed(render(TOP)) == {"llm-batonkv-router"}


def test_with_no_model_at_the_top_routers_are_given_the_first_entry():
    objects = render({"model": {"maxLength": 99}, "models": [SMALL, TUNED]}, release="x" * 53)
    assert max(len(name) for name in of_kind(objects, "Deployment")) <= 54  # KEDA adds 9
    pods = [each["spec"]["template"]["spec"] for each in of_kind(objects, "Deployment").values()]
    flags = [flags_of(pod) for pod in pods if pod["containers"][0]["name"] != "redis"]
    assert len(flags) == 5 and {each["max_model_len"] for each in flags} == {99}
    (router,) = [each for each in flags if "model_flags" in each]
    groups = ModelFlags(), ProcessFlags(), RouterFlags()
    given = for_each_model([router["model"]], router["model_flags"], groups)
    assert given["org/Small_1.5B"][2].chat_template == AWKWARD


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"model": {"name": "org/big"}}, "two models have the name org/big"),
        ({"decode": {"replicas": 2}}, "model"),
        (TUNED | {"apiKey": {"existingSecret": "own"}}, "apiKey"),
        (TUNED | {"router": {"replicas": 2}}, "replicas"),
        (TUNED | {"decode": {"replica": 2}}, "replica"),
    ],
)
def test_a_bad_entry_is_refused_with_its_cause(entry, cause):
    result = helm("template", "llm", CHART, values=TOP | {"models": [entry]}, check=False)
    assert result.returncode and cause in result.stderr
