"""The configs of real checkpoints, at full size and without their weights."""

import json

import pytest

from batonkv.checkpoint.checkpoint import Checkpoint
from batonkv.checkpoint.parallelism import Parallelism
from batonkv.checkpoint.reading import ConfigOptions
from batonkv.cli.plan import model_sizes
from batonkv.models.registry import blueprint_of, tuned_config
from support import published


@pytest.fixture
def opened(tmp_path):
    def with_config(config, **options):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return Checkpoint.open(tmp_path, ConfigOptions(**options))

    return with_config


def weight_bytes(checkpoint, rounding=None):
    sizes = model_sizes(checkpoint).quantised_as(checkpoint.quantization, rounding)
    return sizes.weight_bytes("bfloat16")


@pytest.mark.parametrize(
    ("name", "billions"),  # as their makers give them, without towers and heads that draft
    [
        ("GPT_OSS_120B", 116.8),
        ("GLM_4_7", 355),
        ("MINIMAX_M2", 229),
        ("GEMMA4_31B", 30.7),
        ("GEMMA4_26B", 25.2),
        ("QWEN3_5_397B", 397),
        ("NEMOTRON_3_NANO", 31.6),
        ("DEEPSEEK_V3_1", 671),
        ("DEEPSEEK_V3_2", 671),
        ("KIMI_K2", 1026),
        ("KIMI_K2_5", 1026),
        ("GLM_5_2", 744),
        ("MISTRAL_SMALL_4", 119),
    ],
)
def test_it_is_tuned_and_has_its_advertised_size(opened, name, billions):
    checkpoint = opened(getattr(published, name))
    blueprint = blueprint_of(checkpoint)
    blueprint.check_ranks(Parallelism(4))
    assert blueprint.tier == "tuned"
    assert model_sizes(checkpoint).parameters == pytest.approx(billions * 1e9, rel=0.01)


@pytest.mark.parametrize("name", ["MINIMAX_M2", "NEMOTRON_3_NANO", "KIMI_K2", "KIMI_K2_5"])
def test_a_recipes_trust_remote_code_changes_nothing(opened, name):
    config = getattr(published, name)
    trusting = opened(config, trust_remote_code=True)
    assert blueprint_of(trusting).tier == "tuned" and trusting.config == opened(config).config
    assert opened(config, trust_remote_code=True, model_impl="transformers").config.own_code


def test_a_variant_that_is_not_tuned_runs_its_own_code(opened):
    variant = published.MINIMAX_M2 | {"hidden_act": "relu"}
    assert opened(variant, trust_remote_code=True).config.own_code


@pytest.mark.parametrize("model_type", ["minimax", "mixtral"])
def test_minimax_under_another_type_still_turns_half_of_a_head(opened, model_type):
    config = tuned_config(opened(published.MINIMAX_M2 | {"model_type": model_type}))
    assert config == tuned_config(opened(published.MINIMAX_M2)) and config.rotary_dim == 64


def test_kimi_needs_no_code_beside_its_makers_name_for_the_class(opened):
    assert blueprint_of(opened(published.KIMI_K2_5 | {"auto_map": None})).tier == "tuned"


def test_yarn_sharpens_latent_attention_unless_the_config_says_not_to(opened):
    def config_with(**keys):
        rope = published.MISTRAL_SMALL_4["text_config"]["rope_parameters"] | keys
        overrides = {"text_config": {"rope_parameters": rope}}
        return tuned_config(opened(published.MISTRAL_SMALL_4, hf_overrides=overrides))

    usual, plain = config_with(), config_with(apply_yarn_scaling=False)
    assert plain.attention_multiplier == 128**-0.5
    assert usual.attention_multiplier == pytest.approx(2.2058 * 128**-0.5, rel=1e-4)
    assert plain.rope_parameters == usual.rope_parameters
    with pytest.raises(ValueError, match="apply_yarn_scaling must be true or false"):
        config_with(apply_yarn_scaling="no")


def test_gpt_oss_weighs_what_its_checkpoint_does(opened):
    assert weight_bytes(opened(published.GPT_OSS_120B)) == pytest.approx(60.8 * 2**30, rel=0.002)


@pytest.mark.parametrize(
    "layer", ["model.language_model.layers.0", "language_model.model.layers.0"]
)
def test_a_plan_knows_quantised_modules_by_their_names_in_a_wrapper(opened, layer):
    def weight_with(**keys):
        return weight_bytes(opened(published.GEMMA4_31B | {"quantization_config": keys}))

    mlp = 3 * 21504 * 5376
    assert (
        weight_with(quant_algo="FP8", ignore=[f"{layer}.mlp*"])
        == weight_with(quant_algo="FP8") + mlp
    )
    mixed = weight_with(
        quant_algo="MIXED_PRECISION", quantized_layers={f"{layer}.mlp": {"quant_algo": "FP8"}}
    )
    assert mixed == weight_bytes(opened(published.GEMMA4_31B)) - mlp


@pytest.mark.parametrize(
    ("name", "key", "value", "problem"),
    [
        ("GPT_OSS_120B", "sliding_window", 0, "sliding_window must be a positive"),
        ("GLM_4_7", "n_shared_experts", -1, "shared experts' size"),
        ("MINIMAX_M2", "num_mtp_modules", "3", "num_mtp_modules must be a whole"),
    ],
)
def test_a_size_out_of_range_is_named(opened, name, key, value, problem):
    with pytest.raises(ValueError, match=problem):
        tuned_config(opened(getattr(published, name) | {key: value}))
