"""Quantised weights beside the other things that read a checkpoint's tensors."""

import pytest
import torch

from batonkv.checkpoint.adapter import Adapter
from batonkv.checkpoint.reading import ConfigOptions
from batonkv.common.errors import StartupError
from batonkv.engine import LLM, PoolingParams
from support.adapters import peft_reference, save_adapter
from support.models import ids
from support.nodes import assert_same_logits, generate, scored_request, small_engine
from support.pooling import DECODER, TEXTS, assert_near, plain_outputs, save_pooling_model
from support.quantised import fp8_by_tensor, quantised_pair
from support.vision import save_vision_model

FP8 = {"quant_method": "fp8", "activation_scheme": "static"}


def test_an_fp8_cache_takes_the_scales_that_lie_among_quantised_weights(tiny_model, tmp_path):
    stored, _ = quantised_pair(tiny_model, tmp_path, fp8_by_tensor, FP8)
    engine = small_engine(stored, kv_cache_dtype="fp8")
    assert "scales" in engine.fingerprint.kv_layout
    assert len(generate(engine, scored_request(ids(20)))) == 6


def test_an_adapter_goes_on_top_on_the_general_tier(tiny_model, tmp_path):
    stored, twin = quantised_pair(tiny_model, tmp_path, fp8_by_tensor, FP8)
    adapter = Adapter.open(folder := save_adapter(twin, tmp_path / "adapter"))
    engine = small_engine(stored, {"own": adapter}, ConfigOptions("transformers"))
    tokens = generate(engine, scored_request(ids(20), adapter=adapter.digest))
    assert_same_logits(twin, ids(20), tokens, peft_reference(folder))


def test_a_quantised_decoder_embeds(tmp_path):
    model = save_pooling_model(tmp_path / "plain", "qwen3", **DECODER)
    stored, twin = quantised_pair(model, tmp_path, fp8_by_tensor, FP8)
    llm = LLM(stored, dtype="float32", threads=1, quantization="fp8")
    outputs = llm.embed(TEXTS, use_tqdm=False, pooling_params=PoolingParams(use_activation=False))
    expected = torch.stack([each[-1] for each in plain_outputs(twin, TEXTS)])
    assert_near([each.outputs.embedding for each in outputs], expected)


def test_a_quantised_encoder_is_refused(tmp_path):
    model = save_pooling_model(tmp_path / "plain")
    stored, _ = quantised_pair(model, tmp_path, fp8_by_tensor, FP8, modules=r".*\.query$")
    with pytest.raises(StartupError, match="only unquantised"):
        LLM(stored)


def test_a_vision_tower_loads_beside_a_quantised_text_model(tmp_path):
    model = save_vision_model(tmp_path / "plain", "gemma3")
    stored, twin = quantised_pair(model, tmp_path, fp8_by_tensor, FP8, r".*language_model.*_proj$")
    ours, plain = small_engine(stored).vision, small_engine(twin).vision
    assert ours.tower and ours.digest == plain.digest
