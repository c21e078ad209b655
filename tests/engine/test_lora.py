"""LoRA adapters give peft's logits, and never each other's KV."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from batonkv.bench.architectures.tiny import save_tiny_checkpoint
from batonkv.checkpoint.adapter import Adapter, open_adapters
from batonkv.common.errors import StartupError
from batonkv.protocol.hashing import root_hash
from batonkv.scheduling.step import Chunk, SampleRequest, Scored, Scoring, Step
from support.adapters import peft_reference, save_adapter
from support.batch_run import BatchRun
from support.families import edited_copy, save_family
from support.models import ids, reference_logprobs
from support.nodes import assert_same_logits, generate, scored_request, small_engine, with_nodes

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

PROMPT = ids(40)
OWN_HEAD = {"modules_to_save": ["lm_head"]}
# Some parts of a stacked projection and not others, each with its own rank and scale.
UNEVEN = {
    "target_modules": ["q_proj", "v_proj", "up_proj"],
    "use_rslora": True,
    "rank_pattern": {"v_proj": 3},
    "alpha_pattern": {r"layers\.1\.mlp\.up_proj": 2},
}


@pytest.fixture(scope="module")
def folders(tiny_model, tmp_path_factory):
    return {
        "all": save_adapter(tiny_model, tmp_path_factory.mktemp("all")),
        "uneven": save_adapter(tiny_model, tmp_path_factory.mktemp("uneven"), 1, **UNEVEN),
    }


@pytest.fixture(scope="module")
def adapters(folders):
    return open_adapters(f"{name}={folder}" for name, folder in folders.items())


def reconfigured(folder, to, **changes):
    return edited_copy(folder, to, file="adapter_config.json", **changes)


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
def test_a_batch_of_base_model_and_two_adapters_matches_peft(
    tiny_model, folders, adapters, kernels
):
    run = BatchRun(small_engine(tiny_model, adapters, kernels=kernels))
    digests = [adapters["all"].digest, "", adapters["uneven"].digest, adapters["all"].digest]
    references = [peft_reference(folders["all"]), reference_logprobs]
    references += [peft_reference(folders["uneven"]), references[0]]
    answers = run(*(scored_request(PROMPT, 8, adapter=digest) for digest in digests))
    for tokens, reference in zip(answers, references, strict=True):
        assert_same_logits(tiny_model, PROMPT, tokens, reference)
    assert any({chunk.adapter for chunk in step.chunks} == set(digests) for step in run.steps)
    # Only the second request for an adapter finds the prompt's two full blocks.
    assert run.scheduler.cache.counts.prompt["local"] == 32


@pytest.mark.parametrize("family", ["gemma3", "mixtral"])
def test_adapters_work_on_other_families(tmp_path, family):
    model = save_family(tmp_path / "model", family)
    folder = save_adapter(model, tmp_path / "adapter", target_modules=["k_proj", "o_proj"])
    adapter = Adapter.open(folder)
    request = scored_request(PROMPT, adapter=adapter.digest)
    tokens = generate(small_engine(model, {"name": adapter}), request)
    assert_same_logits(model, PROMPT, tokens, peft_reference(folder))


@pytest.mark.parametrize(
    ("model_type", "tier"),
    [
        ("llama", "tuned"),
        ("gemma3_text", "tuned"),  # its head is its embedding
        ("gpt2", "general"),  # so is this one's, and its matrices are stored transposed
        ("gpt_neox", "general"),  # one matrix for queries, keys and values
        ("phi3", "general"),  # and one for gate and up
        ("phi", "general"),  # a head with a bias
        ("gemma2", "general"),  # logits that are capped after the head
    ],
)
def test_adapters_that_change_the_head_match_peft_in_a_mixed_batch_and_after_a_hand_off(
    tmp_path, model_type, tier
):
    save_tiny_checkpoint(model_type, model := tmp_path / "model")
    saved = save_adapter(model, tmp_path / "saved", **OWN_HEAD)
    low_rank = save_adapter(model, tmp_path / "term", 1, "auto", target_modules=["lm_head"])
    adapters = open_adapters([f"saved={saved}", f"low-rank={low_rank}"])
    engines = [small_engine(model, adapters) for _ in range(2)]
    assert engines[0].tier == tier
    digests = [adapters["saved"].digest, "", adapters["low-rank"].digest]
    references = [peft_reference(saved), reference_logprobs, peft_reference(low_rank)]
    requests = [scored_request(PROMPT, adapter=digest) for digest in digests]
    answers = (run := BatchRun(engines[0]))(*requests)
    assert any({c.adapter for c in step.chunks if c.draw} == set(digests) for step in run.steps)

    async def hand_off(prefill, decode):
        tokens = await decode.generate(requests[0], prefill)
        assert decode.prompt_tokens("fetched") == 39
        return tokens

    answers.append(with_nodes(engines, hand_off))
    for tokens, reference in zip(answers, [*references, references[0]], strict=True):
        assert_same_logits(model, PROMPT, tokens, reference)


def test_an_adapter_that_an_older_peft_pickled_is_served(tiny_model, folders, tmp_path):
    shutil.copy(folders["all"] / "adapter_config.json", tmp_path)
    tensors = load_file(folders["all"] / "adapter_model.safetensors")
    torch.save(tensors, tmp_path / "adapter_model.bin")
    adapter = Adapter.open(tmp_path)
    request = scored_request(PROMPT, adapter=adapter.digest)
    tokens = generate(small_engine(tiny_model, {"name": adapter}), request)
    assert_same_logits(tiny_model, PROMPT, tokens, peft_reference(folders["all"]))


def test_an_adapters_head_also_scores_prompts_and_drafts(tiny_model, tmp_path):
    adapter = Adapter.open(save_adapter(tiny_model, tmp_path, **OWN_HEAD))
    engine = small_engine(tiny_model, {"name": adapter})
    sampling = scored_request(PROMPT).sampling
    # Each chunk's last two tokens stand as drafts, and are the model's own choices.
    chunks, expected = [], []
    for index, digest in enumerate(["", adapter.digest, ""]):
        reference = peft_reference(tmp_path) if digest else reference_logprobs
        tokens = ids(6, index)
        for _ in range(3):
            tokens.append(int(reference(tiny_model, tokens, [0]).argmax()))
        draw, scoring = SampleRequest(sampling, 0, 0), Scoring(tokens[1:6], top=0)
        chunks.append(Chunk(index, 0, tokens[:-1], [index], draw, scoring, 2, digest))
        expected.append(reference(tiny_model, tokens[:1], tokens[1:])[range(8), tokens[1:]])
    results = engine.runner.launch(Step(chunks, num_tokens=24, num_drafts=6)).result().sampled
    scores = [[], [], []]
    for each in results:
        scores[each.sequence] += each.logprobs if isinstance(each, Scored) else [each.logprobs]
    ours = torch.tensor([[score.chosen for score in row] for row in scores])
    torch.testing.assert_close(ours, torch.stack(expected), rtol=0, atol=3e-4)


def test_only_nodes_that_have_an_adapter_compute_for_it(tiny_model, folders, adapters):
    first, second = (scored_request(ids(40, s), adapter=adapters["all"].digest) for s in (1, 2))

    async def scenario(prefill, decode, lacking):
        assert (await lacking.generate(first)).kind == "unable"
        answers = await decode.generate(first, prefill), await decode.generate(second, lacking)
        assert decode.prompt_tokens("fetched") == 39 and not lacking.prompt_tokens("computed")
        return answers

    engines = [small_engine(tiny_model, each) for each in (adapters, adapters, {})]
    for request, tokens in zip((first, second), with_nodes(engines, scenario), strict=True):
        assert_same_logits(tiny_model, request.prompt, tokens, peft_reference(folders["all"]))


def test_a_digest_follows_weights_and_scale_but_not_the_folder(tiny_model, folders, tmp_path):
    digest = Adapter.open(folders["all"]).digest
    moved = reconfigured(folders["all"], tmp_path / "a=b", base_model_name_or_path="elsewhere")
    assert open_adapters([f"other={moved}"])["other"].digest == digest
    assert Adapter.open(reconfigured(moved, tmp_path / "scaled", lora_alpha=9)).digest != digest
    assert Adapter.open(save_adapter(tiny_model, tmp_path / "retrained", 5)).digest != digest


def test_no_salt_can_pass_for_an_adapter():
    roots = [root_hash(), root_hash("", "ab"), root_hash("ab"), root_hash("ab", "ab")]
    assert len({*roots, root_hash("adapter:ab salt:")}) == 5


@pytest.mark.parametrize(
    "option",
    [
        {"peft_type": "IA3"},
        {"use_dora": True},
        {"bias": "all"},
        {"lora_bias": True},
        {"init_lora_weights": "pissa"},
        {"layer_replication": [[0, 2], [1, 2]]},
        {"alora_invocation_tokens": [5]},
        {"an_option_of_next_year": 1},
        {"lora_alpha": None},
    ],
    ids=lambda option: next(iter(option)),
)
def test_an_option_that_is_not_implemented_is_refused_by_name(folders, tmp_path, option):
    with pytest.raises(StartupError, match=next(iter(option))):
        Adapter.open(reconfigured(folders["all"], tmp_path, **option))


def test_tensors_that_fit_no_projection_are_refused_by_name(tiny_model, folders, tmp_path):
    for folder, named in [
        (save_adapter(tiny_model, tmp_path / "in", target_modules=["embed_tokens"]), "embed_"),
        (save_adapter(tiny_model, tmp_path / "whole", modules_to_save=["embed_tokens"]), "embed_"),
        (save_adapter(tiny_model, tmp_path / "norm", modules_to_save=["norm"]), "norm"),
        (reconfigured(folders["all"], tmp_path / "rank", r=5), r"rank/.*q_proj\.lora_A.*shape"),
    ]:
        with pytest.raises(StartupError, match=named):
            small_engine(tiny_model, {"name": Adapter.open(folder)})


def test_a_head_that_is_tied_to_a_saved_embedding_is_refused(tmp_path):
    model = save_family(tmp_path / "model", "llama3")
    folder = save_adapter(model, tmp_path / "adapter", ensure_weight_tying=True, **OWN_HEAD)
    with pytest.raises(StartupError, match="embed_tokens"):
        small_engine(model, {"name": Adapter.open(folder)})


def test_a_product_whose_rows_are_not_the_steps_tokens_takes_no_adapter(tmp_path, monkeypatch):
    def twice(mlp, x):
        return mlp.fc2(mlp.activation_fn(mlp.fc1(torch.cat([x, -x])))).mean(0, keepdim=True)

    monkeypatch.setattr("transformers.models.phi.modeling_phi.PhiMLP.forward", twice)
    save_tiny_checkpoint("phi", model := tmp_path / "model")
    folder = save_adapter(model, tmp_path / "adapter", target_modules=["q_proj", "fc1"])
    with pytest.raises(StartupError, match=r"does not use: .*fc1"):
        small_engine(model, {"name": Adapter.open(folder)})


def test_bad_lora_modules_are_named(folders, tmp_path):
    good = f"sql={folders['all']}"
    shutil.copy(folders["all"] / "adapter_config.json", tmp_path)
    for modules, named in [
        (["sql"], "NAME=PATH"),
        ([good, good], "sql is used twice"),
        ([f"base={folders['all']}"], "base is used twice"),
        ([f"sql={tmp_path / 'absent'}"], "sql: .*absent does not exist"),
        ([f"sql={folders['all'].parent}"], "adapter_config.json"),
        ([f"sql={tmp_path}"], "adapter_model.safetensors"),
    ]:
        with pytest.raises(StartupError, match=named):
            open_adapters(modules, taken=["base"])
