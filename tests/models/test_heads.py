"""Each kind of head gives the logits of a plain implementation, at every depth of every step."""

import json
from dataclasses import replace

import pytest
import torch

from batonkv.cache.drafted import DraftCache
from batonkv.checkpoint.checkpoint import Checkpoint
from batonkv.common.errors import StartupError
from batonkv.engine.engine import load_engine
from batonkv.engine.settings import EngineSettings
from batonkv.protocol.generation import Request, Sampling
from support.batch_run import BatchRun
from support.drafters import EAGLE3_FORMS, save_eagle3, save_with_mtp
from support.lineages import on_ranks, save_lineage
from support.models import TINY_VOCAB, assert_greedy, ids, save_tiny_model
from support.nodes import small_engine
from support.quantised import by_transformers

BIAS = {10: 50.0, 11: 50.0}  # so that about half of a random head's drafts are right


def seldom(*cases):
    return [pytest.param(case, marks=pytest.mark.real) for case in cases]


MTP_FAMILIES = [
    *("deepseek_v3", "glm4_moe", "qwen3_5_text"),
    *seldom("deepseek_v32", "glm_moe_dsa", "qwen3_5_moe_text", "qwen3_next"),
]


class Watched:
    """An engine with that head, whose logits are kept."""

    def __init__(self, plain, **settings):
        self.plain, self.logits = plain, []
        config = plain.config | {"num_speculative_tokens": 3}
        self.engine = small_engine(plain.model, speculative_config=config, **settings)
        head = self.engine.runner._proposer._drafter
        head.logits = lambda states, real=head.logits: self._kept(real(states))

    def _kept(self, logits):
        self.logits.append(logits.clone())
        return logits

    def check(self, run, prompt, skipped=0, tokens=12):
        run.steps.clear()
        self.logits.clear()
        sampling = Sampling(max_tokens=tokens, seed=0, temperature=0, logit_bias=BIAS)
        (output,) = run(Request(prompt=prompt, sampling=sampling))
        whole = prompt + [token.id for token in output]
        bias = torch.tensor([BIAS.get(token, 0.0) for token in range(TINY_VOCAB)])
        rounds = [step.chunks[0] for step in run.steps if step.num_drafts]
        theirs = [self.plain.drafts(whole[: c.start + 1], c.drafts, bias, skipped) for c in rounds]
        assert max(map(len, theirs)) == 3
        torch.testing.assert_close(torch.cat(self.logits), torch.cat(theirs), rtol=0, atol=2e-3)
        return whole[len(prompt) :]


def assert_wired(plain, **settings):
    watched = Watched(plain, **settings)
    output = watched.check(run := BatchRun(watched.engine), prompt := ids(45), tokens=16)
    assert 0 < run.scheduler.drafter.accepted < run.scheduler.drafter.drafted
    without = BatchRun(watched.engine, drafter="ngram", speculative_tokens=0)
    sampling = Sampling(max_tokens=16, seed=0, temperature=0, logit_bias=BIAS)
    assert [token.id for token in without(Request(prompt=prompt, sampling=sampling))[0]] == output


def logits_of(plain, **settings):
    watched = Watched(plain, **settings)
    sampling = Sampling(max_tokens=8, seed=0, temperature=0, logit_bias=BIAS)
    BatchRun(watched.engine, overlap=False)(Request(prompt=ids(20), sampling=sampling))
    return torch.cat(watched.logits)


@pytest.fixture(scope="module")
def deep_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=8)


@pytest.mark.parametrize("form", EAGLE3_FORMS)
def test_eagle3(tmp_path, deep_model, form):
    kernels = "reference" if form == "speculators" else "auto"
    assert_wired(save_eagle3(tmp_path, form, deep_model), kernels=kernels)


@pytest.mark.parametrize("lineage", seldom("gpt_oss", "gemma4", "deepseek_v3"))
def test_eagle3_on_other_lineages(tmp_path, lineage):
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    layers = {"num_hidden_layers": 4} if lineage == "deepseek_v3" else layers
    model = save_lineage(tmp_path / "model", lineage, **layers)
    assert_wired(save_eagle3(tmp_path, "eagle_config", model))


