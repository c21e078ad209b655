"""`LLM` with more adapters than slots gives peft's logprobs, on each backend, tier and rank."""

import os

import psutil
import pytest
import torch

from batonkv.common.errors import RequestError, StartupError
from batonkv.engine import LLM, LoRARequest, SamplingParams
from batonkv.engine.execution.lora import Adapters
from batonkv.engine.execution.runner import Runner
from support.adapter_folder import WEIGHTS, ManyAdapters
from support.adapters import peft_reference, save_adapter
from support.models import assert_greedy, ids

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

PROMPT = ids(20)
GREEDY = SamplingParams(max_tokens=4, temperature=0, logprobs=0, ignore_eos=True)


@pytest.fixture(scope="module")
def many(tiny_model, tmp_path_factory):
    return ManyAdapters(tiny_model, tmp_path_factory.mktemp("many"), 200)


def small_llm(model, **settings):
    small = {"dtype": "float32", "threads": 1, "num_blocks": 64, "max_model_len": 64}
    return LLM(model, **small | {"enable_lora": True, "max_lora_rank": 8} | settings)


def answers(llm, folders, params=GREEDY):
    choices = [folder and LoRARequest(folder.name, 1, folder) for folder in folders]
    return llm.generate([PROMPT] * len(folders), params, lora_request=choices, use_tqdm=False)


def assert_matches_peft(llm, many, names):
    for name, answer in zip(names, answers(llm, [many.folder / n for n in names]), strict=True):
        tokens, scores = answer.outputs[0].token_ids, answer.outputs[0].logprobs
        ours = [each[token].logprob for token, each in zip(tokens, scores, strict=True)]
        theirs = many.logprobs(name, PROMPT, tokens).amax(-1).tolist()
        assert ours == pytest.approx(theirs, abs=3e-4), name


def test_200_adapters_match_peft_in_captured_steps_of_16(tiny_model, many, monkeypatch):
    llm, mixes, launch = small_llm(tiny_model), [], Runner.launch

    def counting(runner, step):
        mixes.append(len({chunk.adapter for chunk in step.chunks}))
        return launch(runner, step)

    monkeypatch.setattr(Runner, "launch", counting)
    monkeypatch.setattr("batonkv.models.decoder.Decoder.forward", None)  # so only replays work
    assert_matches_peft(llm, many, many.names)
    assert max(mixes) == 16 and mixes.count(16) > len(mixes) / 2


@pytest.mark.parametrize(
    "settings",
    [
        {"kernels": "reference"},
        {"model_impl": "transformers"},
        {"speculative_tokens": 3, "num_blocks": 3, "max_num_batched_tokens": 7},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_a_slot_keeps_nothing_of_the_adapter_before(tiny_model, many, settings):
    assert_matches_peft(small_llm(tiny_model, max_loras=2, **settings), many, many.names[:12])


def test_whole_heads_come_and_go(tiny_model, many, tmp_path):
    llm = small_llm(tiny_model, max_loras=1)
    headed = save_adapter(tiny_model, tmp_path, modules_to_save=["lm_head"])
    tokens = answers(llm, [headed])[0].outputs[0].token_ids
    assert peft_reference(headed)(tiny_model, PROMPT, tokens).argmax(-1).tolist() == tokens
    assert_matches_peft(llm, many, many.names[2:3])


def first_factor(change):
    return lambda tensors: tensors.update({(name := min(tensors)): change(tensors[name])})


def test_a_broken_adapter_is_refused_by_its_cause_and_the_engine_goes_on(tiny_model, many):
    llm = small_llm(tiny_model, max_loras=2)
    cut, huge = many.write("cut", 0), many.write("huge", 0)
    os.truncate(cut / WEIGHTS, 1000), os.truncate(huge / WEIGHTS, 2**25)
    for folder, cause in [
        (cut, "damaged or truncated"),
        (huge, "too large"),
        (many.write("nan", 0, first_factor(lambda t: t * torch.nan)), "lora_A.* is not finite"),
        (many.write("shape", 0, first_factor(lambda t: t[1:])), "lora_A.* has shape"),
        (many.write("whole", 0, first_factor(lambda t: t.int())), "torch.int32"),
        (many.write("half", 0, lambda tensors: tensors.pop(max(tensors))), "lacks the tensor"),
        (
            save_adapter(tiny_model, many.folder / "wide", r=9),
            "rank is 9, but --max-lora-rank is 8",
        ),
        (many.folder / "absent", "does not exist"),
    ]:
        with pytest.raises(RequestError, match=f"^lora_request: .*{cause}"):
            answers(llm, [many.folder / "a0", folder, many.folder / "a1"])
    assert_matches_peft(llm, many, many.names[:4])


def test_an_adapter_that_overflows_spoils_no_neighbour(tiny_model, many):
    def enlarge(tensors):
        tensors.update({name: tensor * 1e30 for name, tensor in tensors.items()})

    llm, wild = small_llm(tiny_model), many.write("wild", 0, enlarge)
    for params in SamplingParams(top_p=0.9, logprobs=2), GREEDY:
        _, tame, plain = answers(llm, [wild, many.folder / "a0", None], params)
    many.assert_greedy("a0", PROMPT, tame.outputs[0].token_ids)
    assert_greedy(tiny_model, PROMPT, plain.outputs[0].token_ids)


def test_weights_that_change_after_their_digest_was_taken_are_not_used(
    tiny_model, many, monkeypatch
):
    llm, folder, load = small_llm(tiny_model), many.write("racing", 0), Adapters.load
    monkeypatch.setattr(Adapters, "load", lambda *args: many.write("racing", 4) and load(*args))
    with pytest.raises(RequestError, match="has changed"):
        answers(llm, [folder])
    assert_matches_peft(llm, many, ["racing"])


def test_bad_choices_are_named(llm, many):
    one = LoRARequest("a0", 1, many.folder / "a0")
    for choice, cause in [(one, "enable_lora"), ([one] * 2, "2 were given"), ("a", "must be a")]:
        with pytest.raises(RequestError, match=f"^lora_request: .*{cause}"):
            llm.chat([{"role": "user", "content": "Hello"}], lora_request=choice)


def test_two_ranks_serve_adapters_and_end_with_their_llm(tiny_model, many):
    before = set(psutil.Process().children())
    llm = small_llm(tiny_model, tensor_parallel_size=2, max_loras=3)
    try:
        (rank,) = set(psutil.Process().children()) - before
        assert_matches_peft(llm, many, many.names[:8])
        assert_greedy(tiny_model, PROMPT, answers(llm, [None])[0].outputs[0].token_ids)
        with pytest.raises(StartupError, match=r"close\(\)"):
            small_llm(tiny_model, tensor_parallel_size=2)
    finally:
        llm.close()
    assert not rank.is_running() and not torch.distributed.is_initialized()
    with pytest.raises(RuntimeError, match="closed"):
        answers(llm, [None])
