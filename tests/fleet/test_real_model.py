"""SmolLM2-135M-Instruct against transformers, by every path that a request can take."""

import functools
import importlib.util
from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import AutoTokenizer

from support.fleet import cached_tokens, serve, token_ids
from support.models import REAL_MODEL, assert_greedy, reference_logprobs
from support.programs import unavailable

TOKENS = 20
CHATS = [
    "Hi",
    "What is the capital of Australia, and why was it chosen?",
    "Write a haiku about a relay race.",
    "Translate into French: the library opens at nine.",
    "List three uses for a paper clip.",
    "What is 17 * 23? Show your working.",
    "¿Cuál es el río más largo de América del Sur?",
    "请用一句话介绍长城。",
    "Explain what this does:\n\n```sql\nSELECT a, COUNT(*) FROM t GROUP BY a;\n```",
    "Summarise: " + "The tide came in, the boats rose, and the harbour filled with noise. " * 12,
]
TEXTS = [
    "The",
    "Once upon a time, in a village at the edge of a forest,",
    'def fibonacci(n):\n    """Return the nth Fibonacci number."""\n',
    "1, 1, 2, 3, 5, 8, 13, 21,",
    '{"name": "widget", "tags": ["a", "b"], "price":',
    "   \n\n\t  indented",
    "Owls 🦉 and rockets 🚀 have in common that",
    "Der Zug nach Hamburg fährt heute",
    "#include <stdio.h>\n\nint main(void) {\n",
    "".join(f"Row {i}: the value is {i * i}.\n" for i in range(1, 20)),
]


@pytest.fixture(scope="module")
def prompts():
    tokenizer = AutoTokenizer.from_pretrained(REAL_MODEL)
    turns = [[{"role": "user", "content": text}] for text in CHATS]
    chats = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    return [tokenizer.encode(text) for text in chats + TEXTS]


@functools.cache
def check(prompt, output):
    assert_greedy(REAL_MODEL, list(prompt), list(output))


def ask_all(server, prompts, **options):
    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(lambda prompt: server.complete(prompt, TOKENS, **options), prompts))


def assert_all_greedy(server, prompts):
    replies = ask_all(server, prompts)
    for prompt, reply in zip(prompts, replies, strict=True):
        assert len(token_ids(reply)) == TOKENS
        check(tuple(prompt), tuple(token_ids(reply)))
    return replies


@pytest.mark.real
def test_on_one_node_cold_and_then_warm(prompts):
    with serve(REAL_MODEL) as server:
        assert_all_greedy(server, prompts)
        warm = assert_all_greedy(server, prompts)
    assert list(map(cached_tokens, warm)) == [(len(p) - 1) // 16 * 16 for p in prompts]


@pytest.mark.parametrize("transport", ["tcp", pytest.param("nixl", marks=pytest.mark.real)])
def test_through_a_prefill_node_in_small_chunks(prompts, transport):
    if transport == "nixl" and not importlib.util.find_spec("nixl"):
        unavailable("NIXL is not installed")
    flags = "--prefill=1", "--decode=1", "--disaggregate=always", "--max-num-batched-tokens=24"
    with serve(REAL_MODEL, *flags, "--kv-transport", transport) as server:
        assert_all_greedy(server, prompts)
        [decode] = server.nodes("decode")
        assert decode.prompt_tokens("computed") == len(prompts)
        assert decode.metric("batonkv_kv_transfer_bytes_total", transport=transport) > 0


@pytest.mark.real
def test_under_preemption(prompts):
    """The router holds back what would not fit, so only a lesser request is preempted."""
    with serve(REAL_MODEL, "--num-blocks=20") as server:
        with server.stream(prompts[0], 200, priority=1) as lesser:
            lesser.read(1)
            assert_all_greedy(server, prompts)
            assert len(lesser.read().tokens[0]) == 200
        assert_greedy(REAL_MODEL, prompts[0], lesser.tokens[0])
        assert server.nodes()[0].metric("vllm:num_preemptions_total") > 0


@pytest.mark.real
def test_16_bit_logprobs_stay_close_to_float32s(prompts):
    """The tolerance that the documents state."""
    with serve(REAL_MODEL, "--dtype=auto") as server:
        assert server.cluster()["nodes"][0]["fingerprint"]["dtype"] == "bfloat16"
        replies = ask_all(server, prompts, logprobs=0)
    errors = []
    for prompt, reply in zip(prompts, replies, strict=True):
        output, ours = token_ids(reply), reply.json()["choices"][0]["logprobs"]["token_logprobs"]
        theirs = reference_logprobs(REAL_MODEL, prompt, output)[range(TOKENS), output].tolist()
        errors += [abs(a - b) for a, b in zip(ours, theirs, strict=True)]
    print(f"largest error {max(errors):.4f}, mean {sum(errors) / len(errors):.4f}")
    assert max(errors) < 0.25
    assert sum(errors) / len(errors) < 0.025
