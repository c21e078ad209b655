"""Images through real processes: the three APIs, a hand-off, the cache and a failover."""

from contextlib import ExitStack
from pathlib import Path

import anthropic
import openai
import pytest
import torch
from peft import PeftModel
from PIL import Image, ImageDraw

from batonkv.checkpoint.files import find_model
from support.adapters import save_adapter
from support.families import edited_copy
from support.fleet import (
    GREEDY,
    MODEL_NAME,
    cached_tokens,
    eventually,
    fleet,
    node,
    router,
    token_ids,
    wait_linked,
)
from support.image_hosts import host
from support.redis import RedisServer
from support.vision import IMAGE, Reference, asked, data_url, file_of, noise, save_vision_model

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
ROUTER = "--disaggregate=always", "--allowed-media-domains=127.0.0.1", "--max-images=3"
CALL = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp("model"), "qwen3_vl")


@pytest.fixture(scope="module")
def reference(model):
    return Reference(model, "qwen3_vl")


@pytest.fixture(scope="module")
def servers(model):
    roles = ["prefill"], ["decode", "--host-cache-gib=0.01"]
    with fleet(model, *roles, router_flags=[*ROUTER, "--max-image-pixels=10000"]) as processes:
        yield processes


def post_chat(front, *messages, max_tokens=6, **options):
    body = GREEDY | {"messages": messages, "max_tokens": max_tokens} | options
    return front.post("/v1/chat/completions", **body)


def chat(front, reference, *messages, **options):
    reply = post_chat(front, *messages, **options)
    assert reply.status_code == 200, reply.text
    reference.assert_greedy(messages, reply.json()["prompt_token_ids"], token_ids(reply))
    return reply


def towers(*nodes):
    return [each.metric("batonkv_tower_images_total") for each in nodes]


def test_a_hand_off_runs_the_tower_once_and_only_the_same_image_is_cached(servers, reference):
    front, prefill, decode = servers
    question = "What is in this picture?"
    first = chat(front, reference, asked(noise(0), question))
    prompt = first.json()["prompt_token_ids"]
    assert decode.prompt_tokens("fetched") == len(prompt) - 1
    assert towers(prefill, decode) == [1, 0] and prefill.metric("batonkv_tower_seconds_total") > 0

    other = chat(front, reference, asked(noise(1), question))
    assert other.json()["prompt_token_ids"] == prompt and token_ids(other) != token_ids(first)
    again = chat(front, reference, asked(noise(0), question))
    assert (cached_tokens(other), cached_tokens(again)) == (0, (len(prompt) - 1) // 16 * 16)

    chat(front, reference, asked("After other words, its KV is new.", noise(0)))
    assert towers(prefill, decode) == [2, 0]
    assert cached_tokens(chat(front, reference, asked(noise(0), question), cache_salt="s")) == 0
    assert towers(prefill, decode) == [3, 0]
    assert "libtorch" not in Path(f"/proc/{front.process.pid}/maps").read_text()


@pytest.mark.parametrize("from_tool", [False, True])
def test_the_three_apis_give_one_prompt_by_file_and_by_url(servers, from_tool):
    front, file = servers[0], file_of(noise(0))
    theirs = openai.OpenAI(base_url=f"{front.url}/v1", api_key="none")
    claude = anthropic.Anthropic(base_url=front.url, api_key="none")
    common = {"model": MODEL_NAME, "extra_body": {"temperature": 0}}

    def through_chat(url):
        turns = [asked(url, "Well?")]
        if from_tool:
            result = asked(url, "Well?", role="tool") | {"tool_call_id": "c"}
            turns = [asked("Look."), {"role": "assistant", "tool_calls": [CALL]}, result]
        reply = theirs.chat.completions.create(messages=turns, max_tokens=8, **common)
        tokens = front.post("/tokenize", messages=turns).json()["tokens"]
        assert IMAGE in tokens and len(tokens) == reply.usage.prompt_tokens
        cached = reply.usage.prompt_tokens_details.cached_tokens
        return reply.choices[0].message.content.strip(), len(tokens), cached

    def through_responses(url):
        parts = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "Well?"}]
        items = [{"role": "user", "content": "Look." if from_tool else parts}]
        if from_tool:
            items.append({"type": "function_call", "call_id": "c", **CALL["function"]})
            items.append({"type": "function_call_output", "call_id": "c", "output": parts})
        reply = theirs.responses.create(input=items, max_output_tokens=8, **common)
        cached = reply.usage.input_tokens_details.cached_tokens
        return reply.output_text.strip(), reply.usage.input_tokens, cached

    def through_messages(url):
        source = {"type": "url", "url": url}
        if url.startswith("data:"):
            source = {"type": "base64", "media_type": "image/png", "data": url.split(",")[1]}
        blocks = [{"type": "image", "source": source}, {"type": "text", "text": "Well?"}]
        turns = [{"role": "user", "content": "Look." if from_tool else blocks}]
        if from_tool:
            use = {"type": "tool_use", "id": "c", "name": "look", "input": {}}
            result = {"type": "tool_result", "tool_use_id": "c", "content": blocks}
            turns += [
                {"role": "assistant", "content": [use]},
                {"role": "user", "content": [result]},
            ]
        count = claude.messages.count_tokens(model=MODEL_NAME, messages=turns).input_tokens
        reply = claude.messages.create(messages=turns, max_tokens=8, **common)
        return reply.content[0].text.strip(), count, reply.usage.cache_read_input_tokens

    with host("127.0.0.1", file) as server:
        urls = data_url(file), f"{server.url}/to?/a.png"
        apis = through_chat, through_responses, through_messages
        through_chat(urls[0])
        ((_, count, cached),) = {api(url) for api in apis for url in urls}
    assert through_chat(data_url(noise(1)))[2] < cached == (count - 1) // 16 * 16


