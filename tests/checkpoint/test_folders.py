"""Model folders as people have them: what loads, and what stops start-up by name."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from batonkv.checkpoint.checkpoint import Checkpoint
from batonkv.checkpoint.reading import ConfigOptions
from batonkv.common.errors import StartupError
from batonkv.layers.weights import digest_of
from support.families import edited_copy, save_family
from support.models import ids, save_tiny_model
from support.nodes import assert_same_logits, generate, scored_request, small_engine

PROMPT = ids(20)
PICKLED = "pytorch_model.bin"


def assert_serves(folder, like):
    assert_same_logits(like, PROMPT, generate(small_engine(folder), scored_request(PROMPT, 2)))


def assert_refused(folder, named, options=None):
    with pytest.raises(StartupError, match=named) as error:
        small_engine(folder, options=options)
    assert "\n" not in str(error.value)


def edit_tensors(folder, changes):
    """None removes a tensor."""
    tensors = load_file(folder / "model.safetensors") | changes
    kept = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_old_and_new_spellings_give_the_same_logits(tmp_path):
    new = save_tiny_model(tmp_path / "new", rope_parameters={"rope_theta": 300.0})
    spelling = {"rope_theta": 300, "rope_scaling": None, "torch_dtype": "float16"}
    old = edited_copy(new, tmp_path / "old", "rope_parameters", "dtype", "head_dim", **spelling)
    assert_serves(new, like=new)
    assert_serves(old, like=new)
    halved = edited_copy(new, tmp_path / "halved", dtype="float16")
    assert {Checkpoint.open(each).resolve_dtype("auto") for each in (old, halved)} == {"float16"}


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"architectures": ["Phi3ForCausalLM"]}, "Phi3ForCausalLM"),
        ({"architectures": None}, "none named"),
        ({"architectures": ["NoSuchForCausalLM"]}, "no architecture NoSuchForCausalLM"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_parameters": {"mrope_section": [2, 3, 3]}}, "mrope_section"),
        ({"rope_parameters": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ({"sliding_window": 16}, "sliding_window"),
        ({"residual_multiplier": 0.5}, "residual_multiplier"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"dual_chunk_attention_config": {"chunk_size": 64}}, "dual_chunk_attention_config"),
        ({"is_causal": False}, "is_causal"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map"),
        ({"rms_norm_eps": None}, "rms_norm_eps"),
        ({"num_hidden_layers": "2"}, "num_hidden_layers"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"num_hidden_layers": 1}, r"does not use: model\.layers\.1\."),
        ({"intermediate_size": 100}, r"gate_proj\.weight has shape \[112, 64\]"),
    ],
)
def test_a_config_that_would_give_wrong_logits_is_refused(tiny_model, tmp_path, changes, named):
    assert_refused(edited_copy(tiny_model, tmp_path, **changes), named)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"hidden_act": "relu2"}, "relu2"),
    ],
)
def test_maths_that_is_not_tuned_falls_to_the_general_tier(tiny_model, tmp_path, changes, named):
    folder = edited_copy(tiny_model, tmp_path, **changes)
    assert_serves(folder, like=folder)
    assert_refused(folder, named, ConfigOptions("batonkv"))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma3", {"attn_logit_softcapping": 50.0}),
        ("gemma3", {"use_bidirectional_attention": True}),
        ("gemma3", {"query_pre_attn_scalar": 0}),
        ("qwen2", {"layer_types": ["full_attention", "linear_attention"]}),
        ("gemma3", {"sliding_window": None}),
        ("qwen2", {"layer_types": ["full_attention"]}),
        ("qwen2-yarn", {"original_max_position_embeddings": 1024}),
        ("qwen3-moe", {"shared_expert_intermediate_size": 64}),
        ("mixtral", {"num_experts_per_tok": 9}),
    ],
)
def test_a_familys_own_options_are_checked(tmp_path, family, changes):
    folder = edited_copy(save_family(tmp_path / "right", family), tmp_path / "wrong", **changes)
    assert_refused(folder, *changes)


def test_notes_and_options_that_are_off_are_no_obstacle(tiny_model, tmp_path):
    notes = {"unsloth_fixed": True, "_attn_implementation_autoset": True, "attention_dropout": 0.1}
    notes["output_attentions"] = True
    off = {"rope_interleaved": False, "partial_rotary_factor": 1.0, "sliding_window": None}
    assert_serves(edited_copy(tiny_model, tmp_path, **notes, **off), like=tiny_model)


def test_gemma_is_never_run_in_float16(tmp_path):
    model = edited_copy(save_family(tmp_path / "a", "gemma3"), tmp_path / "b", dtype="float16")
    assert Checkpoint.open(model).resolve_dtype("auto") == "bfloat16"
    with pytest.raises(StartupError, match="overflow"):
        Checkpoint.open(model).resolve_dtype("float16")


def test_tied_embeddings_load_with_and_without_a_stored_head(tmp_path):
    tied = save_tiny_model(tmp_path / "tied", tie_word_embeddings=True)
    stored = load_file(tied / "model.safetensors")
    assert "lm_head.weight" not in stored
    assert_serves(tied, like=tied)
    head = {"lm_head.weight": stored["model.embed_tokens.weight"]}
    assert_serves(edit_tensors(shutil.copytree(tied, tmp_path / "both"), head), like=tied)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"lm_head.weight": None}, r"lacks the tensor lm_head\.weight"),
        ({"model.norm.weight": torch.ones(64, dtype=torch.int8)}, r"model\.norm.*quantised"),
        ({"lm_head.weight_scale": torch.ones(1)}, r"lm_head\.weight_scale"),
    ],
)
def test_a_missing_extra_or_quantised_tensor_is_named(tiny_model, tmp_path, changes, named):
    assert_refused(edit_tensors(edited_copy(tiny_model, tmp_path), changes), named)


def test_shards_load_from_a_path_with_spaces_and_a_bad_one_is_named(tiny_model, tmp_path):
    folder = save_tiny_model(tmp_path / "my sharded model", max_shard_size="100KB")
    assert_serves(folder, like=tiny_model)
    assert small_engine(folder).fingerprint == small_engine(tiny_model).fingerprint
    shard = sorted(folder.glob("model-*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-10])
    assert_refused(folder, f"{shard.name} is damaged or truncated")
    shard.unlink()
    assert_refused(folder, f"{shard.name} is missing")


def test_a_config_saved_by_a_windows_editor_loads(tiny_model, tmp_path):
    path = edited_copy(tiny_model, tmp_path) / "config.json"
    text = json.dumps(json.loads(path.read_text()), indent=2)
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert Checkpoint.open(tmp_path).config == Checkpoint.open(tiny_model).config


def test_end_of_sequence_ids_come_from_both_config_files(tiny_model, tmp_path):
    edited_copy(tiny_model, tmp_path, file="generation_config.json", eos_token_id=[7, 9])
    assert Checkpoint.open(tmp_path).eos_token_ids == {2, 7, 9}
    (tmp_path / "generation_config.json").unlink()
    assert Checkpoint.open(tmp_path).eos_token_ids == {2}


def test_end_of_sequence_ids_come_from_a_wrappers_text_config(tmp_path):
    text = json.loads((save_family(tmp_path, "gemma3") / "config.json").read_text())
    wrapper = {"architectures": ["Gemma3ForConditionalGeneration"], "eos_token_id": 5}
    wrapper["text_config"] = text | {"eos_token_id": [6, 7]}
    (tmp_path / "config.json").write_text(json.dumps(wrapper))
    (tmp_path / "generation_config.json").unlink()
    assert Checkpoint.open(tmp_path).eos_token_ids == {5, 6, 7}


def pickled_twin(model, folder, *, shards=1, **options):
    """As transformers used to save: a tied head is stored under both of its names."""
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = load_file(model / "model.safetensors")
    tensors.setdefault("lm_head.weight", tensors["model.embed_tokens.weight"])
    files = [f"pytorch_model-{i}.bin" for i in range(shards)] if shards > 1 else [PICKLED]
    places = {name: files[i % shards] for i, name in enumerate(tensors)}
    for file in files:
        torch.save(
            {n: t for n, t in tensors.items() if places[n] == file}, folder / file, **options
        )
    if shards > 1:
        (folder / f"{PICKLED}.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


@pytest.mark.parametrize(
    ("tied", "saving"),
    [(True, {}), (False, {"shards": 3}), (True, {"_use_new_zipfile_serialization": False})],
)
def test_a_pickled_checkpoint_is_the_same_model_as_its_safetensors_twin(tmp_path, tied, saving):
    model = save_tiny_model(tmp_path / "model", tie_word_embeddings=tied)
    twin = pickled_twin(model, tmp_path / "twin", **saving)
    assert_serves(twin, like=model)
    assert small_engine(twin).fingerprint == small_engine(model).fingerprint
    assert digest_of(twin)[:16] == digest_of(model)[:16] == small_engine(model).fingerprint.weights


def test_the_digest_of_a_folder_covers_tensors_of_any_type_and_shape(tiny_model, tmp_path):
    edited_copy(tiny_model, tmp_path)
    odd = torch.tensor(1), torch.tensor(2), torch.ones(3, dtype=torch.bool), torch.ones(0, 2)
    assert len({digest_of(edit_tensors(tmp_path, {"odd": tensor})) for tensor in odd}) == len(odd)


def test_a_pickle_that_is_cut_or_holds_code_is_refused(tiny_model, tmp_path):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path = pickled_twin(tiny_model, tmp_path / "twin") / PICKLED
    path.write_bytes(path.read_bytes()[:-100])
    assert_refused(path.parent, f"{PICKLED} is damaged")
    for content in ({"lm_head.weight": Code()}, {"state_dict": {}}, [torch.ones(1)]):
        torch.save(content, path)
        assert_refused(path.parent, "holds more than named tensors")
    assert not (tmp_path / "ran").exists()
