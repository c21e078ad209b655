"""Quantised checkpoints, against transformers with the same weights dequantised."""

import json
from functools import cache

import pytest
import torch
from transformers import GptOssConfig, GptOssForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from batonkv.bench.architectures.tiny import save_tiny_checkpoint
from batonkv.checkpoint.adapter import Adapter
from batonkv.checkpoint.checkpoint import Checkpoint
from batonkv.checkpoint.reading import ConfigOptions
from batonkv.common.errors import StartupError
from batonkv.kernels.choice import choose_backend
from batonkv.layers.weights import digest_of
from batonkv.models.general.classes import ModelClass
from support.adapters import peft_reference, save_adapter
from support.families import edited_copy
from support.models import ids, reference_logprobs
from support.nodes import (
    assert_same_logits,
    built_model,
    generate,
    scored_request,
    small_engine,
    with_nodes,
)
from support.quantised import (
    fp8_by_channel,
    gptq,
    rewritten,
)
from support.ranks import assert_ranks_compute_the_whole, logprobs_of
from support.stored_formats import (
    CASES,
    INT4,
    by_hand,
    save_plain,
)

PROMPT = ids(40)
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    @cache
    def plain(kind):
        return save_plain(tmp_path_factory.mktemp(kind), kind)

    @cache
    def made(case):
        kind, write = CASES[case]
        return write(plain(kind), tmp_path_factory.mktemp("quantised"))

    return made


def assert_computes_as(model, twin):
    expected = reference_logprobs(twin, PROMPT[:1], [*PROMPT[1:], 0])
    torch.testing.assert_close(logprobs_of(model, PROMPT), expected, rtol=0, atol=1e-3)


def built(folder, model_impl="auto", kernels="auto"):
    return built_model(folder, choose_backend(kernels, CPU, 1), torch.float32, 64, None, model_impl)


@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_gives_the_logprobs_of_its_dequantised_weights(pair, case):
    stored, twin = pair(case)
    for kernels in "auto", "reference":
        assert_computes_as(model := built(stored, kernels=kernels), twin)
    assert model.weights_digest == digest_of(stored)
    if case != "one expert left":
        assert model.weight_bytes < 1.1 * (stored / "model.safetensors").stat().st_size


@pytest.mark.parametrize(
    "case",
    [
        *("fp8 experts", "FP8_BLOCK", "W8A16", "NVFP4", "several groups", "one expert left"),
        *("modelopt mixed", "awq", "gptq rules", "gptq reordered experts"),
    ],
)
def test_the_general_tier_does_too(pair, case, caplog):
    stored, twin = pair(case)
    assert_computes_as(model := built(stored, "transformers"), twin)
    assert ("are held unquantised" in caplog.text) == (case == "one expert left")
    if case != "one expert left":  # it holds a tied embedding twice
        assert model.weight_bytes < 1.1 * (stored / "model.safetensors").stat().st_size + 2**17


@pytest.mark.parametrize("model_type", ["phi3", "qwen2_moe", "deepseek_v3", "nemotron"])
def test_a_class_on_the_general_tier_keeps_its_matrices_quantised(tmp_path, model_type, caplog):
    save_tiny_checkpoint(model_type, tmp_path / "plain")
    stored, twin = by_hand(fp8_by_channel, "fp8")(tmp_path / "plain", tmp_path)
    assert_computes_as(model := built(stored, "transformers"), twin)
    assert model.weight_bytes < 1.1 * (stored / "model.safetensors").stat().st_size
    assert "unquantised" not in caplog.text


