"""transformers' own classes, on the paged cache, give their plain forward's logits."""

import functools
import json
import math

import pytest
import torch
import transformers

from batonkv.bench.architectures.tiny import save_tiny_checkpoint, tiny_config
from batonkv.bench.architectures.trial import try_checkpoint
from batonkv.checkpoint.reading import ConfigOptions
from batonkv.models.general import modules
from support.adapters import save_adapter
from support.families import edited_copy
from support.models import ids, save_byte_tokenizer
from support.nodes import assert_same_logits, generate, scored_request, small_engine, with_nodes

PROMPT = ids(45)  # two chunks, two windows long; the output then starts a new block
SAMPLE = {
    "gpt2": "learned positions, layer norms, transposed matrices",
    "opt": "positions with an offset",
    "gpt_neox": "partial rotary, parallel blocks",
    "gemma2": "soft caps, alternating windows",
    "olmo2": "norms over all heads, and after each block",
    "falcon": "matrices of a class of its own",
    "phi3": "fused projections",
    "cohere2": "a scale after the head, layers that do not rotate",
    "granitemoe": "experts",
    "qwen2_moe": "a shared expert",
    "deepseek_v3": "latent attention, whose keys are longer than its values",
    "gemma4_text": "layers with other head sizes",
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(model_type):
        save_tiny_checkpoint(model_type, folder := tmp_path_factory.mktemp(model_type))
        return folder

    return save


@torch.inference_mode()
def eager_logprobs(folder, prompt, output):
    """Eager, since the default attention leaves soft caps out."""
    (name,) = transformers.AutoConfig.from_pretrained(folder).architectures
    network = getattr(transformers, name).from_pretrained(folder, attn_implementation="eager")
    logits = network(input_ids=torch.tensor([prompt + output[:-1]]), use_cache=False).logits
    return logits[0, len(prompt) - 1 :].log_softmax(-1)


def check(folder, reference=None, **settings):
    engine = small_engine(folder, **settings)
    assert engine.tier == "general"
    tokens = generate(engine, scored_request(PROMPT))
    assert_same_logits(reference or folder, PROMPT, tokens, eager_logprobs)


@pytest.mark.parametrize("model_type", SAMPLE)
def test_logits_match_through_a_hand_off_and_after_a_prefix_hit(saved, model_type):
    folder, branch = saved(model_type), PROMPT[:40] + ids(9, seed=1)

    async def scenario(prefill, decode):
        handed_off = await decode.generate(scored_request(PROMPT), prefill)
        assert decode.prompt_tokens("fetched") == len(PROMPT) - 1
        branched = await decode.generate(scored_request(branch))
        assert decode.prompt_tokens("local") == 32
        return handed_off, branched

    engines = [small_engine(folder, options=ConfigOptions("transformers")) for _ in range(2)]
    assert engines[0].tier == "general" and not engines[0].fell_back
    for prompt, tokens in zip([PROMPT, branch], with_nodes(engines, scenario), strict=True):
        assert_same_logits(folder, prompt, tokens, eager_logprobs)


def test_the_sweep_serves_a_mixed_batch_and_can_tell_wrong_logits(saved, monkeypatch):
    assert try_checkpoint(saved("gpt2")).verdict == "general"
    monkeypatch.setattr("batonkv.bench.architectures.trial.TOLERANCE", 1e-9)
    assert try_checkpoint(saved("gpt2")).verdict == "WRONG"


def test_logits_match_on_the_reference_kernels(saved):
    check(saved("granitemoe"), kernels="reference")


def test_a_family_forced_onto_it_runs_on_our_kernels_and_shares_no_kv(tiny_model):
    general = small_engine(tiny_model, options=ConfigOptions("transformers"))
    assert_same_logits(tiny_model, PROMPT, generate(general, scored_request(PROMPT)))
    assert general.fingerprint.kv_layout != small_engine(tiny_model).fingerprint.kv_layout

    model = general.runner._model
    kinds = {type(module) for module in model._network.modules()}
    assert kinds >= {modules.RmsNorm, modules.GatedMlp, modules.RotaryAttention}
    assert torch.nn.Linear not in kinds
    assert sorted(len(each.parts) for each in model.projections) == [1] * 5 + [2, 2, 3, 3]


@pytest.mark.parametrize(
    ("model_type", "keys", "is_ours"),
    [
        ("olmo", {}, True),
        ("olmo", {"clip_qkv": 0.5}, False),
        ("helium", {}, False),  # it turns neighbours, not halves
        ("ministral3", {}, False),  # it scales the queries of far positions
    ],
)
def test_attention_becomes_ours_only_if_it_does_no_more(saved, tmp_path, model_type, keys, is_ours):
    folder = edited_copy(saved(model_type), tmp_path / "model", **keys)
    engine = small_engine(folder)
    kinds = {type(module) for module in engine.runner._model._network.modules()}
    assert (modules.RotaryAttention in kinds) == is_ours
    assert_same_logits(folder, PROMPT, generate(engine, scored_request(PROMPT)), eager_logprobs)


def test_pickled_shards_load(saved, tmp_path):
    network = transformers.AutoModelForCausalLM.from_pretrained(saved("gpt_neox"))
    tensors = network.state_dict()
    places = {name: f"pytorch_model-{i % 2}.bin" for i, name in enumerate(tensors)}
    for shard in set(places.values()):
        torch.save({n: t for n, t in tensors.items() if places[n] == shard}, tmp_path / shard)
    index = {"metadata": {}, "weight_map": places}
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    network.config.save_pretrained(tmp_path)
    save_byte_tokenizer(tmp_path)
    check(tmp_path, saved("gpt_neox"))


def test_json_files_may_have_a_byte_order_mark(saved, tmp_path):
    network = transformers.AutoModelForCausalLM.from_pretrained(saved("gpt2"))
    network.save_pretrained(tmp_path, max_shard_size="200KB")
    for name in "config.json", "generation_config.json", "model.safetensors.index.json":
        (tmp_path / name).write_text((tmp_path / name).read_text(), "utf-8-sig", newline="\r\n")
    save_byte_tokenizer(tmp_path)
    check(tmp_path, saved("gpt2"))


def test_a_config_that_asks_for_other_outputs_is_served(saved, tmp_path):
    keys = {"return_dict": False, "output_router_logits": True, "output_hidden_states": True}
    check(edited_copy(saved("granitemoe"), tmp_path, **keys), saved("granitemoe"))


def test_an_adapter_that_lies_in_the_folder_is_not_applied(saved, tmp_path):
    save_adapter(saved("olmo2"), edited_copy(saved("olmo2"), tmp_path))
    check(tmp_path, saved("olmo2"))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_narrow_and_made_up_weights_run(saved, dtype, load_format):
    engine = small_engine(saved("qwen2_moe"), dtype=dtype, load_format=load_format)
    for token in generate(engine, scored_request(PROMPT)):
        assert sum(math.exp(score) for _, score in token.logprobs.top) == pytest.approx(1, 1e-3)


_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_TOWER |= {"num_attention_heads": 1, "image_size": 28, "patch_size": 14}
_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1}
_QWEN_TOWER |= {"out_hidden_size": 64}
_THREE_AXES = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}


@pytest.mark.parametrize(
    ("wrapper", "text", "tower"),
    [
        ("llava", "llama", _TOWER),
        ("mistral3", "mistral", _TOWER),
        ("idefics3", "llama", _TOWER),
        ("qwen2_5_vl", "qwen2_5_vl_text", _QWEN_TOWER),
        ("qwen3_vl", "qwen3_vl_text", _QWEN_TOWER),
    ],
)
def test_a_multimodal_wrapper_serves_its_text(tmp_path, wrapper, text, tower):
    keys = tiny_config(text).to_dict() | {"initializer_range": 0.2}
    keys |= {"rope_parameters": dict(_THREE_AXES)} if "_vl" in text else {}
    config = transformers.AutoConfig.for_model(wrapper, text_config=keys, vision_config=dict(tower))
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    save_byte_tokenizer(tmp_path)
    check(tmp_path)
