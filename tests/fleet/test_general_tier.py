"""The general tier in real processes."""

from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from support.fleet import Process, node, token_ids, wait_linked
from support.models import assert_greedy, ids, reference_logprobs, reference_model, save_tiny_model


def test_grammars_beams_and_a_failover_between_nodes_of_two_sizes(tmp_path):
    model, prompt = save_tiny_model(tmp_path, "olmo2"), ids(40)
    with (
        node("prefill", model, "--tensor-parallel-size=2") as prefill,
        node("decode", model) as decode,
        # Not a fork, whose parent would have kept torch out for it.
        Process(
            "router", model, "--node", prefill.url, "--node", decode.url, "--disaggregate=always"
        ) as front,
    ):
        wait_linked(front, 2)
        assert {each["tier"] for each in front.cluster()["nodes"]} == {"general"}
        assert decode.metric("batonkv_node_info", tier="general") == 1
        assert "libtorch" not in Path(f"/proc/{front.process.pid}/maps").read_text()

        assert_greedy(model, prompt, token_ids(front.complete(prompt)))
        assert decode.prompt_tokens("fetched") == len(prompt) - 1

        choices = ["north", "south"]
        reply = front.complete(prompt, 8, guided_choice=choices, ignore_eos=False)
        assert reply.json()["choices"][0]["text"] in choices

        beams = front.complete(prompt, 4, n=3, use_beam_search=True)
        plain = reference_model(model).generate(
            torch.tensor([prompt]), max_new_tokens=4, num_beams=3, eos_token_id=[], pad_token_id=1
        )
        assert token_ids(beams) == plain[0, len(prompt) :].tolist()

        with front.stream(prompt, 400) as stream:
            stream.read(3)
            decode.kill()
            assert len(stream.read().tokens[0]) == 400
        assert_greedy(model, prompt, stream.tokens[0])
        assert prefill.metric("vllm:generation_tokens_total") > 0


@pytest.mark.real
@pytest.mark.parametrize(
    ("model", "text", "answer"),
    [
        ("distilbert/distilgpt2", "The President of the United", "States"),
        ("EleutherAI/pythia-70m", "The President of the United", "States"),
        ("allenai/OLMo-2-0425-1B-Instruct", None, "Paris"),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", None, "Paris"),
    ],
)
def test_real_checkpoints_answer_through_a_prefill_and_a_decode_node(model, text, answer):
    tokenizer = AutoTokenizer.from_pretrained(model)
    question = [{"role": "user", "content": "What is the capital of France? Answer in a sentence."}]
    text = text or tokenizer.apply_chat_template(
        question, add_generation_prompt=True, tokenize=False
    )
    prompt = tokenizer.encode(text, add_special_tokens=False)
    with Process("serve", model, "--prefill=1", "--disaggregate=always") as server:
        reply = server.wait_ready().complete(prompt, 12, logprobs=0)
        assert server.nodes("decode")[0].prompt_tokens("fetched") == len(prompt) - 1
    (choice,), output = reply.json()["choices"], token_ids(reply)
    assert answer in choice["text"]
    # The nodes ran in 16 bits, and transformers runs in 32.
    plain = reference_logprobs(model, prompt, output)[range(len(output)), output]
    reference_model.cache_clear()
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(plain.tolist(), abs=0.25)
