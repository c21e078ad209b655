"""Every family gives transformers' logits."""

import pytest
import torch
from transformers import Gemma3Config, Gemma3ForConditionalGeneration

from batonkv.checkpoint.adapter import Adapter
from batonkv.checkpoint.checkpoint import Checkpoint
from batonkv.models.registry import tuned_config
from support.adapters import peft_reference, save_adapter
from support.families import FAMILIES, WINDOW, edited_copy, save_family
from support.models import ids, reference_model, save_byte_tokenizer
from support.nodes import assert_same_logits, generate, scored_request, small_engine, with_nodes

PROMPT = ids(45)  # two chunks, two windows long; the output then starts a new block


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, tmp_path_factory):
    return save_family(tmp_path_factory.mktemp(request.param), request.param)


def check(model, **settings):
    tokens = generate(small_engine(model, **settings), scored_request(PROMPT))
    assert_same_logits(model, PROMPT, tokens)


def test_logits_match_through_a_hand_off_and_without_one(model, caplog):
    assert len(PROMPT) > 2 * WINDOW

    async def scenario(prefill, decode):
        handed_off = await decode.generate(scored_request(PROMPT), prefill)
        assert decode.prompt_tokens("fetched") == len(PROMPT) - 1
        return handed_off, await decode.generate(scored_request(PROMPT[::-1]))

    engines = [small_engine(model), small_engine(model)]
    handed_off, alone = with_nodes(engines, scenario)
    assert_same_logits(model, PROMPT, handed_off)
    assert_same_logits(model, PROMPT[::-1], alone)
    assert not engines[0].fell_back and "one kernel at a time" not in caplog.text


def test_logits_match_on_the_reference_kernels(model):
    check(model, kernels="reference")


def test_the_config_counts_the_matrices_that_transformers_has(model):
    matrices = [p.numel() for p in reference_model(model).parameters() if p.dim() > 1]
    assert tuned_config(Checkpoint.open(model)).matrix_parameters() == sum(matrices)


def test_experts_keep_their_raw_shares_unless_the_config_says_otherwise(tmp_path):
    check(save_family(tmp_path, "qwen3-moe", norm_topk_prob=False, decoder_sparse_step=2))


@pytest.mark.parametrize(
    "options",
    [
        {"attention_factor": 1.3, "beta_fast": 16, "beta_slow": 2, "truncate": False},
        {"mscale": 1.0, "mscale_all_dim": 0.5},
    ],
)
def test_yarn_honours_its_options(tmp_path, options):
    rope = FAMILIES["qwen2-yarn"][1]["rope_parameters"] | options
    check(save_family(tmp_path, "qwen2-yarn", rope_parameters=rope))


def test_an_attn_factor_can_cancel_yarns_gain(tmp_path):
    rope = FAMILIES["qwen2-yarn"][1]["rope_parameters"]
    plain = save_family(tmp_path / "a", "qwen3", rope_parameters=rope | {"attention_factor": 1.0})
    cancelling = rope | {"attn_factor": 0.8782488562869419}  # DeepSeek-R1-0528-Qwen3-8B's
    engine = small_engine(edited_copy(plain, tmp_path / "b", rope_parameters=cancelling))
    assert_same_logits(plain, PROMPT, generate(engine, scored_request(PROMPT)))


def test_yarn_added_to_a_config_lengthens_the_context(tmp_path):
    model = save_family(tmp_path / "plain", "qwen3")
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
    older = {"rope_scaling": yarn, "rope_theta": 1e6}
    longer = edited_copy(model, tmp_path / "long", "rope_parameters", **older)
    assert Checkpoint.open(longer).resolve_max_model_len(None) == 8192
    check(longer)
    # Beside the newer spelling, which holds the base, it means the same.
    beside = edited_copy(model, tmp_path / "beside", rope_scaling=yarn)
    assert Checkpoint.open(beside).config == Checkpoint.open(longer).config


@pytest.mark.parametrize(
    ("family", "without", "older"),
    [
        ("qwen2", ["layer_types"], {}),
        ("qwen2", ["layer_types"], {"use_sliding_window": False}),
        ("mistral", [], {"sliding_window": None}),
        ("mistral", [], {"layer_types": ["full_attention", "sliding_attention"]}),
        ("qwen3-moe", ["num_local_experts"], {"num_experts": 12, "use_qk_norm": True}),
        ("mixtral", ["rope_parameters"], {}),
        (
            "gemma3",
            ["layer_types", "rope_parameters"],
            {
                "sliding_window_pattern": 2,
                "rope_theta": 2e5,
                "rope_local_base_freq": 3e3,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            },
        ),
    ],
)
def test_other_spellings_of_a_config_mean_what_they_do_to_transformers(
    tmp_path, family, without, older
):
    check(edited_copy(save_family(tmp_path / "new", family), tmp_path / "old", *without, **older))


def test_gemma_with_a_vision_tower_serves_its_text_and_its_adapters(tmp_path):
    text = reference_model(save_family(tmp_path / "text", "gemma3")).config.to_dict()
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 32, "patch_size": 2}
    torch.manual_seed(0)
    config = Gemma3Config(text_config=text, vision_config=vision, initializer_range=0.2)
    Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path / "whole")
    save_byte_tokenizer(tmp_path / "whole")
    check(tmp_path / "whole")

    # Patterns use the names that modules have beside a tower.
    first = "model.language_model.layers.0.self_attn"
    patterns = {"alpha_pattern": {f"{first}.q_proj": 1}, "rank_pattern": {f"{first}.v_proj": 2}}
    targets = ["q_proj", "v_proj"]
    folder = save_adapter(tmp_path / "whole", tmp_path / "lora", target_modules=targets, **patterns)
    adapter = Adapter.open(folder)
    engine = small_engine(tmp_path / "whole", {"name": adapter})
    tokens = generate(engine, scored_request(PROMPT, adapter=adapter.digest))
    assert_same_logits(tmp_path / "whole", PROMPT, tokens, peft_reference(folder))
