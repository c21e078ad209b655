"""Drafters on nodes with whole experts and replicas. The ranks are threads."""

from dataclasses import replace

import pytest
import torch

from batonkv.checkpoint.parallelism import Parallelism
from batonkv.common.errors import StartupError
from batonkv.protocol.generation import Request, Sampling
from support.drafters import save_eagle3, save_with_mtp
from support.lineages import save_lineage
from support.models import assert_greedy, ids
from support.parallel import SplitNode

EXPERTS, REPLICAS = Parallelism(tensor=2, experts=True), Parallelism(data=2, experts=True)
BOTH = replace(EXPERTS, data=2)


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.real)


def record(owner, method, keep):
    """A list that gets `keep(argument, result)` at each call."""
    kept, real = [], getattr(owner, method)

    def recorded(argument):
        kept.append(keep(argument, result := real(argument)))
        return result

    setattr(owner, method, recorded)
    return kept


def generate(split, model):
    """Each replica's prompt, and its whole text. No replica sits a round out before its end."""
    working = [
        record(each, "launch", lambda step, _: bool(step.chunks)) for each in split.executors
    ]
    prompts = [ids(20 + 90 * replica, replica) for replica in range(split.node.data)]
    sampling = Sampling(max_tokens=16, seed=0, temperature=0)
    outputs = split.generate(*([Request(prompt=each, sampling=sampling)] for each in prompts))
    assert all(rounds == sorted(rounds, reverse=True) for rounds in working)
    for prompt, tokens in zip(prompts, outputs, strict=True):
        assert_greedy(model, prompt, output := [token.id for token in tokens[0, 0]])
        yield prompt, prompt + output


@pytest.mark.parametrize(
    ("kind", "node"),
    [("mtp", REPLICAS), slow("mtp", EXPERTS), slow("mtp", BOTH), slow("eagle3", BOTH)],
    ids=str,
)
def test_each_replica_has_a_whole_head(tmp_path, monkeypatch, kind, node):
    if kind == "mtp":
        plain = save_with_mtp(tmp_path, "deepseek_v3")
    else:
        model = save_lineage(tmp_path / "model", "deepseek_v3", num_hidden_layers=4)
        plain = save_eagle3(tmp_path, "eagle_config", model)
    split = SplitNode(plain.model, node, monkeypatch, speculative_config=plain.config)
    heads = [split.engines[node.sampler(i)].runner._proposer._drafter for i in range(node.data)]
    logits = [record(head, "logits", lambda _, result: result.clone()) for head in heads]
    for (prompt, text), ours in zip(generate(split, plain.model), logits, strict=True):
        # Drafts begin after one or two tokens, as the steps overlap.
        theirs = torch.cat([plain.drafts(text[: len(prompt) + n], 1, 0) for n in (1, 2)])
        assert (theirs - ours[0]).abs().amax(1).min() < 2e-3


@pytest.mark.real
def test_each_replica_has_a_small_model(tmp_path, monkeypatch):
    model = save_lineage(tmp_path, "deepseek_v3")
    split = SplitNode(model, BOTH, monkeypatch, speculative_config={"model": str(model)})
    assert len(list(generate(split, model))) == 2
    assert all(each.drafter.accepted == each.drafter.drafted > 0 for each in split.schedulers)


def test_stages_take_no_drafter_with_weights(tiny_model, monkeypatch):
    stages, config = Parallelism(pipeline=2), {"model": str(tiny_model)}
    with pytest.raises(StartupError, match="parallel-size 2, only n-grams can draft"):
        SplitNode(tiny_model, stages, monkeypatch, speculative_config=config)
