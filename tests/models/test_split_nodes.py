"""Stages, whole experts and replicas, against transformers. The ranks are threads."""

import pytest
import torch

from batonkv.checkpoint.adapter import open_adapters
from batonkv.checkpoint.parallelism import Parallelism
from batonkv.common.errors import StartupError
from batonkv.protocol.generation import Request, Sampling
from support.adapters import peft_reference, save_adapter
from support.families import FAMILIES, save_family
from support.hybrids import HYBRIDS, save_hybrid
from support.lineages import save_lineage
from support.models import assert_greedy, assert_sampled, ids, save_tiny_model
from support.nodes import assert_same_logits, scored_request, small_engine
from support.parallel import SplitNode

STAGES, BOTH = Parallelism(pipeline=2), Parallelism(tensor=2, pipeline=2)
EXPERTS, REPLICAS = Parallelism(tensor=2, experts=True), Parallelism(data=2, experts=True)


def saved(folder, name, **overrides):
    save = save_family if name in FAMILIES else save_hybrid if name in HYBRIDS else save_lineage
    return save(folder, name, **overrides)


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.real)


@pytest.mark.parametrize(
    ("name", "node"),
    [
        ("llama3", BOTH),  # its head is its embedding
        ("gemma3", STAGES),
        ("glm_moe_dsa", STAGES),
        ("gpt_oss", EXPERTS),
        ("deepseek_v3", Parallelism(data=3, experts=True)),  # of 8 experts
        ("nemotron_h", Parallelism(pipeline=3, data=2, experts=True)),
        slow("qwen3-moe", Parallelism(tensor=2, pipeline=2, data=2, experts=True)),
        slow("granite", STAGES),
        *(slow(name, STAGES) for name in ("gemma4", "gpt_oss", "minimax_m2", "deepseek_v32")),
        *(slow(name, REPLICAS) for name in ("gemma4", "gpt_oss", "glm4_moe", "deepseek_v32")),
        *(slow(name, EXPERTS) for name in ("gemma4", "minimax_m2", "mixtral", "qwen3_next")),
        slow("qwen3_5_moe_text", Parallelism(tensor=2, pipeline=3, experts=True)),
    ],
    ids=str,
)
def test_any_shape_gives_the_whole_models_logits_and_fingerprint(tmp_path, monkeypatch, name, node):
    # More ranks than one layer has heads would give other pages, and so another fingerprint.
    heads = {"num_global_key_value_heads": node.tensor} if name == "gemma4" else {}
    model = saved(tmp_path, name, **heads)
    split, whole = SplitNode(model, node, monkeypatch), small_engine(model)
    # The replicas' steps differ in size, and the last is soon idle.
    prompts = [[ids(70 - 30 * i + n, seed=n) for n in range(3 - i)] for i in range(node.data)]
    for _ in "computed", "cached":  # an idle step must have stored nothing
        outputs = split.generate(*([*map(scored_request, own)] for own in prompts))
        for own, tokens in zip(prompts, outputs, strict=True):
            for index, prompt in enumerate(own):
                assert_same_logits(model, prompt, tokens[index, 0])
    assert split.schedulers[0].cache.counts.prompt["local"] > 0
    assert bool(split.executors[-1].steps["idle"]) == (node.data > 1)
    for engine in split.engines:
        assert engine.fingerprint == whole.fingerprint and not engine.fell_back
        assert engine.runner._model.weight_bytes < whole.runner._model.weight_bytes


def test_stages_hold_a_share_of_the_kv_and_keep_each_way_of_sampling(tmp_path, monkeypatch):
    model = save_tiny_model(tmp_path / "model", num_hidden_layers=5)
    folder = save_adapter(model, tmp_path / "adapter", modules_to_save=["lm_head"])
    adapters = open_adapters([f"tuned={folder}"], ["model"], None)
    node, small = Parallelism(pipeline=3, layers=(1, 3, 1)), {"num_blocks": 8}
    split = SplitNode(model, node, monkeypatch, adapters, speculative_tokens=3, **small)
    assert [engine.pool.shape[2] for engine in split.engines] == [1, 3, 1]

    def request(seed, **sampling):
        return Request(prompt=ids(40, seed), sampling=Sampling(max_tokens=30, seed=7, **sampling))

    requests = [
        request(0, n=2),
        request(1, temperature=0),
        scored_request(ids(40, 2), adapter=adapters["tuned"].digest),
        request(3, repetition_penalty=1.3, frequency_penalty=0.4, prompt_logprobs=0),
        request(4, logit_bias={10: 50, 11: 50}, temperature=0),
        request(5, n=2, beam_search=True),
    ]
    (ours,) = split.generate(requests)
    (alone,) = SplitNode(model, Parallelism(), monkeypatch, adapters).generate(requests)
    tokens = {key: [token.id for token in each] for key, each in ours.items()}
    assert tokens == {key: [token.id for token in each] for key, each in alone.items()}
    assert_sampled(model, ids(40, 0), tokens[0, 1], seed=7, choice=1)
    assert_greedy(model, ids(40, 1), tokens[1, 0])
    assert_same_logits(model, ids(40, 2), ours[2, 0], peft_reference(folder))
    scores = [[each.chosen for each in run[3, 0][0].prompt_logprobs] for run in (ours, alone)]
    assert len(scores[0]) == 39 and scores[0] == pytest.approx(scores[1], abs=1e-4)
    assert split.schedulers[0].preemptions and split.schedulers[0].drafter.accepted


@pytest.mark.real
@pytest.mark.parametrize("kernels", ["cpu", "reference"])
def test_rounded_weights_and_narrow_kv_split_alike(tmp_path, monkeypatch, kernels):
    model, request = save_family(tmp_path, "qwen3-moe", moe_intermediate_size=64), ids(50)
    narrow = {"dtype": "bfloat16", "quantization": "int8", "kv_cache_dtype": "fp8"}

    def first_scores(node):
        split = SplitNode(model, node, monkeypatch, kernels=kernels, **narrow)
        tokens = split.generate([scored_request(request, 1)], *[[]] * (node.data - 1))[0][0, 0]
        return torch.tensor([score for _, score in sorted(tokens[0].logprobs.top)])

    ours = first_scores(Parallelism(pipeline=2, data=2, experts=True))
    assert (ours - first_scores(Parallelism())).abs().mean() < 0.1


@pytest.mark.parametrize(
    ("name", "said"), [("gemma4_small", "at most 1$"), ("phi", "needs a model of the tuned tier")]
)
def test_a_model_that_has_no_stages_says_so(tmp_path, monkeypatch, name, said):
    model = save_tiny_model(tmp_path, name) if name == "phi" else saved(tmp_path, name)
    with pytest.raises(StartupError, match=said):
        SplitNode(model, STAGES, monkeypatch)
