"""The engine's sampling against transformers, through the offline `LLM`."""

import math
import subprocess
import sys
from collections import Counter
from functools import partial

import numpy
import pytest
import torch

from batonkv.common.errors import RequestError, StartupError
from batonkv.engine import LLM, SamplingParams
from support.models import (
    NEAR_TIE,
    TINY_EOS,
    TINY_VOCAB,
    assert_greedy,
    ids,
    reference_logprobs,
    reference_model,
)


def generate(llm, prompts, **params):
    return llm.generate(prompts, SamplingParams(**params), use_tqdm=False)


def tokens_of(results):
    return [output.token_ids for result in results for output in result.outputs]


def preemptions(llm):
    return llm._scheduler.preemptions


def test_a_batch_comes_back_in_order_and_leaves_the_pool_empty(cramped_llm, tiny_model):
    prompts = [ids(10 + 3 * seed, seed) for seed in range(12)]
    results = generate(cramped_llm, prompts, temperature=0, ignore_eos=True)
    assert [result.prompt_token_ids for result in results] == prompts
    for prompt, output in zip(prompts, tokens_of(results), strict=True):
        assert len(output) == 16
        assert_greedy(tiny_model, prompt, output)
    assert cramped_llm._scheduler.pool.num_active == 0


def test_prompts_and_chats_take_the_forms_that_vllm_takes(llm, capsys):
    params = SamplingParams(temperature=0, logprobs=2)
    (chat,) = llm.chat([{"role": "user", "content": "Hi"}], params)
    assert chat.prompt == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert "1/1" in capsys.readouterr().err
    forms = [chat.prompt, {"prompt": chat.prompt}, {"prompt_token_ids": chat.prompt_token_ids}]
    results = llm.generate(forms, [params] * 3) + llm.generate(chat.prompt_token_ids, params)
    (output,) = chat.outputs
    assert tokens_of(results) == [output.token_ids] * 4
    best = [scores[token] for scores, token in zip(output.logprobs, output.token_ids, strict=True)]
    assert {entry.rank for entry in best} == {1}
    assert output.cumulative_logprob == pytest.approx(sum(entry.logprob for entry in best))

    stop = next(letter for letter in output.text[2:] if letter.isascii())
    (stopped,) = generate(llm, chat.prompt, temperature=0, stop=stop)[0].outputs
    assert (stopped.text, stopped.stop_reason) == (output.text.partition(stop)[0], stop)
    with pytest.raises(RequestError, match="top_p"):
        generate(llm, "a", top_p=2)


def test_vllms_usual_arguments_work_and_a_seed_repeats_a_run(tiny_model):
    def run(seed):
        usual = {"trust_remote_code": True, "tensor_parallel_size": 1, "dtype": "float"}
        llm = LLM(tiny_model, seed=seed, num_blocks=8, threads=1, **usual)
        params = llm.get_default_sampling_params()
        params.max_tokens, params.ignore_eos = numpy.int64(9), True
        return tokens_of(llm.generate(["a", "a"], params, use_tqdm=False))

    first, second = run(0)
    assert len(first) == 9 and first != second and [first, second] == run(0) != run(1)


@pytest.mark.parametrize(
    "given",
    [
        {"quantization": "bitsandbytes"},
        {"tensor_parallel_size": 0},
        {"dtype": "int8"},
        {"block_size": 0},
        {"max_num_seqs": "8"},
        {"gpu_memory_utilization": 90},
    ],
)
def test_a_bad_argument_is_named_before_a_model_is_looked_for(given, tmp_path):
    with pytest.raises(StartupError, match=f"^{min(given)}: "):
        LLM(tmp_path, **given)


def test_importing_the_engines_settings_loads_no_torch():
    program = "import sys, batonkv.engine.settings; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.parametrize("filters", [{}, {"top_k": 9}, {"top_p": 0.6}, {"min_p": 0.2}])
def test_draws_follow_the_models_distribution(llm, tiny_model, filters):
    prompt, temperature = ids(5), 0.8
    shares = (reference_logprobs(tiny_model, prompt, [0])[0] / temperature).softmax(-1)
    ranked, order = shares.sort(descending=True)
    ranked[filters.get("top_k", TINY_VOCAB) :] = 0
    ranked[ranked.cumsum(0) - ranked >= filters.get("top_p", 2)] = 0
    ranked[ranked < filters.get("min_p", 0) * ranked[0]] = 0
    params = [
        SamplingParams(n=128, max_tokens=1, seed=seed, temperature=temperature, **filters)
        for seed in range(40)
    ]
    drawn = Counter(t for (t,) in tokens_of(llm.generate([prompt] * 40, params, use_tqdm=False)))
    seen = torch.tensor([drawn[token] for token in order.tolist()])
    expected = ranked / ranked.sum() * seen.sum()
    assert seen[expected == 0].sum() == 0
    common = expected >= 5  # the rare tokens share one cell
    cells = [*zip(seen[common], expected[common], strict=True)]
    if rare := expected[~common].sum():
        cells.append((seen[~common].sum(), rare))
    chi_square, freedom = sum((got - due) ** 2 / due for got, due in cells), len(cells) - 1
    assert chi_square < freedom + 4 * math.sqrt(2 * freedom)


