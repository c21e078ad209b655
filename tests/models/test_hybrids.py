"""Models with recurrent layers, against transformers."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import current_thread

import pytest
import torch
from safetensors.torch import load_file, save_file

from batonkv.checkpoint.adapter import Adapter
from batonkv.checkpoint.checkpoint import Checkpoint
from batonkv.checkpoint.parallelism import Parallelism
from batonkv.common.errors import StartupError
from batonkv.engine.execution import ranks as collectives
from batonkv.kernels.choice import choose_backend
from batonkv.kernels.scattered import scattered_batch
from batonkv.layers.loader import Target
from batonkv.models.registry import blueprint_of, tuned_config
from batonkv.protocol.generation import Request, Sampling
from support.adapters import peft_reference, save_adapter
from support.batch_run import BatchRun
from support.families import edited_copy
from support.hybrids import HYBRIDS, save_hybrid
from support.models import ids, reference_logprobs, reference_model
from support.nodes import (
    assert_same_logits,
    assert_same_scores,
    scored_request,
    small_engine,
    with_nodes,
)
from support.quantised import modelopt_nvfp4, quantised_pair
from support.ranks import CPU, Threads

PROMPT = ids(45)
ONLY_QWEN = pytest.mark.parametrize("model", ["qwen3_5_text"], indirect=True)


@pytest.fixture(scope="module", params=HYBRIDS)
def model(request, tmp_path_factory):
    return save_hybrid(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module")
def engine(model):
    return small_engine(model, speculative_tokens=3)


def answer(engine, request=None):
    return BatchRun(engine)(request or scored_request(PROMPT))[0]


def test_logits_match_in_chunks_in_mixed_batches_and_after_preemption(model, engine):
    run = BatchRun(engine, overlap=False, num_blocks=14, speculative_tokens=0)
    prompts = [ids(70) + ids(9 * seed, seed) for seed in range(1, 5)] + [ids(2, seed=9)]
    requests = [scored_request(prompt, 50) for prompt in prompts]
    for prompt, tokens in zip(prompts, run(*requests), strict=True):
        assert_same_logits(model, prompt, tokens)
    assert run.scheduler.preemptions and run.scheduler.cache.counts.prompt["local"]


def test_logits_match_through_a_hand_off_in_captured_steps(model, engine, caplog):
    async def scenario(prefill, decode):
        assert_same_logits(model, PROMPT, await decode.generate(scored_request(PROMPT), prefill))
        assert decode.prompt_tokens("fetched") == 32

    with_nodes([first := small_engine(model), engine], scenario)
    assert not first.fell_back and "one kernel at a time" not in caplog.text


def test_logits_match_on_the_reference_kernels(model):
    assert_same_logits(model, PROMPT, answer(small_engine(model, kernels="reference")))


def test_beams_and_wrong_drafts_leave_no_trace_in_another_state(model, engine):
    beams = Sampling(max_tokens=12, seed=1, n=3, logprobs=0, beam_search=True)
    few = dict.fromkeys([7, 8], 30.0)  # so that guesses are often right, and often wrong
    drafted = Sampling(max_tokens=80, seed=0, logprobs=0, logit_bias=few)
    run = BatchRun(engine)
    for tokens in run(*(Request(prompt=PROMPT, sampling=each) for each in (beams, drafted))):
        assert_same_scores(model, PROMPT, tokens)
    assert 0 < run.scheduler.drafter.accepted < run.scheduler.drafter.drafted


def test_two_ranks_match(model, monkeypatch):
    monkeypatch.setattr(collectives, "distributed", Threads(2))
    blueprint = blueprint_of(Checkpoint.open(model))
    batch, blocks = scattered_batch([(45, 45)])
    slots = {"state_reads": batch.slots[:1] * 0 - 1, "state_writes": batch.slots * 0 - 1}
    batch = replace(batch, token_ids=batch.slots.new_tensor(PROMPT), **slots)
    batch.state_writes[-1] = 0

    def own_view(layer):
        if hasattr(layer, "shapes"):
            return tuple(torch.zeros(1, 1, *shape) for shape in layer.shapes)
        return layer and torch.zeros(blocks, 1, 2, 16, layer.dim)

    def run(rank):
        current_thread().rank, shard = rank, collectives.RankShard(rank, 2, device=CPU)
        built = blueprint.build(Target(choose_backend("auto", CPU, 1), torch.float32, 64, shard))
        built.layer_views = lambda *_: [(own_view(c), batch) for c in built.config.layer_caches()]
        return built.logits(built.forward(batch, None)).log_softmax(-1)

    with ThreadPoolExecutor(2) as threads:
        for ours in threads.map(run, range(2)):
            theirs = reference_logprobs(model, PROMPT[:1], [*PROMPT[1:], 0])
            torch.testing.assert_close(ours, theirs, rtol=0, atol=3e-4)
    with pytest.raises(StartupError, match="cannot split the 2 key heads"):
        blueprint.check_ranks(Parallelism(4))


def test_the_config_counts_the_matrices_that_transformers_has(model):
    named = reference_model(model).named_parameters()
    matrices = [p.numel() for name, p in named if p.dim() > 1 and "conv1d" not in name]
    assert tuned_config(Checkpoint.open(model)).matrix_parameters() == sum(matrices)


def test_transformers_own_names_load_too_and_a_head_that_drafts_is_skipped(model, tmp_path):
    """`save_pretrained` writes the other spelling: `backbone`, and each expert by itself."""
    shutil.copytree(model, tmp_path, dirs_exist_ok=True)
    tensors = {name: each.clone() for name, each in reference_model(model).state_dict().items()}
    save_file(tensors | {"mtp.fc.weight": torch.ones(4, 4)}, tmp_path / "model.safetensors")
    assert tensors.keys() != load_file(model / "model.safetensors").keys()
    assert_same_logits(model, PROMPT, answer(small_engine(tmp_path)))


@ONLY_QWEN
def test_an_adapter_reaches_the_recurrent_layers_and_the_gates(model, tmp_path):
    adapter = Adapter.open(folder := save_adapter(model, tmp_path))
    engine = small_engine(model, {"name": adapter})
    tokens = answer(engine, scored_request(PROMPT, adapter=adapter.digest))
    assert_same_logits(model, PROMPT, tokens, peft_reference(folder))


@pytest.mark.parametrize("model", ["nemotron_h"], indirect=True)
def test_an_adapter_need_not_call_the_layers_what_the_checkpoint_does(model, tmp_path):
    folder = save_adapter(model, tmp_path, target_modules=["in_proj", "q_proj", "o_proj"])
    adapter = Adapter.open(folder)
    tokens = answer(
        small_engine(model, {"name": adapter}), scored_request(PROMPT, adapter=adapter.digest)
    )
    assert_same_logits(model, PROMPT, tokens, peft_reference(folder))


@ONLY_QWEN
@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"linear_num_value_heads": 3}, "must be a multiple of its key heads"),
        ({"linear_key_head_dim": 0}, "key_dim"),
        ({"layer_types": ["linear_attention"] * 3}, "at least one layer must attend"),
    ],
)
def test_a_config_that_cannot_run_says_why(model, tmp_path, changes, problem):
    with pytest.raises(ValueError, match=problem):
        tuned_config(Checkpoint.open(edited_copy(model, tmp_path, **changes)))


@pytest.mark.parametrize("model", ["nemotron_h"], indirect=True)
def test_a_refusal_names_the_setting_that_is_not_tuned(model, tmp_path):
    with pytest.raises(StartupError, match=r"cannot be served: .* time_step_limit is not tuned"):
        blueprint_of(Checkpoint.open(edited_copy(model, tmp_path, time_step_limit=[0.0, 5.0])))


@pytest.mark.parametrize("model", ["qwen3_5_moe_text", "nemotron_h"], indirect=True)
def test_published_quantised_forms_match_and_are_captured(model, tmp_path, caplog):
    """Qwen's is FP8 by blocks, but for the rates. Nemotron's is ModelOpt's NVFP4."""
    if "qwen" in model.name:
        write, config = fp8_by_blocks, {"quant_method": "fp8", "weight_block_size": [16, 16]}
    else:
        write, config = modelopt_nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    stored, twin = quantised_pair(model, tmp_path, write, config, r".*_proj(_qkv|_z)?$")
    assert_same_logits(twin, PROMPT, answer(small_engine(stored)))
    assert "not captured" not in caplog.text


