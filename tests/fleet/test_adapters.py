"""`--lora-dir` on real processes: a prefill node of two ranks, and two decode nodes."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import psutil
import pytest

from support.adapter_folder import WEIGHTS, ManyAdapters
from support.fleet import (
    MODEL_NAME,
    cached_tokens,
    eventually,
    http,
    node,
    router,
    token_ids,
    wait_linked,
)
from support.models import assert_greedy, ids

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

DECODE = "x-batonkv-decode-node"


@pytest.fixture(scope="module")
def world(tiny_model, tmp_path_factory):
    many = ManyAdapters(tiny_model, tmp_path_factory.mktemp("many"), 16)
    folder = f"--lora-dir={many.folder}"
    flags = folder, "--max-loras=3", "--max-lora-rank=8", "--max-model-len=1024", "--num-blocks=256"
    with ExitStack() as stack:
        start = stack.enter_context
        prefill = start(node("prefill", tiny_model, *flags, "--tensor-parallel-size=2"))
        fixed = f"--lora-modules=fixed={many.folder / 'a1'}"
        decode = [start(node("decode", tiny_model, *flags, fixed)) for _ in range(2)]
        front = start(
            router(
                tiny_model, [prefill, *decode], folder, "--disaggregate=always", "--node-timeout=60"
            )
        )
        for each in prefill, *decode:
            each.wait_ready()
        wait_linked(front, 3)
        yield SimpleNamespace(many=many, front=front, prefill=prefill, decode=decode)


def loads(nodes, outcome="loaded"):
    return sum(each.metric("batonkv_adapter_loads_total", outcome=outcome) for each in nodes)


def test_more_adapters_than_slots_match_peft_through_a_hand_off(world, tiny_model):
    names, prompt = [*world.many.names, MODEL_NAME, "fixed"], ids(40)
    with ThreadPoolExecutor(len(names)) as pool:
        *replies, base, fixed = pool.map(lambda n: world.front.complete(prompt, model=n), names)
    for name, reply in zip(world.many.names, replies, strict=True):
        assert reply.json()["model"] == name
        world.many.assert_greedy(name, prompt, token_ids(reply))
    assert_greedy(tiny_model, prompt, token_ids(base))
    world.many.assert_greedy("a1", prompt, token_ids(fixed))
    assert sum(each.prompt_tokens("fetched") for each in world.decode) >= 16 * 39
    assert loads([world.prefill]) == 16 == loads(world.decode)
    assert world.prefill.metric("batonkv_adapter_evictions_total") == 13
    assert world.prefill.metric("batonkv_adapter_slots") == 3


def test_the_folder_is_listed_and_nothing_beside_it_can_be_named(world):
    cards = http.get(f"{world.front.url}/v1/models").json()["data"]
    children = {card["id"] for card in cards if card["parent"] == MODEL_NAME}
    assert children >= {*world.many.names, "fixed"}
    assert http.get(f"{world.front.url}/v1/models/a3").json()["id"] == "a3"
    beside = world.many.folder.parent / "shape 0"
    (world.many.folder / "link").symlink_to(beside)
    for name in "../shape 0", str(beside), "link", "absent":
        assert world.front.post("/v1/completions", model=name, prompt=[5]).status_code == 404


def test_requests_go_back_to_the_node_that_holds_their_adapter(world):
    world.many.write("new", seed=100)
    before = loads(world.decode)
    replies = [world.front.complete(ids(5, seed), model="new") for seed in range(4)]
    assert len({reply.headers[DECODE] for reply in replies}) == 1
    assert loads(world.decode) == before + 1


def test_an_adapter_that_is_replaced_shares_no_kv_with_its_past(world):
    prompt, replies = ids(40, seed=1), []
    for seed in 101, 101, 105:  # of one shape, so even the file's size stays
        world.many.write("daily", seed)
        replies.append(world.front.complete(prompt, model="daily"))
        world.many.assert_greedy("daily", prompt, token_ids(replies[-1]))
    assert list(map(cached_tokens, replies)) == [0, 32, 0]
    shutil.rmtree(world.many.folder / "daily")
    assert world.front.post("/v1/completions", model="daily", prompt=prompt).status_code == 404


def test_a_broken_adapter_fails_only_its_own_requests(world):
    os.truncate(world.many.write("cut", 0) / WEIGHTS, 1000)
    (world.many.write("garbled", 0) / "adapter_config.json").write_text("{")
    with world.front.stream(prompt := ids(20), 300, model="a2") as stream:
        stream.read(1)
        for name, cause in ("cut", "damaged or truncated"), ("garbled", "not valid JSON"):
            reply = world.front.post("/v1/completions", model=name, prompt=prompt)
            assert (reply.status_code, reply.json()["error"]["code"]) == (400, "invalid_adapter")
            assert cause in reply.text and str(world.many.folder) not in reply.text
        world.many.assert_greedy("a2", prompt, stream.read().tokens[0])
    assert loads(world.decode, "broken") == 1
    world.many.write("cut", 0)
    world.many.assert_greedy("cut", prompt, token_ids(world.front.complete(prompt, model="cut")))


def test_a_request_whose_adapter_is_replaced_while_it_waits_gets_the_new_one(world):
    world.many.write("late", seed=106)
    with ThreadPoolExecutor(1) as pool:
        for each in (processes := [psutil.Process(each.process.pid) for each in world.decode]):
            each.suspend()
        try:
            asking = pool.submit(world.front.complete, prompt := ids(30, seed=2), model="late")
            eventually(lambda: any(each["requests"] for each in world.front.cluster()["nodes"]))
            world.many.write("late", seed=110)
        finally:
            for each in processes:
                each.resume()
        world.many.assert_greedy("late", prompt, token_ids(asking.result()))
    assert loads(world.decode, "unavailable") == 1


def test_a_stream_goes_on_at_a_node_that_has_yet_to_load_its_adapter(world):
    world.many.write("moving", seed=107)
    with world.front.stream(prompt := ids(20, seed=3), 900, model="moving") as stream:
        dying, other = sorted(world.decode, key=lambda each: each.url != stream.decode_node)
        before = loads([other])
        stream.read(1)
        dying.kill()
        assert len(stream.read().tokens[0]) == 900
    world.many.assert_greedy("moving", prompt, stream.tokens[0])
    assert loads([other]) == before + 1
