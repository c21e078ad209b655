"""Giving each of several models its flags."""

import shlex

import pytest

from batonkv.cli.flags import (
    EngineFlags,
    ModelFlags,
    NodeCounts,
    NodeFlags,
    ProcessFlags,
    RouterFlags,
)
from batonkv.cli.model_flags import for_each_model
from batonkv.cli.supervisor.models import plan_models
from batonkv.common.errors import StartupError

KINDS = NodeCounts, ModelFlags, ProcessFlags, EngineFlags, NodeFlags, RouterFlags


def groups(**values):
    return tuple(kind(**{k: v for k, v in values.items() if hasattr(kind, k)}) for kind in KINDS)


def test_a_models_own_flags_win_even_where_they_are_the_defaults():
    shared = {"dtype": "float32", "prefill": 1, "rebalance": True}
    own = """b --prefill 0 --no-rebalance --max_model_len=9 -tp 2 --hf-overrides '{"a": 1}'"""
    assert for_each_model(["a", "b"], [own], groups(**shared, served_model_name=["x", "y"])) == {
        "a": groups(**shared, served_model_name=["x"]),
        "b": groups(
            dtype="float32",
            served_model_name=["y"],
            max_model_len=9,
            tensor_parallel_size=2,
            hf_overrides={"a": 1},
        ),
    }


@pytest.mark.parametrize(
    ("models", "own", "shared", "cause"),
    [
        ("aa", [], {}, "a is given twice"),
        ("ab", ["b --served-model-name a"], {}, "two models have the name a"),
        ("ab", [], {"served_model_name": ["x"]}, "one name for each of the 2 models"),
        ("ab", [], {"revision": "v2"}, "--revision is for one model; say which"),
        ("ab", ["c --decode 2"], {}, "must start with one of a, b"),
        ("ab", [""], {}, "must start with one of a, b"),
        ("ab", ["b --api-key=hidden"], {}, "b: --api-key is the same for every model$"),
        ("ab", ["b --decode 0"], {}, "--model-flags b: .*--decode"),
        ("ab", ["b --nonsense"], {}, "--model-flags b: .*--nonsense"),
        ("ab", ["b --node-wait inf"], {}, "must be a finite number"),
        ("ab", ["b 'open"], {}, "--model-flags: No closing quotation"),
    ],
)
def test_a_line_that_could_mean_two_things_is_refused(models, own, shared, cause):
    with pytest.raises(StartupError, match=cause):
        for_each_model(list(models), own, groups(**shared))


def test_the_nodes_of_all_models_share_out_the_gpus_and_keep_their_disk_caches(
    tiny_model, tmp_path
):
    (other := tmp_path / "it's other").symlink_to(tiny_model)
    models = [str(tiny_model), str(other)]
    own = [shlex.join([models[1], "--decode=2", "-tp", "2"])]
    planned = plan_models(for_each_model(models, own, groups(disk_cache_dir=tmp_path)))
    lines = [dict(w.partition("=")[::2] for w in line) for each in planned for line in each.nodes]
    assert [(f.get("--node-index", "0"), f["--node-count"]) for f in lines] == [
        ("0", "5"),
        ("1", "5"),
        ("3", "5"),
    ]
    first, second, third = (f["--disk-cache-dir"] for f in lines)
    assert first == str(tmp_path) != second == third
    assert [shlex.split(each.router_flags)[0] for each in planned] == models

    with pytest.raises(StartupError, match="other: --max-model-len 9999 is past"):
        own = [shlex.join([models[1], "--max-model-len=9999"])]
        plan_models(for_each_model(models, own, groups()))


@pytest.mark.parametrize(
    ("flags", "drafting"),
    [
        ({"speculative_config": {"model": "small"}}, ["decode"]),
        ({"speculative_config": {"method": "mtp"}}, ["decode"]),
        ({"speculative_config": {"model": "small"}, "rebalance": True}, ["prefill", "decode"]),
        ({"speculative_config": {"method": "ngram"}}, ["prefill", "decode"]),
        ({"speculative_tokens": 3}, ["prefill", "decode"]),
    ],
)
def test_a_prefill_node_gets_a_drafters_weights_only_if_it_may_change_role(
    tiny_model, flags, drafting
):
    (planned,) = plan_models({str(tiny_model): groups(prefill=1, **flags)})
    roles = [role for role, *words in planned.nodes for w in words if w.startswith("--speculative")]
    assert roles == drafting


def test_a_node_gets_the_folder_of_a_cached_model_and_keeps_its_name(tiny_model, monkeypatch):
    monkeypatch.setattr("batonkv.checkpoint.hub.HubRepo.fetch", lambda *_: tiny_model)
    [planned] = plan_models(for_each_model(["some/name"], [], groups()))
    [line] = planned.nodes
    assert line[-1] == str(tiny_model) and "--served-model-name=some/name" in line