def fp8_by_blocks(module, weight):
    blocks = weight.unflatten(1, (-1, 16)).unflatten(0, (-1, 16))
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    codes = (blocks / scales).to(torch.float8_e4m3fn)
    tensors = {"weight": codes.view_as(weight), "weight_scale_inv": scales[:, 0, :, 0]}
    return tensors, (codes.float() * scales).view_as(weight)


@ONLY_QWEN
def test_sixteen_bits_and_fp8_kv_leave_the_state_in_float32(model):
    engine = small_engine(model, dtype="bfloat16", kv_cache_dtype="fp8")
    assert_same_scores(model, PROMPT, answer(engine), tolerance=0.3)
    assert not engine.fell_back


@pytest.mark.real
def test_a_plan_needs_no_torch(model):
    hidden = "import sys; sys.modules['torch'] = None; from batonkv.cli.main import main; main()"
    printed = subprocess.check_output([sys.executable, "-c", hidden, "plan", model], text=True)
    assert "Cache groups" in printed and "state" in printed


@ONLY_QWEN
def test_rounding_leaves_the_rates_of_forgetting_alone(model):
    blueprint = blueprint_of(Checkpoint.open(model), quantization="int4")
    backend = choose_backend("reference", CPU, 1)
    built = blueprint.build(Target(backend, torch.float32, 64, rounding="int4"))
    plain = {p.parts[0].name for p in built.projections if torch.is_tensor(p.matrix.weight)}
    assert plain == {f"model.layers.{index}.linear_attn.in_proj_b" for index in (0, 2)}
