"""The chart's values for adapters and speculation, as the real command line reads them."""

from pathlib import Path

import pytest

from support.k8s.control_plane import render
from support.k8s.manifests import flags_of, pod_of


def test_routers_and_nodes_share_the_folder_and_only_nodes_load_adapters():
    claim, modules = {"persistentVolumeClaim": {"claimName": "tuned"}}, {"1: a": "/b/$(HOME) #c"}
    adapters = {"volume": claim, "directory": "/adapters/my own", "maxLoaded": 32, "maxRank": 64}
    values = {"adapters": adapters | {"modules": modules}, "speculation": {"tokens": 5}}
    objects = render({"model": {"name": "org/model"}} | values)
    for component in "router", "prefill", "decode":
        flags = flags_of(pod := pod_of(objects, component))
        assert Path(flags["lora_dir"]) == Path("/adapters/my own")
        assert claim | {"name": "batonkv-adapters"} in pod["volumes"]
        mount = {"name": "batonkv-adapters", "mountPath": "/adapters", "readOnly": True}
        assert mount in pod["containers"][0]["volumeMounts"]
        if component == "router":
            assert not flags["lora_modules"]
        else:
            assert list(flags["lora_modules"]) == ["1: a=/b/$(HOME) #c"]
            limits = [flags[name] for name in ("max_loras", "max_lora_rank", "speculative_tokens")]
            assert limits == [32, 64, 5]


def test_a_drafter_goes_to_the_nodes_that_may_decode():
    def configs(speculation, **values):
        objects = render({"model": {"name": "org/model"}, "speculation": speculation} | values)
        return [flags_of(pod_of(objects, r))["speculative_config"] for r in ("prefill", "decode")]

    small = {"model": '/a/$(HOME) "b" #c', "quantization": "int8"}
    assert configs(small | {"tokens": 3}) == [None, small | {"num_speculative_tokens": 3}]
    assert configs({"method": "mtp"}, rebalance=True) == [{"method": "mtp"}] * 2
    with pytest.raises(AssertionError, match=r"eagle3 needs speculation\.model"):
        configs({"method": "eagle3"})
    stages = {"pipelineParallelSize": 2}
    assert configs({"method": "mtp"}, prefill=stages) == [None, {"method": "mtp"}]
    with pytest.raises(AssertionError, match="pipelineParallelSize takes no drafter"):
        configs({"method": "mtp"}, decode=stages)


def test_each_model_has_a_folder_of_its_own():
    second = {"model": {"name": "org/b"}, "adapters": {"directory": "/adapters/b"}}
    values = {"model": {"name": "org/a"}, "adapters": {"directory": "/adapters/a"}}
    objects = render(values | {"models": [second, {"model": {"name": "org/c"}}]})
    pods = [
        o["spec"]["template"]["spec"] for (kind, _), o in objects.items() if kind == "Deployment"
    ]
    decoders = [flags_of(pod) for pod in pods if pod["containers"][0]["name"] == "decode"]
    folders = {each["model"]: each["lora_dir"] and str(each["lora_dir"]) for each in decoders}
    assert folders == {"org/a": "/adapters/a", "org/b": "/adapters/b", "org/c": None}
    told = {each["model"] for each in decoders if "--lora-dir=/adapters/b" in each["router_flags"]}
    assert told == {"org/b"}