@pytest.mark.parametrize(
    "asked",
    [
        {"repetition_penalty": 1.8},
        {"presence_penalty": -1.5},
        {"frequency_penalty": -0.9},
        {"logit_bias": {7: 6, 9: 5}, "frequency_penalty": 0.7, "presence_penalty": 0.4},
        {"logit_bias": {7: 6}, "repetition_penalty": 1.3, "frequency_penalty": 0.3},
    ],
)
def test_penalties_and_bias_change_logits_as_defined_also_after_preemption(
    llm, cramped_llm, tiny_model, asked
):
    prompts, before = [ids(20, seed) for seed in range(3)], preemptions(cramped_llm)
    params = {"temperature": 0, "max_tokens": 50, "ignore_eos": True}
    outputs = tokens_of(generate(llm, prompts, **params, **asked))
    assert outputs != tokens_of(generate(llm, prompts, **params))
    outputs += tokens_of(generate(cramped_llm, prompts, **params, **asked))
    assert preemptions(cramped_llm) > before
    for prompt, output in zip(prompts * 2, outputs, strict=True):
        with torch.no_grad():
            rows = reference_model(tiny_model)(torch.tensor([prompt + output[:-1]])).logits[0]
        for position, logits in enumerate(rows[len(prompt) - 1 :]):
            for token, bias in asked.get("logit_bias", {}).items():
                logits[token] += bias
            for token in {*prompt, *output[:position]}:
                logits[token] *= asked.get("repetition_penalty", 1) ** (
                    -1 if logits[token] > 0 else 1
                )
            for token, count in Counter(output[:position]).items():
                logits[token] -= asked.get("presence_penalty", 0)
                logits[token] -= asked.get("frequency_penalty", 0) * count
            assert logits.max() - logits[output[position]] <= NEAR_TIE


def test_an_engine_that_never_saw_a_request_continues_it_from_its_tokens(llm, monkeypatch):
    params = {"seed": 5, "max_tokens": 60, "repetition_penalty": 1.5, "frequency_penalty": 0.5}
    params["structured_outputs"] = {"regex": "([a-z][0-9]){20}"}
    (whole,) = tokens_of(generate(llm, ids(9), **params))
    resumed = partial(llm._generations.start, outputs={0: whole[:17]})
    monkeypatch.setattr(llm._generations, "start", resumed)
    assert tokens_of(generate(llm, ids(9), **params)) == [whole[17:]]


def test_min_tokens_holds_off_the_end_and_logprobs_ignore_the_bias(llm, tiny_model):
    (result,) = generate(llm, ids(5), logit_bias={TINY_EOS: 100}, min_tokens=3, logprobs=0, seed=0)
    (output,) = result.outputs
    assert (output.token_ids.index(TINY_EOS), output.finish_reason) == (3, "stop")
    expected = reference_logprobs(tiny_model, ids(5), output.token_ids)[3, TINY_EOS].item()
    assert output.logprobs[3][TINY_EOS].logprob == pytest.approx(expected, abs=1e-3)


def test_prompt_logprobs_match_transformers_in_chunks_cached_or_preempted(
    llm, cramped_llm, tiny_model
):
    short = [ids(length, length) for length in (30, 1, 2, 41, 100, 33)]
    for engine, prompts in [(llm, [*short, ids(700)] * 2), (cramped_llm, short * 2)]:
        results = generate(engine, prompts, prompt_logprobs=2, n=2, max_tokens=25, ignore_eos=True)
        for prompt, result in zip(prompts, results, strict=True):
            assert result.prompt_logprobs[0] is None and len(result.prompt_logprobs) == len(prompt)
            rows = reference_logprobs(tiny_model, prompt[:1], [*prompt[1:], 0])
            for token, scores, row in zip(
                prompt[1:], result.prompt_logprobs[1:], rows, strict=False
            ):
                assert scores.keys() == {token, *row.topk(2).indices.tolist()}
                assert all(abs(entry.logprob - row[i]) < 1e-3 for i, entry in scores.items())


def transformers_beams(model, prompt, stops, width, max_tokens, length_penalty, min_tokens):
    rows = reference_model(model).generate(
        torch.tensor([prompt]),
        do_sample=False,
        num_beams=width,
        num_return_sequences=width,
        max_new_tokens=max_tokens,
        min_new_tokens=min_tokens,
        length_penalty=length_penalty,
        eos_token_id=stops,
        pad_token_id=stops[0],
    )
    outputs = rows[:, len(prompt) :].tolist()
    return [row[: next((i + 1 for i, t in enumerate(row) if t in stops), None)] for row in outputs]


@pytest.mark.parametrize(
    ("width", "length_penalty", "min_tokens"), [(2, 1.0, 0), (4, 0.0, 0), (4, 1.1, 0), (6, 0.5, 4)]
)
def test_beam_search_returns_the_sequences_of_transformers(
    llm, cramped_llm, tiny_model, width, length_penalty, min_tokens
):
    prompts = [ids(length, length) for length in (1, 16, 37, 90)]
    stops = list(range(TINY_EOS, TINY_VOCAB, 17))  # so that beams end at different lengths
    settings = {"max_tokens": 24, "length_penalty": length_penalty, "min_tokens": min_tokens}
    expected = [
        beam
        for p in prompts
        for beam in transformers_beams(tiny_model, p, stops, width, **settings)
    ]
    assert len(set(map(len, expected))) > 1
    for engine in (llm, cramped_llm):
        results = generate(
            engine, prompts, use_beam_search=True, n=width, stop_token_ids=stops, **settings
        )
        assert tokens_of(results) == expected
        assert engine._scheduler.pool.num_active == 0


def test_beams_make_progress_in_a_pool_that_holds_only_one_without_a_prefix_cache(llm, tiny_model):
    tight = LLM(tiny_model, dtype="float32", threads=1, num_blocks=3, enable_prefix_caching=False)
    params = {"use_beam_search": True, "n": 3, "max_tokens": 9}
    assert tokens_of(generate(tight, ids(40), **params)) == tokens_of(
        generate(llm, ids(40), **params)
    )
