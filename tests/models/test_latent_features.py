"""Latent attention and its indexer, together with the features that also touch the cache."""

import functools

import pytest
import torch
from safetensors.torch import load_file

from batonkv.engine import LLM, LoRARequest, SamplingParams
from batonkv.kernels.quantized import quantize
from batonkv.protocol.generation import Request, Sampling
from support.adapters import peft_reference, save_adapter
from support.batch_run import BatchRun
from support.fleet import cached_tokens, eventually, fleet, token_ids
from support.fp8_kv import assert_rounded_alike
from support.lineages import save_lineage
from support.models import assert_greedy, ids, reference_logprobs
from support.nodes import assert_same_logits, assert_same_scores, scored_request, small_engine
from support.quantised import rewritten

PROMPT = ids(45)  # two chunks, and twice the indexer's top k


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda name: save_lineage(tmp_path_factory.mktemp(name), name))


def test_beams_and_wrong_drafts_leave_no_trace_in_latents_or_index_keys(saved):
    model, few = saved("glm_moe_dsa"), dict.fromkeys([7, 8], 30.0)  # so some guesses are right
    beams = Sampling(max_tokens=12, seed=1, n=3, logprobs=0, beam_search=True)
    drafted = Sampling(max_tokens=40, seed=0, logprobs=0, logit_bias=few)
    run = BatchRun(small_engine(model, speculative_tokens=3))
    for tokens in run(*(Request(prompt=PROMPT, sampling=each) for each in (beams, drafted))):
        assert_same_scores(model, PROMPT, tokens)
    assert 0 < run.scheduler.drafter.accepted < run.scheduler.drafter.drafted


@pytest.mark.parametrize("chunk", [32, 160], ids=["absorbed", "expanded"])
def test_fp8_kv_rounds_a_latent_before_its_gains(saved, chunk):
    model, prompt = saved("deepseek_v3"), ids(150)
    engine = small_engine(model, kv_cache_dtype="fp8", max_num_batched_tokens=chunk)
    assert engine.pool.element_size() == 1 and not engine.fell_back
    [tokens] = BatchRun(engine)(scored_request(prompt))
    tensors = load_file(model / "model.safetensors")
    scales = [(tensors[f"model.layers.{i}.self_attn.kv_a_layernorm.weight"], 1) for i in range(2)]
    scores = [dict(token.logprobs.top) for token in tokens]
    assert_rounded_alike(model, prompt, [token.id for token in tokens], scores, scales)


def test_quantization_rounds_all_but_what_is_absorbed_or_chooses(saved, tmp_path):
    def round_matrices(tensors):
        kept = "kv_b_proj", "weights_proj", "gate"
        for name, tensor in tensors.items():
            if tensor.ndim == 2 and ".layers." in name and name.split(".")[-2] not in kept:
                tensors[name] = quantize(tensor, "fp8", torch.float32).dequantize()

    twin = rewritten(saved("deepseek_v32"), tmp_path / "twin", round_matrices)
    engine = small_engine(saved("deepseek_v32"), quantization="fp8")
    assert_same_logits(twin, PROMPT, *BatchRun(engine)(scored_request(PROMPT)))


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.real)])
def test_an_adapter_on_demand_also_steers_the_indexer(saved, tmp_path, ranks):
    model, targets = saved("glm_moe_dsa"), ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]
    folder = save_adapter(model, tmp_path, target_modules=targets)
    small = {"dtype": "float32", "threads": 1, "num_blocks": 16, "max_model_len": 64}
    llm = LLM(model, enable_lora=True, max_num_seqs=2, tensor_parallel_size=ranks, **small)
    greedy = SamplingParams(max_tokens=4, temperature=0, logprobs=0, ignore_eos=True)
    choices = [LoRARequest("tuned", 1, folder), None]
    results = llm.generate([PROMPT] * 2, greedy, lora_request=choices, use_tqdm=False)
    for reference, result in zip(
        [peft_reference(folder), reference_logprobs], results, strict=True
    ):
        tokens, scores = result.outputs[0].token_ids, result.outputs[0].logprobs
        ours = [each[token].logprob for token, each in zip(tokens, scores, strict=True)]
        assert ours == pytest.approx(reference(model, PROMPT, tokens).amax(-1).tolist(), abs=3e-4)


@pytest.mark.real
def test_the_host_and_the_disk_keep_latents_and_index_keys(saved, tmp_path):
    model, first, second = saved("glm_moe_dsa"), ids(170), ids(170, seed=1)
    flags = "--num-blocks=12", f"--disk-cache-dir={tmp_path}", "--disk-cache-gib=0.1"

    def reused(front, prompt):
        assert_greedy(model, prompt, token_ids(reply := front.complete(prompt)))
        return cached_tokens(reply)

    with fleet(model, ("decode", *flags, "--host-cache-gib=0.001", "-tp=2")) as (front, node):
        assert [reused(front, each) for each in (first, second, first)] == [0, 0, 160]
        eventually(lambda: node.metric("batonkv_disk_cache_blocks") >= 20)
        node.process.terminate()
        assert node.process.wait() == 0
    with fleet(model, ("decode", *flags, "-tp=2")) as (front, _):
        assert reused(front, second) == 160
