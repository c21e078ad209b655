"""Latent attention's lineages as they are published. test_deployed_lineages has their maths."""

import functools
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

from batonkv.checkpoint.adapter import Adapter
from batonkv.checkpoint.cache_layout import cache_layout
from batonkv.checkpoint.checkpoint import Checkpoint
from batonkv.checkpoint.reading import ConfigOptions
from batonkv.cli.plan import model_sizes
from batonkv.common.errors import StartupError
from batonkv.engine import LLM, SamplingParams
from batonkv.models.registry import blueprint_of, tuned_config
from support.adapters import peft_reference, save_adapter
from support.batch_run import BatchRun
from support.families import edited_copy
from support.latent import latent_sizes
from support.lineages import save_lineage
from support.models import assert_greedy, ids, reference_model
from support.nodes import assert_same_logits, scored_request, small_engine
from support.quantised import (
    by_compressed_tensors,
    by_transformers,
    modelopt_nvfp4,
    quantised_pair,
    rewritten,
)

PROMPT = ids(40)
OWN_CODE = {"AutoConfig": "theirs.Config", "AutoModelForCausalLM": "theirs.Model"}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda name: save_lineage(tmp_path_factory.mktemp(name), name))


def assert_computes_as(stored, twin, prompt=PROMPT, **settings):
    engine = small_engine(stored, **settings)
    assert engine.tier == "tuned" and not engine.fell_back
    assert_same_logits(twin, prompt, *BatchRun(engine)(scored_request(prompt)))


def wrapped(plain, folder, change, **keys):
    """Its text model's config and tensors, where a multimodal checkpoint has them."""

    def move(tensors):
        change(tensors)
        tensors |= {f"language_model.{name}": tensors.pop(name) for name in list(tensors)}

    text = json.loads((rewritten(plain, folder, move) / "config.json").read_text())
    keys["text_config"] = text | keys.get("text_config", {})
    (folder / "config.json").write_text(json.dumps(keys))
    return folder


def test_deepseek_v3_keeps_576_values_a_token_and_layer(tmp_path):
    transformers.DeepseekV3Config(architectures=["DeepseekV3ForCausalLM"]).save_pretrained(tmp_path)
    sizes = model_sizes(Checkpoint.open(tmp_path))
    assert sizes.shape.kv_bytes_per_token("bfloat16") == 61 * 576 * 2
    assert round(sizes.parameters / 1e9) == 671
    for ranks in 1, 8:
        layout = cache_layout(sizes.shape, 16, 2, ranks)
        assert (layout.page_bytes(ranks), layout.groups) == (16 * 61 * 576 * 2, ())


def test_only_layers_with_an_indexer_keep_its_keys():
    config = latent_sizes("glm_moe_dsa", index_topk_freq=4, index_skip_topk_offset=3)
    assert cache_layout(config, 1, 1).page_bytes() == 78 * 576 + 21 * 128


@pytest.mark.parametrize("name", ["deepseek_v3", "mistral4"])
def test_long_chunks_are_expanded(saved, name):
    sizes = {"max_num_batched_tokens": 140, "max_model_len": 320}
    assert_computes_as(saved(name), saved(name), ids(300), **sizes)


def test_deepseek_in_fp8_blocks_with_a_draft_layer(saved, tmp_path):
    stored, twin = by_transformers(
        saved("deepseek_v32"),
        tmp_path,
        ["weights_proj"],
        modules=r".*layers\..*(_proj|_mqa|wq_b|wk)$",
        weight_block_size=(8, 16),
    )
    draft = {"model.layers.2.eh_proj.weight": torch.ones(64, 128)}
    assert_computes_as(rewritten(stored, tmp_path / "drafts", lambda t: t.update(draft)), twin)


def test_deepseek_in_nvfp4(saved, tmp_path):
    config = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    stored, twin = quantised_pair(saved("deepseek_v3"), tmp_path, modelopt_nvfp4, config)
    for_kv = {f"model.layers.0.self_attn.{x}_proj.{x}_scale": torch.tensor(0.5) for x in "kv"}
    assert_computes_as(rewritten(stored, tmp_path / "scales", lambda t: t.update(for_kv)), twin)


