"""Lineages as their makers publish them: other names, other formats, and tensors to leave out."""

import math

import pytest
import torch
from transformers import AutoModelForImageTextToText
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from batonkv.checkpoint.adapter import Adapter
from batonkv.checkpoint.checkpoint import Checkpoint
from batonkv.cli.plan import model_sizes
from batonkv.common.errors import StartupError
from support.adapters import peft_reference, save_adapter
from support.batch_run import BatchRun
from support.families import edited_copy
from support.lineages import LINEAGES, save_lineage
from support.models import ids, reference_model
from support.nodes import assert_same_logits, scored_request, small_engine
from support.quantised import by_transformers, rewritten
from support.ranks import assert_ranks_compute_the_whole
from support.vision import save_vision_model

PROMPT = ids(40)


def assert_computes_as(stored, twin):
    engine = small_engine(stored)
    assert engine.tier == "tuned" and not engine.fell_back
    assert_same_logits(twin, PROMPT, *BatchRun(engine)(scored_request(PROMPT)))


def test_gpt_oss_in_mxfp4(tmp_path, monkeypatch):
    shape = {"intermediate_size": 192, "layer_types": ["full_attention"] * 2}
    plain, values = save_lineage(tmp_path / "plain", "gpt_oss", **shape), {}

    def change(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            values[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)

    mxfp4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}
    stored = rewritten(plain, tmp_path / "stored", change, quantization_config=mxfp4)
    assert_computes_as(stored, rewritten(plain, tmp_path / "twin", lambda t: t.update(values)))
    # A rank's 48 inputs end inside a block, as the real model's 720 do.
    assert_ranks_compute_the_whole(Checkpoint.open(stored), monkeypatch, most_weights=0.4)
    with pytest.raises(StartupError, match=r"holds \[6\] experts, but the config means 5"):
        fewer = rewritten(stored, tmp_path / "fewer", five_experts, num_local_experts=5)
        small_engine(fewer)


def five_experts(tensors):
    tensors |= {name: tensor[:5] for name, tensor in tensors.items() if name.endswith("_bias")}


def with_draft_layer(tensors):
    tensors["model.layers.2.eh_proj.weight"] = torch.ones(64, 128)


def test_minimax_in_fp8_blocks(tmp_path, monkeypatch):
    plain = save_lineage(tmp_path / "plain", "minimax_m2", intermediate_size=128)
    stored, twin = by_transformers(plain, tmp_path, weight_block_size=(32, 32))
    fp8 = {"quant_method": "fp8", "fmt": "float8_e4m3fn", "weight_block_size": [32, 32]}
    keys = {"quantization_config": fp8, "num_mtp_modules": 3}
    stored = rewritten(stored, tmp_path / "drafts", with_draft_layer, **keys)
    older = edited_copy(
        stored, tmp_path / "older", "rope_parameters", "partial_rotary_factor", rope_theta=5e6
    )
    assert_computes_as(older, twin)
    # Two ranks hold each KV head, over all of which the keys' norm goes.
    assert_ranks_compute_the_whole(Checkpoint.open(stored), monkeypatch, most_weights=0.4)


def test_glm_with_fused_experts_and_a_draft_layer(tmp_path):
    plain = save_lineage(tmp_path / "plain", "glm4_moe")

    def change(tensors):
        tensors.clear()
        with_draft_layer(tensors)
        tensors |= reference_model(plain).state_dict()
        assert "model.layers.1.mlp.experts.gate_up_proj" in tensors

    assert_computes_as(stored := rewritten(plain, tmp_path / "stored", change), plain)
    with pytest.raises(StartupError, match=r"does not use: model\.layers\.2\.eh_proj"):
        small_engine(edited_copy(stored, tmp_path / "none", num_nextn_predict_layers=0))


@pytest.mark.parametrize("transposed", [True, pytest.param(False, marks=pytest.mark.real)])
def test_qwen3_vl_keeps_its_fused_experts_in_fp8(tmp_path, caplog, transposed):
    plain = save_vision_model(tmp_path / "plain", "qwen3_vl_moe", moe_intermediate_size=48)
    network, values = AutoModelForImageTextToText.from_pretrained(plain), {}

    def change(tensors):
        tensors.clear()
        tensors |= network.state_dict()
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, outputs, inputs = tensors[name].shape
            scales = (1 + torch.rand(experts, outputs // 16, inputs // 16)) / 200
            spread = scales.repeat_interleave(16, 1).repeat_interleave(16, 2)
            codes = (tensors[name] / spread).to(torch.float8_e4m3fn)
            values[name] = codes.float() * spread
            for suffix, each in ("", codes), ("_scale_inv", scales):
                tensors[name + suffix] = each.mT if transposed else each

    fp8 = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    engine = small_engine(rewritten(plain, tmp_path / "stored", change, quantization_config=fp8))
    assert values and engine.vision and "unquantised" not in caplog.text
    network.load_state_dict(values, strict=False)
    [tokens] = BatchRun(engine)(scored_request(PROMPT))
    logits = network(torch.tensor([PROMPT + [token.id for token in tokens[:-1]]])).logits
    expected = logits[0, -len(tokens) :].log_softmax(-1).amax(-1).tolist()
    assert [token.logprobs.chosen for token in tokens] == pytest.approx(expected, abs=3e-4)


def test_gemma_with_keys_for_layers_that_store_none(tmp_path):
    plain = save_lineage(tmp_path / "plain", "gemma4_small")
    extra = {"model.layers.3.self_attn.k_proj.weight": torch.ones(64, 64)}
    assert_computes_as(rewritten(plain, tmp_path / "stored", lambda t: t.update(extra)), plain)


@pytest.mark.parametrize("name", LINEAGES)
def test_a_plan_counts_the_matrices_that_a_node_holds(tmp_path, name):
    network = reference_model(save_lineage(tmp_path, name))
    matrices = [t for key, t in network.named_parameters() if t.ndim > 1 and "bias" not in key]
    sizes = model_sizes(Checkpoint.open(tmp_path))
    assert sizes.parameters == sum(each.numel() for each in matrices)


def test_an_adapter_on_gemma_changes_keys_that_are_also_values(tmp_path):
    model = save_lineage(tmp_path / "model", "gemma4")
    folder = save_adapter(model, tmp_path / "adapter", target_modules=["k_proj", "o_proj"])
    adapter = Adapter.open(folder)
    run = BatchRun(small_engine(model, {"tuned": adapter}))
    [tokens] = run(scored_request(PROMPT, adapter=adapter.digest))
    assert_same_logits(model, PROMPT, tokens, peft_reference(folder))


@pytest.mark.parametrize("name", LINEAGES)
def test_made_up_weights_run_rounded_and_with_fp8_kv(tmp_path, name):
    narrow = {"dtype": "bfloat16", "quantization": "int4", "kv_cache_dtype": "fp8"}
    engine = small_engine(save_lineage(tmp_path, name), load_format="dummy", **narrow)
    [tokens] = BatchRun(engine)(scored_request(PROMPT))
    assert not engine.fell_back
    assert sum(math.exp(score) for _, score in tokens[-1].logprobs.top) == pytest.approx(1, 1e-3)