def test_gpt_oss_experts_are_read_as_transformers_reads_them(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_local_experts": 4, "head_dim": 8}
    config = GptOssConfig(vocab_size=64, num_hidden_layers=1, num_experts_per_tok=2, **sizes)
    GptOssForCausalLM(config).save_pretrained(tmp_path / "plain")
    expected = {}

    def change(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(118, 130, blocks.shape[:-1], dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            expected[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)

    mxfp4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}
    stored = rewritten(tmp_path / "plain", tmp_path / "stored", change, quantization_config=mxfp4)
    network = ModelClass.of(Checkpoint.open(stored), own_code=False).load(torch.float32)
    assert len(expected) == 2
    for name, values in expected.items():
        assert network.get_parameter(name).equal(values)


def test_modelopt_is_recognised_by_its_own_file(pair, tmp_path):
    stored, twin = pair("modelopt nvfp4")
    folder = edited_copy(stored, tmp_path, "quantization_config")
    keys = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    text = json.dumps({"producer": {"name": "modelopt"}, "quantization": keys}, indent=1)
    (folder / "hf_quant_config.json").write_text(text, "utf-8-sig", newline="\r\n")
    assert_computes_as(built(folder), twin)


def test_the_activation_order_of_older_compressed_tensors_is_followed(pair, tmp_path):
    def write(module, weight):
        own, values = gptq(module, weight, desc_act=True)
        tensors = {"weight_packed": own["qweight"].T, "weight_scale": own["scales"].T}
        return tensors | {"weight_g_idx": own["g_idx"]}, values

    group = {"targets": ["Linear"], "weights": INT4 | {"actorder": "group"}}
    config = {"format": "pack-quantized", "config_groups": {"group_0": group}}
    stored, twin = by_hand(write, "compressed-tensors", **config)(pair("W8A8")[1], tmp_path)
    assert_computes_as(built(stored), twin)


def test_the_biases_of_zeros_that_autogptq_added_are_dropped(pair, tmp_path):
    stored, twin = pair("gptq")
    for value in 0, 1:
        bias = {"model.layers.0.mlp.down_proj.bias": torch.full((128,), value).half()}
        rewritten(stored, tmp_path / str(value), lambda tensors, bias=bias: tensors.update(bias))
    assert_computes_as(built(tmp_path / "0"), twin)
    with pytest.raises(StartupError, match=r"does not use: .*down_proj\.bias"):
        built(tmp_path / "1")


DOWN = "model.layers.0.mlp.down_proj"


@pytest.mark.parametrize(
    ("case", "name", "spoil", "problem"),
    [
        ("fp8 blocks", f"{DOWN}.weight_scale_inv", lambda t: t[:-1], r"has shape \[3, 4\]"),
        ("fp8 blocks", f"{DOWN}.weight_scale_inv", lambda t: t.flatten(), r"has shape \[16\]"),
        ("fp8 blocks", f"{DOWN}.weight_scale_inv", lambda t: None, ""),
        ("fp8 blocks", f"{DOWN}.weight_scale_inv", lambda t: t / 0, "has a value that is not fin"),
        ("fp8 blocks", f"{DOWN}.weight_scale_inv", lambda t: t.int(), "is torch.int32"),
        ("fp8 channels", f"{DOWN}.weight_scale", lambda t: t[:-1], "has shape"),
        ("W4A16_ASYM", f"{DOWN}.weight_scale", lambda t: t[:, :1], "has shape"),
        ("W4A16_ASYM", f"{DOWN}.weight_scale", lambda t: t.T, "has shape"),
        ("W4A16_ASYM", f"{DOWN}.weight_zero_point", lambda t: None, ""),
        ("modelopt nvfp4", f"{DOWN}.weight_scale_2", lambda t: t.repeat(2), "has shape"),
        ("modelopt fp8", f"{DOWN}.pre_quant_scale", lambda _: torch.ones(256), ""),
        ("gptq reordered", f"{DOWN}.g_idx", lambda t: t + 1, "does not make groups of 32"),
        ("awq", "model.layers.0.block_sparse_moe.experts.2.w3.scales", lambda t: t[1:], "has sh"),
    ],
)
def test_a_spoilt_scale_is_named(pair, tmp_path, case, name, spoil, problem):
    def change(tensors):
        if (spoilt := spoil(tensors.pop(name, None))) is not None:
            tensors[name] = spoilt

    folder = rewritten(pair(case)[0], tmp_path / "spoilt", change)
    for model_impl in "auto", "transformers":
        with pytest.raises(StartupError, match=f"{name} ?{problem}"):
            built(folder, model_impl)


@pytest.mark.parametrize(
    ("case", "model_impl"),
    [
        *((case, "auto") for case in ("fp8 blocks", "NVFP4", "awq", "gptq rules")),
        *((case, "transformers") for case in ("fp8 experts", "gptq reordered")),
    ],
)
def test_four_ranks_compute_the_whole(pair, monkeypatch, case, model_impl):
    checkpoint = Checkpoint.open(pair(case)[0], ConfigOptions(model_impl))
    assert_ranks_compute_the_whole(checkpoint, monkeypatch, 0.35 if model_impl == "auto" else 0.7)


@pytest.mark.parametrize("case", ["fp8 blocks", "gptq rules"])
def test_an_adapter_goes_on_top_and_through_a_hand_off(pair, tmp_path, case):
    stored, twin = pair(case)
    adapter = Adapter.open(save_adapter(twin, tmp_path))
    engines = [small_engine(stored, {"own": adapter}) for _ in range(2)]

    async def hand_off(prefill, decode):
        tokens = await decode.generate(scored_request(PROMPT, adapter=adapter.digest), prefill)
        return tokens, decode.prompt_tokens("computed")

    tokens, computed = with_nodes(engines, hand_off)
    assert_same_logits(twin, PROMPT, tokens, peft_reference(tmp_path))
    assert computed == 1


def test_the_same_tensors_in_another_format_are_never_paired(pair, tmp_path):
    stored, _ = pair("gptq v2")
    config = Checkpoint.open(stored).raw_config["quantization_config"] | {"format": "gptq"}
    ours, theirs = (
        small_engine(folder).fingerprint
        for folder in (stored, edited_copy(stored, tmp_path, quantization_config=config))
    )
    assert "weights" in ours.differences(theirs)
    assert small_engine(stored, quantization="gptq_marlin").fingerprint == ours


def test_made_up_weights_have_about_the_width_of_the_stored_ones(pair):
    engine = small_engine(pair("W4A16")[0], load_format="dummy")
    assert len(generate(engine, scored_request(PROMPT))) == 6
    assert "int4" in engine.fingerprint.weights