def test_kimi_in_int4_is_tuned_even_where_its_code_is_trusted(saved, tmp_path):
    int4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
    stored, twin = by_compressed_tensors(
        saved("deepseek_v3"), tmp_path, [(int4, [r"re:.*\.experts\..*_proj"])]
    )
    kimi = edited_copy(stored, tmp_path / "kimi", model_type="kimi_k2", auto_map=OWN_CODE)
    llm = LLM(kimi, dtype="float32", threads=1, num_blocks=8, max_model_len=64, max_num_seqs=1)
    greedy = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    [result] = llm.generate({"prompt_token_ids": PROMPT}, greedy, use_tqdm=False)
    assert_greedy(twin, PROMPT, result.outputs[0].token_ids)
    assert_computes_as(kimi, twin, options=ConfigOptions(trust_remote_code=True))
    assert Checkpoint.open(kimi, ConfigOptions("transformers", True)).config.own_code


def test_the_text_of_kimi_with_a_tower(saved, tmp_path):
    keys = {"architectures": ["KimiK25ForConditionalGeneration"], "model_type": "kimi_k25"}
    keys |= {"auto_map": OWN_CODE, "text_config": {"model_type": "kimi_k2"}}
    kimi = wrapped(saved("deepseek_v3"), tmp_path / "text", lambda tensors: None, **keys)
    tower = {f"{part}.weight": torch.ones(2) for part in ("vision_tower", "mm_projector")}
    kimi = rewritten(kimi, tmp_path / "whole", lambda tensors: tensors.update(tower))
    assert_computes_as(kimi, saved("deepseek_v3"))


def test_mistral_in_its_wrapper_with_fused_experts_in_fp8(saved, tmp_path):
    values = dict(reference_model(saved("mistral4")).state_dict())

    def quantise(tensors):
        tensors.clear()
        tensors |= values
        for name in [name for name in values if name.endswith(("_proj", "_proj.weight"))]:
            scale = (values[name].abs().amax((-2, -1), keepdim=True) / 440).bfloat16()
            tensors[name] = (values[name] / scale).to(torch.float8_e4m3fn)
            values[name] = tensors[name].float() * scale
            tensors[f"{name}_scale_inv"] = scale if scale.ndim == 3 else scale.squeeze()
            calibrated = name.removesuffix("weight") + "_" * name.endswith("_proj")
            tensors[f"{calibrated}activation_scale"] = scale.squeeze()

    fp8 = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    keys = {"architectures": ["Mistral3ForConditionalGeneration"], "model_type": "mistral3"}
    stored = wrapped(saved("mistral4"), tmp_path / "fp8", quantise, quantization_config=fp8, **keys)
    assert any("gate_up_proj_scale_inv" in name for name in load_file(stored / "model.safetensors"))
    twin = rewritten(saved("mistral4"), tmp_path / "twin", lambda t: t.clear() or t.update(values))
    assert_computes_as(stored, twin)


def test_an_adapter_may_change_all_but_what_is_absorbed(saved, tmp_path):
    model, targets = saved("deepseek_v3"), ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]
    adapter = Adapter.open(folder := save_adapter(model, tmp_path / "a", target_modules=targets))
    run = BatchRun(small_engine(model, {"tuned": adapter}))
    [tokens] = run(scored_request(PROMPT, adapter=adapter.digest))
    assert_same_logits(model, PROMPT, tokens, peft_reference(folder))
    absorbed = Adapter.open(save_adapter(model, tmp_path / "b", target_modules=["kv_b_proj"]))
    with pytest.raises(StartupError, match=r"does not use: .*kv_b_proj"):
        small_engine(model, {"tuned": absorbed})


def test_a_router_that_only_its_own_code_has_is_not_served_by_another(saved, tmp_path):
    folder = edited_copy(
        saved("deepseek_v3"), tmp_path / "own", scoring_func="softmax", auto_map=OWN_CODE
    )
    with pytest.raises(StartupError, match=r"scoring_func='softmax' .* --trust-remote-code"):
        blueprint_of(Checkpoint.open(folder))
    assert Checkpoint.open(folder, ConfigOptions(trust_remote_code=True)).config.own_code


@pytest.mark.parametrize(
    ("name", "keys", "problem"),
    [
        ("deepseek_v3", {"num_nextn_predict_layers": "1"}, "must be a whole number"),
        ("glm_moe_dsa", {"indexer_types": ["full", "Full", "full"]}, "has 'Full', which is nei"),
        ("deepseek_v3", {"qk_rope_head_dim": 7}, "qk_rope_head_dim must be even"),
        ("deepseek_v32", {"index_topk": 0}, "index_topk must be positive"),
        ("glm_moe_dsa", {"indexer_types": ["shared", "full", "full"]}, "must begin with a layer"),
    ],
)
def test_a_config_that_is_not_tuned_says_why(saved, tmp_path, name, keys, problem):
    with pytest.raises((ValueError, StartupError), match=problem):
        tuned_config(Checkpoint.open(edited_copy(saved(name), tmp_path / "edited", **keys)))
