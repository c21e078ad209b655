"""Each lineage, as a tiny random model in `LLM`, against transformers' processor and model."""

import json
import logging

import pytest
import torch
from safetensors.torch import load_file, save_file

from batonkv.checkpoint.checkpoint import Checkpoint
from batonkv.checkpoint.reading import ConfigOptions
from batonkv.common.errors import RequestError
from batonkv.engine import LLM, LoRARequest, SamplingParams
from batonkv.engine.engine import load_engine
from batonkv.engine.settings import EngineSettings
from batonkv.text.loading import load_grammar_tokenizer
from support.adapters import save_adapter
from support.vision import IMAGE, RECIPES, Reference, asked, data_url, noise, save_vision_model

SCORED = SamplingParams(temperature=0, max_tokens=5, ignore_eos=True, logprobs=8)
SMALL = {"dtype": "float32", "threads": 1, "num_blocks": 96}
# The second's images begin past a window's reach, and one of them comes twice.
CHATS = [
    [asked(noise(0), "What is this?")],
    [
        asked("Tell these two apart, if you can:", noise(1, (20, 45)), noise(2), "Well?"),
        {"role": "assistant", "content": "No."},
        asked(noise(2)),
    ],
]
# Of those that always run.
RELATIVES = "smolvlm", "pixtral", "mistral4", "qwen2_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5_moe"
LINEAGES = [pytest.param(n, marks=[pytest.mark.real] * (n in RELATIVES)) for n in RECIPES]


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp("gemma3"), "gemma3")


def answers(llm, chats, params=SCORED):
    return llm.chat(chats, params, use_tqdm=False)


def assert_same_scores(reference, chat, result, tolerance=1e-3):
    for choice in result.outputs:
        expected = reference.logprobs(chat, result.prompt_token_ids, choice.token_ids)
        for theirs, ours in zip(expected, choice.logprobs, strict=True):
            scores = [each.logprob for each in ours.values()]
            assert scores == pytest.approx(theirs[list(ours)].tolist(), abs=tolerance)


@pytest.mark.parametrize("name", LINEAGES)
def test_a_lineage_matches_transformers_in_chunks_and_from_the_cache(tmp_path, name):
    reference = Reference(save_vision_model(tmp_path, name), name)
    llm = LLM(tmp_path, max_num_batched_tokens=75 if "gemma4" in name else 19, **SMALL)
    for chat, result in zip(CHATS, answers(llm, CHATS), strict=True):
        assert_same_scores(reference, chat, result)

    if "qwen3_5" in name:  # a state is saved where a second prompt leaves the first
        answers(llm, [[asked(noise(0), "!")]])
    # The hit may end inside the image. Another image of that size has the same tokens, and no hit.
    same, other = [asked(noise(0), "?")], [asked(noise(3), "?")]
    for chat, result in zip([same, other], answers(llm, [same, other]), strict=True):
        assert_same_scores(reference, chat, result)
        assert (result.num_cached_tokens > result.prompt_token_ids.index(IMAGE)) == (chat is same)


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"kernels": "reference"}, 1e-3),
        ({"model_impl": "transformers"}, 1e-3),
        ({"dtype": "bfloat16", "block_size": 5}, 0.25),
        ({"kv_cache_dtype": "fp8"}, 0.6),
        pytest.param({"tensor_parallel_size": 2}, 1e-3, marks=pytest.mark.real),
    ],
    ids=str,
)
def test_images_attend_both_ways_on_every_tier_and_layout(gemma, settings, tolerance):
    (result,) = answers(LLM(gemma, **SMALL | settings), CHATS[1])
    assert_same_scores(Reference(gemma, "gemma3"), CHATS[1], result, tolerance)


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5"])
def test_preemption_choices_and_drafts_keep_positions_and_run_the_tower_once(tmp_path, name):
    reference = Reference(save_vision_model(tmp_path, name), name)
    llm = LLM(tmp_path, **SMALL | {"num_blocks": 9, "speculative_tokens": 3})
    chats = [[asked(noise(seed % 2), f"Number {seed}")] for seed in range(3)]
    loops = {5: 100.0}  # so that there is something to draft
    params = SamplingParams(n=2, max_tokens=40, ignore_eos=True, logprobs=8, logit_bias=loops)
    for chat, result in zip(chats, answers(llm, chats, params), strict=True):
        assert_same_scores(reference, chat, result)
    assert llm._scheduler.preemptions and llm._scheduler.drafter.accepted
    assert llm._images._vision.images == 2