@pytest.mark.parametrize(
    ("images", "problem"),
    [
        ([b"not read"] * 4, "messages: its 4 images are past --max-images 3"),
        ([file_of(noise(0))[:999], noise(0, (101, 100))], "image 2 cannot be used: its 101 x 100"),
        ([file_of(noise(0))[:999]], "content[0]: image 1 cannot be used: its file is damaged"),
        ([noise(0, (500, 2))], "aspect ratio"),
        (["data:image/png;base64,A"], "base64 is cut short"),
        (["http://127.0.0.2:1/a.png"], "'127.0.0.2' is not in --allowed-media-domains"),
    ],
    ids=["count", "pixels", "damaged", "thin", "base64", "host"],
)
def test_a_bad_image_gets_a_400_but_a_tools_becomes_a_note(servers, images, problem):
    front = servers[0]
    reply = post_chat(front, asked(*images))
    assert reply.status_code == 400 and problem in reply.json()["error"]["message"]
    if len(images) == 1:
        turns = [asked("Look."), {"role": "assistant", "tool_calls": [CALL]}]
        tokens = front.post("/tokenize", messages=[*turns, asked(*images, role="tool")]).json()
        prompt = front.post("/detokenize", tokens=tokens["tokens"]).json()["prompt"]
        assert "[image left out: " in prompt and problem.split(": ")[-1] in prompt


def test_only_a_node_that_lists_images_gets_one(servers, model, reference):
    _, prefill, decode = servers
    with (
        node("prefill", model, "--language-model-only") as blind,
        router(model, [blind, prefill, decode], *ROUTER) as front,
        router(model, [blind]) as blind_front,
    ):
        wait_linked(front, 3)
        for seed in range(10, 13):
            reply = chat(front, reference, asked(noise(seed), "Which node?"))
            assert reply.headers["x-batonkv-prefill-node"] == prefill.url
        assert len({str(each["fingerprint"]) for each in front.cluster()["nodes"]}) == 1
        refusal = post_chat(blind_front.wait_ready(), asked(noise(0)))
        assert refusal.status_code == 400 and "serves only this model's text" in refusal.text


def test_a_stream_outlives_its_node_and_the_next_gets_the_file(servers, model, reference):
    decode, turn = servers[2], asked(noise(20), "Tell me all about it.")
    with node("decode", model) as other, router(model, [decode, other]) as front:
        wait_linked(front, 2)
        # Equal nodes take turns, unless one has the image.
        replies = [chat(front, reference, turn) for _ in range(3)]
        (first,) = {reply.headers["x-batonkv-decode-node"] for reply in replies}
        dying, left = (decode, other) if first == decode.url else (other, decode)
        before = towers(left)[0]
        with front.stream(None, 300, messages=[turn]) as stream:
            stream.read(3)
            dying.kill()
            assert stream.decode_node == dying.url and len(stream.read().tokens[0]) == 300
        assert towers(left) == [before + 1]
    reference.assert_greedy([turn], replies[0].json()["prompt_token_ids"], stream.tokens[0])


@pytest.mark.real
@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl"])
def test_the_first_ranks_tower_serves_all_ranks(tmp_path, name):
    reference = Reference(save_vision_model(tmp_path, name), name)
    with fleet(tmp_path, ["decode", "--tensor-parallel-size=2"]) as (front, decode):
        chat(front, reference, asked("Past the reach of a window:", noise(0), noise(1), "Well?"))
        assert towers(decode) == [2]


