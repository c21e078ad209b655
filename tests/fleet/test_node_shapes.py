"""Real processes on gloo, in every shape: alone, and handing KV to each other."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support.adapter_folder import ManyAdapters
from support.families import save_family
from support.fleet import GREEDY, eventually, token_ids
from support.models import ids
from support.redis import RedisServer
from support.split_fleet import assert_shapes_agree, front_of, nodes
from support.vision import Reference, asked, noise, save_vision_model

pytestmark = pytest.mark.real
# Each has its number of machines first.
ONE, STAGES, BOTH = (1,), (2, "-pp=2"), (2, "-pp=2", "-tp=2", "--pipeline-layers=1,2")
EXPERTS, REPLICAS = (2, "-tp=2", "-ep"), (2, "-dp=2", "-ep")
FOUR_HOLDERS, SPLIT_REPLICAS = (2, "-tp=4", "-ep"), (2, "-tp=2", "-dp=2", "-ep")
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2}
GEMMA_EXPERTS |= {"moe_intermediate_size": 32}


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
    assert_shapes_agree(tmp_path, name, [ONE, *holders], [ONE, *receivers], transport)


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