def test_llm_takes_pil_images_in_vllms_two_ways(gemma):
    llm, picture = LLM(gemma, **SMALL), noise(0)
    parts = [{"type": "image_pil", "image_pil": picture}, {"type": "text", "text": "What is this?"}]
    by_url, by_object = answers(llm, [CHATS[0], [{"role": "user", "content": parts}]])
    text = "<|im_start|>user<start>What is this?<|im_end|><|im_start|>assistant"
    prompts = [
        {"prompt": text, "multi_modal_data": {"image": i}} for i in (picture, [data_url(picture)])
    ]
    for result in by_object, *llm.generate(prompts, SCORED, use_tqdm=False):
        assert result.prompt_token_ids == by_url.prompt_token_ids
        assert result.outputs[0].token_ids == by_url.outputs[0].token_ids
    for media, problem in [
        ({"image": [picture] * 2}, "must hold <start> once for each of its 2 images"),
        ({"image": 3}, "must be a PIL image or a URL"),
        ({"video": picture}, 'only "image"'),
    ]:
        with pytest.raises(RequestError, match=problem):
            llm.generate({"prompt": text, "multi_modal_data": media})


def test_a_placeholder_in_a_users_text_takes_no_images_place(gemma):
    llm = LLM(gemma, **SMALL)
    chat = [asked("<start><image> is a tag.", noise(0))]
    first, second = answers(llm, [chat, [asked("<start><image> is a tag.", noise(1))]])
    assert first.prompt.startswith("<|im_start|>user <start><image> is a tag.\n\n<start><image>")
    assert first.outputs[0].logprobs != second.outputs[0].logprobs


def test_the_tower_has_a_digest_of_its_own_and_leaves_the_fingerprint_alone(tmp_path):
    def engine(**options):
        return load_engine(
            Checkpoint.open(tmp_path, ConfigOptions(**options)), EngineSettings(**SMALL)
        )

    save_vision_model(tmp_path, "gemma3")
    whole, text_only = engine(), engine(language_model_only=True)
    tensors = load_file(path := tmp_path / "model.safetensors")
    name = next(name for name in tensors if "projection_weight" in name)
    save_file(tensors | {name: torch.ones_like(tensors[name])}, path)
    retrained = engine()
    assert whole.fingerprint == text_only.fingerprint == retrained.fingerprint
    assert len({whole.limits.tower, retrained.limits.tower} - {""}) == 2 and not text_only.vision


@pytest.mark.parametrize("lack", ["tensor", "processor"])
def test_a_checkpoint_without_its_tower_still_serves_text_and_says_so(tmp_path, caplog, lack):
    save_vision_model(tmp_path, "gemma3")
    if lack == "tensor":
        tensors = load_file(path := tmp_path / "model.safetensors")
        save_file({name: each for name, each in tensors.items() if "projector" not in name}, path)
    else:
        (tmp_path / "preprocessor_config.json").write_text(json.dumps([]))
    with caplog.at_level(logging.WARNING):
        llm = LLM(tmp_path, **SMALL)
    assert "only this model's text is served" in caplog.text and lack in caplog.text
    assert answers(llm, [asked("Hello")])[0].outputs[0].token_ids
    with pytest.raises(RequestError, match="only text is supported"):
        answers(llm, CHATS[0])


def test_every_json_file_may_have_a_byte_order_mark(tmp_path):
    reference = Reference(save_vision_model(tmp_path, "gemma3"), "gemma3")
    for path in tmp_path.glob("*.json"):
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    assert_same_scores(reference, CHATS[0], answers(LLM(tmp_path, **SMALL), CHATS[0])[0])
    assert load_grammar_tokenizer(tmp_path, 2).vocab_size > IMAGE


def test_an_adapter_that_was_trained_on_the_tower_too_says_so(gemma, tmp_path, caplog):
    llm = LLM(gemma, enable_lora=True, **SMALL)
    for name, targets in ("text", r".*language_model.*q_proj"), ("both", ["q_proj"]):
        lora = LoRARequest(
            name, 1, str(save_adapter(gemma, tmp_path / name, target_modules=targets))
        )
        llm.chat(CHATS[0], SCORED, use_tqdm=False, lora_request=lora)
        assert ("changes the vision tower" in caplog.text) == (name == "both")


def test_made_up_weights_take_images(gemma):
    assert answers(LLM(gemma, load_format="dummy", **SMALL), CHATS[0])[0].outputs[0].token_ids
