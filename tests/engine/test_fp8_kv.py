"""`kv_cache_dtype="fp8"`, against transformers with keys and values rounded the same way."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from batonkv.checkpoint.reading import ConfigOptions
from batonkv.common.errors import StartupError
from batonkv.engine.offline import engine_settings
from batonkv.kernels.backend import KvScales
from batonkv.layers.kv_format import stored_kv_scales
from support.families import save_family
from support.fp8_kv import assert_rounded_alike
from support.models import ids
from support.nodes import assert_same_logits, generate, scored_request, small_engine, with_nodes

SCALES = KvScales(0.03, 0.004), KvScales(0.011, 0.7)  # the first layer's values pass 448


def with_tensors(model, folder, tensors):
    shutil.copytree(model, folder, dirs_exist_ok=True)
    path = min(folder.glob("*.safetensors"))
    named = {f"model.layers.{name}": torch.tensor(value) for name, value in tensors.items()}
    save_file(load_file(path) | named, path, {"format": "pt"})
    return folder


def assert_rounded(model, prompt, tokens, scales=None):
    logprobs = [dict(token.logprobs.top) for token in tokens]
    assert_rounded_alike(model, prompt, [token.id for token in tokens], logprobs, scales)


@pytest.fixture(scope="module")
def scaled_model(tiny_model, tmp_path_factory):
    tensors = {
        f"{layer}.self_attn.{side}_scale": scale
        for layer, scales in enumerate(SCALES)
        for side, scale in zip("kv", scales, strict=True)
    }
    return with_tensors(tiny_model, tmp_path_factory.mktemp("scaled"), tensors)


def test_a_hand_off_gives_the_logits_of_rounded_keys_and_values(tiny_model):
    engines, prompt = [small_engine(tiny_model, kv_cache_dtype="fp8") for _ in range(2)], ids(70)

    async def handed_off(prefill, decode):
        return await decode.generate(scored_request(prompt), prefill), decode.prompt_tokens(
            "fetched"
        )

    tokens, fetched = with_nodes(engines, handed_off)
    assert fetched == 69 and not engines[0].fell_back
    assert_rounded(tiny_model, prompt, tokens)


@pytest.mark.parametrize("model_impl", ["batonkv", "transformers"])
def test_both_tiers_use_the_checkpoints_scales(tiny_model, scaled_model, model_impl):
    engine = small_engine(scaled_model, options=ConfigOptions(model_impl), kv_cache_dtype="fp8")
    tokens = generate(engine, scored_request(ids(40)))
    assert_rounded(tiny_model, ids(40), tokens, SCALES)


def test_layers_with_a_window_are_rounded_too(tmp_path):
    model = save_family(tmp_path, "gemma3")
    tokens = generate(small_engine(model, kv_cache_dtype="fp8"), scored_request(ids(70)))
    assert_rounded(model, ids(70), tokens)


def test_the_pool_is_halved_and_no_two_formats_are_paired(tiny_model, scaled_model):
    wide, narrow, scaled = (
        small_engine(model, dtype="bfloat16", kv_cache_dtype=kind)
        for model, kind in [(tiny_model, "auto"), (tiny_model, "fp8"), (scaled_model, "fp8")]
    )
    assert wide.pool.nbytes == 2 * narrow.pool.nbytes
    assert wide.fingerprint.differences(narrow.fingerprint).startswith("kv_layout")
    assert "kv_layout" in narrow.fingerprint.differences(scaled.fingerprint)


def test_without_the_flag_the_scales_are_left_alone(tiny_model, scaled_model):
    tokens = generate(small_engine(scaled_model), scored_request(ids(20)))
    assert_same_logits(tiny_model, ids(20), tokens)


@pytest.mark.parametrize(
    ("tensors", "expected"),
    [
        ({"k_scale": [0.5], "v_scale": [2.0], "q_scale": [9.0]}, (0.5, 2)),
        ({"k_scale": [[[0.5]], [[0.25]]]}, (0.5, 1)),
        ({"k_proj.k_scale": 0.5, "v_proj.v_scale": 2.0}, (0.5, 2)),
        ({"k_proj.output_scale": 0.5, "v_proj.output_scale": 2.0}, (0.5, 2)),
        ({"kv_scale": 0.5}, (0.5, 0.5)),
    ],
)
def test_every_spelling_of_a_scale_is_read(tiny_model, tmp_path, tensors, expected):
    named = {f"1.self_attn.{name}": value for name, value in tensors.items()}
    assert stored_kv_scales(with_tensors(tiny_model, tmp_path, named)) == {1: expected}


def test_a_towers_scales_are_not_taken_for_the_text_models(tmp_path):
    scales = {
        "language_model.model.layers.0.self_attn.k_scale": torch.tensor(0.5),
        "vision_tower.vision_model.encoder.layers.0.self_attn.k_scale": torch.tensor(3.0),
        "mtp.layers.0.self_attn.v_scale": torch.tensor(0.0),
    }
    save_file(scales, tmp_path / "model.safetensors")
    assert stored_kv_scales(tmp_path) == {0: (0.5, 1)}


@pytest.mark.parametrize("value", [0.0, -1.0, float("nan"), float("inf"), [], [[1.0, 2.0]]])
def test_a_bad_scale_is_named(tiny_model, tmp_path, value):
    model = with_tensors(tiny_model, tmp_path, {"1.self_attn.v_scale": value})
    with pytest.raises(StartupError, match=r"tensor model\.layers\.1\.self_attn\.v_scale"):
        small_engine(model, kv_cache_dtype="fp8")


def test_llm_takes_vllms_names():
    assert engine_settings({"kv_cache_dtype": "fp8_e4m3"}).kv_cache_dtype == "fp8"
    with pytest.raises(StartupError, match="kv_cache_dtype"):
        engine_settings({"kv_cache_dtype": "fp8_e5m2"})
