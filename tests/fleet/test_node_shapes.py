"""Real processes on gloo, in every shape: alone, and handing KV to each other."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import product

import pytest

from support.adapter_folder import ManyAdapters
from support.families import save_family
from support.fleet import GREEDY, eventually, router, token_ids, wait_linked
from support.hybrids import save_hybrid
from support.lineages import save_lineage
from support.machines import machines
from support.models import assert_greedy, ids
from support.redis import RedisServer
from support.vision import Reference, asked, noise, save_vision_model

pytestmark = pytest.mark.real
SMALL = "--max-model-len=512", "--max-num-batched-tokens=32", "--max-num-seqs=8"
PATIENT = "--node-timeout=60"
# Each has its number of machines first.
ONE, STAGES, BOTH = (1,), (2, "-pp=2"), (2, "-pp=2", "-tp=2", "--pipeline-layers=1,2")
EXPERTS, REPLICAS = (2, "-tp=2", "-ep"), (2, "-dp=2", "-ep")
FOUR_HOLDERS, SPLIT_REPLICAS = (2, "-tp=4", "-ep"), (2, "-tp=2", "-dp=2", "-ep")
MODELS = {
    "dense": lambda folder: save_family(folder, "llama3", num_hidden_layers=3),
    "windows": lambda folder: save_lineage(folder, "gpt_oss", num_hidden_layers=3),
    "latent": lambda folder: save_lineage(folder, "deepseek_v3", num_hidden_layers=3),
    "hybrid": lambda folder: save_hybrid(folder, "qwen3_5_moe_text"),
}
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2}
GEMMA_EXPERTS |= {"moe_intermediate_size": 32}
SAMPLED = {"temperature": 1, "seed": 7, "n": 2, "repetition_penalty": 1.2}
GRAMMAR = {"structured_outputs": {"regex": "[ab]{9}"}, "ignore_eos": False}


@contextmanager
def nodes(model, *roles_and_shapes, flags=()):
    """Their leaders, each with the number of its replicas."""
    with ExitStack() as stack:
        leaders = []
        for role, (count, *shape) in roles_and_shapes:
            own = *SMALL, "--rank-timeout=60", *shape, *flags
            leaders.append(stack.enter_context(machines(role, model, count, *own))[0])
            leaders[-1].replicas = 2 if "-dp=2" in shape else 1
        yield [each.wait_ready() for each in leaders]


@contextmanager
def front_of(model, *leaders, flags=()):
    with router(model, leaders, "--disaggregate=always", PATIENT, *flags) as front:
        wait_linked(front, sum(each.replicas for each in leaders))
        yield front


def answers(front, salt):
    """All at once, so that stages and replicas have several steps to share."""

    def ask(number):
        options = [{}, SAMPLED, GRAMMAR, {}][number]
        reply = front.complete(ids(70 + number, number), 20, cache_salt=salt, **options)
        return [choice["token_ids"] for choice in reply.json()["choices"]]

    with ThreadPoolExecutor(4) as threads:
        return list(threads.map(ask, range(4)))


@pytest.mark.parametrize(
    ("name", "holders", "receivers", "transport"),
    [
        ("dense", [BOTH], [STAGES], "tcp"),
        ("latent", [BOTH], [STAGES, REPLICAS], "tcp"),
        ("latent", [EXPERTS, REPLICAS], [FOUR_HOLDERS], "tcp"),
        ("hybrid", [BOTH], [STAGES, REPLICAS], "tcp"),
        ("hybrid", [EXPERTS], [SPLIT_REPLICAS], "tcp"),
        ("windows", [STAGES], [REPLICAS], "nixl"),
    ],
    ids=["dense", "latent-stages", "latent-experts", "hybrid-stages", "hybrid-experts", "windows"],
)
def test_every_shape_and_pair_gives_the_single_rank_tokens(
    tmp_path, name, holders, receivers, transport
):
    model, flags = MODELS[name](tmp_path), [f"--kv-transport={transport}"]
    prefills, decodes = ([ONE, *shapes] for shapes in (holders, receivers))
    roles = *product(["prefill"], prefills), *product(["decode"], decodes)
    with nodes(model, *roles, flags=flags) as leaders:
        expected = None
        for number, leader in enumerate(leaders):
            with front_of(model, leader) as front:
                alone = answers(front, f"alone {number}")
            expected = expected or alone
            assert alone == expected, roles[number]
        assert_greedy(model, ids(70), expected[0][0])
        for prefill, decode in product(leaders[: len(prefills)], leaders[len(prefills) :]):
            fetched = decode.prompt_tokens("fetched")
            with front_of(model, prefill, decode) as front:
                assert answers(front, prefill.url + decode.url) == expected
            handed_over = 4 * 64 if name == "hybrid" else 69 + 70 + 71 + 72
            assert decode.prompt_tokens("fetched") - fetched == handed_over
            assert decode.metric("batonkv_kv_transfer_blocks_total", transport=transport)


def test_replicas_are_nodes_with_caches_and_adapters_of_their_own(tmp_path):
    model = save_family(tmp_path / "model", "qwen3-moe")
    adapters = ManyAdapters(model, tmp_path, 2, [{"r": 4, "target_modules": ["q_proj", "o_proj"]}])
    with RedisServer() as redis:
        redis.start()
        flags = f"--lora-dir={adapters.folder}", f"--redis-url={redis.url}"
        with (
            nodes(model, ("decode", (2, "-pp=2", *REPLICAS[1:])), flags=flags) as (leader,),
            front_of(model, leader, flags=flags) as front,
        ):
            urls = [leader.url, f"{leader.url}/replicas/1"]
            assert [each.url for each in front.nodes()] == urls
            assert front.metric("batonkv_nodes") == 1

            def ask(number):
                reply = front.complete(ids(60, number), 60, model=(name := f"a{number % 2}"))
                return name, token_ids(reply), reply.headers["x-batonkv-decode-node"]

            with ThreadPoolExecutor(8) as threads:
                replies = list(threads.map(ask, range(8)))
            for number, (name, tokens, _) in enumerate(replies):
                adapters.assert_greedy(name, ids(60, number), tokens)
            assert {url for *_, url in replies} == set(urls)
            for engine in "01":
                assert leader.metric("vllm:generation_tokens_total", engine=engine)
                assert leader.metric("batonkv_redis_up", engine=engine)
            eventually(lambda: ask(3) and leader.metric("vllm:prefix_cache_hits_total"))
            assert leader.metric("batonkv_rank_steps_total", kind="idle")


@pytest.mark.parametrize(
    ("name", "text", "flags"),  # Gemma's image must fit in one step
    [("qwen3_5_moe", {}, []), ("gemma4", GEMMA_EXPERTS, ["--max-num-batched-tokens=80"])],
)
def test_images_pass_through_stages_of_the_first_replica(tmp_path, name, text, flags):
    model, shape = save_vision_model(tmp_path, name, **text), (2, "-pp=2", *REPLICAS[1:], *flags)
    with nodes(model, ("decode", shape)) as (leader,), front_of(model, leader) as front:
        messages = [asked(noise(0), "What is in this picture?")]
        reply = front.post("/v1/chat/completions", messages=messages, max_tokens=6, **GREEDY)
        assert reply.headers["x-batonkv-decode-node"] == leader.url, reply.text
    prompt = reply.json()["prompt_token_ids"]
    Reference(model, name).assert_greedy(messages, prompt, token_ids(reply))
