"""A drafter with weights changes how many steps an answer takes, and nothing else."""

import json
import shutil
from random import Random

import pytest
from llguidance import LLMatcher

from batonkv.common.errors import StartupError
from batonkv.engine import LLM, SamplingParams
from batonkv.kernels.cpu.backend import CpuBackend
from batonkv.protocol.generation import Request, Sampling
from support.batch_run import BatchRun
from support.drafters import save_eagle3, save_with_mtp
from support.hybrids import save_hybrid
from support.models import TINY_EOS, TINY_VOCAB, ids, save_tiny_model
from support.nodes import assert_same_logits, scored_request, small_engine, with_nodes

SMALL = {"block_size": 4, "num_blocks": 400, "max_num_seqs": 24}
FEW = dict.fromkeys([10, 11, 12], 50.0)
GRAMMAR = LLMatcher.grammar_from_regex("(ab|ba[cd]){3,9}")
OPTIONS = [
    {"temperature": 0},
    {"temperature": 0.8, "top_p": 0.9, "n": 2},
    {"temperature": 0, "repetition_penalty": 1.1, "frequency_penalty": 0.1},
    {"temperature": 1, "stop_token_ids": frozenset([10]), "min_tokens": 9, "logit_bias": FEW},
    {"temperature": 0, "logit_bias": FEW, "bad_words": [[10, 10], [11, 12]]},
    {"temperature": 1, "grammar": GRAMMAR, "stop_token_ids": frozenset([1, TINY_EOS])},
    {"temperature": 0, "beam_search": True, "n": 2, "max_tokens": 4},
]


def random_requests(random, **always):
    def one():
        options = {"max_tokens": random.randint(12, 30)} | always | random.choice(OPTIONS)
        prompt = ids(random.randint(1, 50), seed=random.randrange(2))
        return Request(prompt=prompt, sampling=Sampling(seed=random.getrandbits(64), **options))

    return [one() for _ in range(random.randint(1, 4))]


def plain(choices):
    return [[(t.id, t.position, t.finish_reason) for t in tokens] for tokens in choices]


def same_tokens(engine, seeds, **always):
    """Drafts made and accepted, and preemptions. Each second round meets cached prefixes."""
    totals = []
    for seed in seeds:
        random = Random(seed)
        rounds = [random_requests(random, **always) for _ in range(2)]
        without = BatchRun(engine, drafter="ngram", speculative_tokens=0)
        expected = [plain(without(*requests)) for requests in rounds]
        run = BatchRun(engine, random.random() < 0.7, num_blocks=random.choice([26, 400]))
        assert [plain(run(*requests)) for requests in rounds] == expected, seed
        drafter = run.scheduler.drafter
        assert drafter.own.pool.num_active == 0
        totals.append((drafter.drafted, drafter.accepted, run.scheduler.preemptions))
    return map(sum, zip(*totals, strict=True))


@pytest.fixture(scope="module")
def own_drafter(tiny_model):
    return small_engine(tiny_model, speculative_config={"model": str(tiny_model)}, **SMALL)


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """It pads its vocabulary, and has room for fewer tokens than some sequences reach."""
    sizes = {"vocab_size": TINY_VOCAB + 5, "max_position_embeddings": 60, "num_hidden_layers": 1}
    return save_tiny_model(tmp_path_factory.mktemp("other"), "qwen2", seed=1, **sizes)


def test_a_model_that_drafts_for_itself_is_always_right(own_drafter, monkeypatch):
    """So its KV, noise, penalties and grammar are those that the drafts are checked with."""
    wrong, drafter = [], type(BatchRun(own_drafter).scheduler.drafter)
    monkeypatch.setattr(
        drafter,
        "judge",
        lambda self, sequence, right, real=drafter.judge: (
            wrong.extend([sequence] * (not right)),
            real(self, sequence, right),
        ),
    )
    _, accepted, preemptions = same_tokens(own_drafter, range(10))
    assert accepted > 400 and preemptions and not wrong


@pytest.mark.parametrize("kind", ["small", "small for a hybrid", "eagle3", "mtp"])
def test_wrong_drafts_leave_no_trace(tmp_path, tiny_model, other, kind, monkeypatch):
    model, config = tiny_model, {"model": str(other), "quantization": "int8"}
    if kind == "small for a hybrid":
        model = save_hybrid(tmp_path, "nemotron_h")
    elif kind != "small":
        is_mtp = kind == "mtp"
        head = (
            save_with_mtp(tmp_path, "qwen3_5_text") if is_mtp else save_eagle3(tmp_path, "authors")
        )
        model, config = head.model, head.config
    monkeypatch.setattr(CpuBackend, "prefers_lone_tokens", kind == "eagle3")  # as on a GPU
    engine = small_engine(model, speculative_config=config, **SMALL)
    drafted, accepted, _ = same_tokens(engine, range(5), logit_bias=FEW)
    assert 20 < accepted < drafted - 20