@pytest.mark.real
def test_an_adapter_sees_images_through_a_hand_off_of_windows(tmp_path):
    reference = Reference(model := save_vision_model(tmp_path / "model", "gemma3"), "gemma3")
    text_layers = r".*language_model.*_proj"
    adapter = save_adapter(model, tmp_path / "adapters" / "tuned", target_modules=text_layers)
    flag, turn = f"--lora-dir={adapter.parent}", asked("Far past it. " * 5, noise(0), noise(1), "?")
    roles = ["prefill", flag], ["decode", flag]
    with fleet(model, *roles, router_flags=[*ROUTER, flag]) as (front, prefill, decode):
        plain = chat(front, reference, turn)
        reference.model = PeftModel.from_pretrained(reference.model, adapter)
        tuned, again = (chat(front, reference, turn, model="tuned") for _ in range(2))
        assert token_ids(plain) != token_ids(tuned)
        assert cached_tokens(tuned) == 0 < cached_tokens(again)
        assert towers(prefill, decode) == [2, 0] and decode.prompt_tokens("fetched")


@pytest.mark.real
def test_a_tower_that_disagrees_with_the_router_fails_only_that_request(model, tmp_path):
    sizes = {"size": {"shortest_edge": 64, "longest_edge": 400}}
    other = edited_copy(model, tmp_path / "other", file="preprocessor_config.json", **sizes)
    with (
        node("prefill", model) as prefill,
        node("decode", model) as decode,
        router(other, [prefill, decode], *ROUTER) as front,
    ):
        wait_linked(front, 2)
        refusal = post_chat(front, asked(noise(0)))
        assert refusal.status_code == 400 and "the tower gives 15 rows for its" in refusal.text
        assert post_chat(front, asked(noise(0, (16, 16)))).status_code == 200
        eventually(lambda: prefill.active_blocks() == decode.active_blocks() == 0)


@pytest.mark.real
def test_a_stored_response_keeps_its_image_for_the_next_turn_and_the_next_router(model):
    def responses(front):
        return openai.OpenAI(base_url=f"{front.url}/v1", api_key="none").responses

    with ExitStack() as stack, host("127.0.0.1", file_of(noise(0))) as server:
        flags = *ROUTER, f"--response-store={stack.enter_context(RedisServer()).start().url}"
        decode = stack.enter_context(node("decode", model))
        doomed, stays = (stack.enter_context(router(model, [decode], *flags)) for _ in range(2))
        image = {"type": "input_image", "image_url": server.url}
        digits = {"type": "array", "items": {"enum": [0, 1, 2]}, "minItems": 1000}
        long = {"model": MODEL_NAME, "input": [{"role": "user", "content": [image]}]}
        long |= {"text": {"format": {"type": "json_schema", "name": "digits", "schema": digits}}}
        long |= {"max_output_tokens": 400, "temperature": 0}
        undisturbed = responses(stays.wait_ready()).create(**long)
        begun = responses(doomed.wait_ready()).create(**long, background=True)
        doomed.kill()
        done = list(responses(stays).retrieve(begun.id, stream=True))[-1].response
        assert stays.metric("batonkv_background_takeovers_total") == 1
        assert done.output_text == undisturbed.output_text and len(server.paths) == 2
        later = responses(stays).create(
            model=MODEL_NAME, input="And?", previous_response_id=done.id, max_output_tokens=1
        )
        assert later.usage.input_tokens_details.cached_tokens == 32  # the image's two blocks


@pytest.mark.real
@pytest.mark.timeout(1800)
def test_smolvlm_describes_a_picture_through_a_hand_off_with_transformers_tokens():
    def drawn(colour, question):
        picture = Image.new("RGB", (800, 200), "white")
        ImageDraw.Draw(picture).ellipse((320, 20, 480, 180), colour)
        return asked(picture, question)

    turns = [drawn("red", "Describe this picture.")]
    turns += [drawn(colour, "What colour is the circle?") for colour in ("red", "blue")]
    with fleet(SMOLVLM, ["prefill"], ["decode"], router_flags=ROUTER) as (front, prefill, decode):
        replies = [post_chat(front, turn, max_tokens=24, ignore_eos=False) for turn in turns]
        assert towers(prefill, decode) == [2, 0] and decode.prompt_tokens("computed") == 3
    said = [reply.json()["choices"][0]["message"]["content"].lower() for reply in replies]
    prompt = replies[0].json()["prompt_token_ids"]
    print(said, len(prompt), list(map(cached_tokens, replies)))

    reference = Reference(find_model(SMOLVLM, weights=True))
    with torch.inference_mode():
        theirs = reference.model.generate(**reference.inputs(turns[:1]), max_new_tokens=24)
    assert prompt + token_ids(replies[0]) == theirs[0].tolist()
    assert "red" in said[1] and "blue" in said[2]
    assert list(map(cached_tokens, replies)) == [0, 320, 0]