@pytest.mark.parametrize("family", MTP_FAMILIES)
def test_a_multi_token_head(tmp_path, family):
    assert_wired(save_with_mtp(tmp_path, family))


@pytest.mark.real
def test_a_multi_token_head_in_fp8_blocks(tmp_path):
    """As DeepSeek publishes it: all but the product before the block."""
    plain = save_with_mtp(tmp_path, "deepseek_v3")
    layers = {"modules": r".*layers\..*_proj(_with_mqa)?$", "skipped": ["eh_proj"]}
    stored, twin = by_transformers(plain.model, tmp_path, **layers, weight_block_size=(8, 16))
    ours, theirs = (logits_of(replace(plain, model=m), kernels="reference") for m in (stored, twin))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-3)


@pytest.mark.parametrize("kind", seldom("speculators_qwen3", "deepseek_v32"))
def test_ranks_share_a_head(tmp_path, deep_model, kind):
    is_eagle3 = kind in EAGLE3_FORMS
    plain = save_eagle3(tmp_path, kind, deep_model) if is_eagle3 else save_with_mtp(tmp_path, kind)
    whole = logits_of(plain)
    for logits in on_ranks(2, lambda shard: logits_of(plain, shard=shard)):
        torch.testing.assert_close(logits, whole, rtol=0, atol=2e-3)


def test_a_head_reuses_its_prefix_and_does_without_one_that_is_gone(tmp_path, deep_model):
    watched = Watched(save_eagle3(tmp_path, "authors", deep_model))
    watched.check(run := BatchRun(watched.engine), ids(45))
    watched.check(run, ids(40) + ids(9, seed=1))
    run.scheduler.drafter.own = DraftCache(64, 16, reuses_prefixes=True)
    watched.check(run, ids(40) + ids(9, seed=2), skipped=32)
    assert run.scheduler.cache.counts.prompt["local"] == 64


def test_a_head_leaves_the_fingerprint_alone(tmp_path):
    plain = save_with_mtp(tmp_path, "glm4_moe")
    config = plain.config | {"quantization": "int8"}
    drafting = small_engine(plain.model, speculative_config=config)
    assert drafting.fingerprint == small_engine(plain.model).fingerprint
    request = Request(prompt=ids(20), sampling=Sampling(max_tokens=9, seed=0, temperature=0))
    (tokens,) = (run := BatchRun(drafting))(request)
    assert_greedy(plain.model, ids(20), [token.id for token in tokens])
    assert run.scheduler.drafter.drafted


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"hidden_size": 32}, "for a model whose hidden_size is 32, not 64"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 2, 8]}, r"layers \[1, 2, 8\], but .* has 8"),
        ({"eagle_aux_hidden_state_layer_ids": "low"}, "config.json: Expected `array`"),
        ({"speculators_model_type": "dflash"}, "only eagle3"),
        ({"draft_vocab_size": 5}, "d2t has shape"),
        ({"num_hidden_layers": 2}, "has one layer"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(tmp_path, deep_model, change, said):
    plain = save_eagle3(tmp_path, "authors", deep_model)
    path = tmp_path / "head/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(StartupError, match=f"--speculative-config: .*{said}"):
        small_engine(deep_model, speculative_config=plain.config)


def test_a_checkpoint_without_a_multi_token_head_is_refused(tmp_path, deep_model):
    settings = EngineSettings(speculative_config={"method": "mtp"}, threads=1, num_blocks=8)
    with pytest.raises(StartupError, match="no multi-token head for LlamaForCausalLM"):
        load_engine(Checkpoint.open(deep_model), settings)
    with pytest.raises(StartupError, match=r"lacks model\.layers\.2\.hnorm"):
        load_engine(Checkpoint.open(save_lineage(tmp_path / "a", "glm4_moe")), settings)
    kimi = save_lineage(tmp_path / "b", "deepseek_v3", num_nextn_predict_layers=0)
    with pytest.raises(StartupError, match="num_nextn_predict_layers is 0"):
        load_engine(Checkpoint.open(kimi), settings)