def test_n_grams_draft_under_a_grammar(tiny_model):
    engine = small_engine(tiny_model, speculative_config={"method": "ngram"})
    grammar = LLMatcher.grammar_from_regex("(abc[de]){9}")
    sampling = Sampling(max_tokens=50, seed=0, grammar=grammar, stop_token_ids={TINY_EOS})
    request = Request(prompt=ids(9), sampling=sampling)
    expected = plain(BatchRun(engine, speculative_tokens=0)(request))
    assert plain((run := BatchRun(engine))(request)) == expected and len(expected[0]) == 37
    assert 5 < run.scheduler.drafter.accepted < run.scheduler.drafter.drafted


def test_after_a_hand_off_the_drafter_reads_the_prompt_itself(tiny_model, own_drafter):
    request = scored_request(ids(70), 30)

    async def scenario(prefill, decode):
        tokens = await decode.generate(request, prefill)
        assert decode.prompt_tokens("fetched") == 69
        drafter = decode.node.core.scheduler.drafter
        assert drafter.accepted == drafter.drafted > 0 and drafter.seconds > 0
        return tokens

    engines = small_engine(tiny_model, block_size=4), own_drafter
    assert_same_logits(tiny_model, request.prompt, with_nodes(engines, scenario))


def test_a_first_token_never_waits_for_the_drafter(own_drafter):
    """The second time, as after a hand-off, only the prompt's last token is computed."""
    request = Request(prompt=ids(41), sampling=Sampling(max_tokens=9, seed=0))
    (run := BatchRun(own_drafter))(request)
    run.steps.clear()
    run(request)
    first, *later = run.steps
    assert first.chunks[0].start == 40 and not first.drafter
    assert any(step.num_drafts for step in later)


def test_a_full_batch_costs_the_drafter_nothing(own_drafter):
    sampling = [Sampling(max_tokens=8 + 3 * i, seed=i) for i in range(8)]
    run = BatchRun(own_drafter, cheap_step_tokens=8)
    run(*(Request(prompt=ids(2, each.seed), sampling=each) for each in sampling))
    assert {len(step.chunks) for step in run.steps if step.drafter} <= {1, 2, 3, 4}
    assert any(step.num_drafts for step in run.steps)


def test_llm_takes_the_config(tiny_model, other, llm):
    config = {"method": "draft_model", "model": other, "draft_tensor_parallel_size": 1}
    drafting = LLM(tiny_model, dtype="float32", threads=1, speculative_config=config)
    params = SamplingParams(max_tokens=20, seed=1, ignore_eos=True)
    ours, theirs = (each.generate("Hi", params, use_tqdm=False)[0] for each in (drafting, llm))
    assert ours.outputs == theirs.outputs and drafting._scheduler.drafter.drafted


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"speculative_config": {}}, 'needs a "model"'),
        ({"speculative_config": {"method": "mtp", "model": "a/b"}}, 'takes no "model"'),
        ({"speculative_config": {"method": "eagle", "model": "a/b"}}, "'eagle' is none of"),
        ({"speculative_config": {"method": "mtp", "num_speculative_tokens": 0}}, ">= 1"),
        ({"speculative_config": {"method": "mtp", "quantization": "gguf"}}, "gguf"),
        ({"speculative_config": {"model": "/no/such"}}, "/no/such does not exist"),
        ({"speculative_config": {"method": "mtp"}, "speculative_tokens": 2}, "only one"),
    ],
)
def test_a_bad_config_is_refused(tiny_model, settings, said):
    with pytest.raises(StartupError, match=f"--speculative-config: .*{said}"):
        LLM(tiny_model, **settings)


def test_a_model_that_cannot_draft_is_refused(tmp_path, tiny_model):
    with pytest.raises(StartupError, match="recurrent layers cannot draft"):
        LLM(tiny_model, speculative_config={"model": save_hybrid(tmp_path / "a", "qwen3_5_text")})
    path = shutil.copytree(tiny_model, tmp_path / "b") / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    vocab = tokenizer["model"]["vocab"]
    tokenizer["model"]["vocab"] = dict(zip(vocab, reversed(vocab.values()), strict=True))
    path.write_text(json.dumps(tokenizer))
    with pytest.raises(StartupError, match="another tokenizer"):
        LLM(tiny_model, speculative_config={"model": path.parent})
