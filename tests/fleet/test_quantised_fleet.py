"""Quantised weights on real processes, with FP8 KV, windows, ranks and an adapter at once."""

import pytest
from peft import PeftModel
from transformers import AutoModelForCausalLM

from support.adapters import save_adapter
from support.families import save_family
from support.fleet import MODEL_NAME, fleet, token_ids
from support.fp8_kv import assert_rounded_alike
from support.models import ids
from support.quantised import awq, quantised_pair

pytestmark = pytest.mark.real


def test_two_ranks_hand_off_to_one_with_and_without_an_adapter(tmp_path):
    shape = {"num_hidden_layers": 3, "num_key_value_heads": 2, "intermediate_size": 128}
    plain = save_family(tmp_path / "plain", "gemma3", **shape)
    stored, twin = quantised_pair(plain, tmp_path, awq, {"quant_method": "awq", "group_size": 32})
    adapter, prompt = save_adapter(twin, tmp_path / "adapter"), ids(150)
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(twin), adapter)
    adapted.merge_and_unload().save_pretrained(merged := tmp_path / "merged")
    flags = "--kv-cache-dtype=fp8", "--quantization=awq", f"--lora-modules=own={adapter}"
    flags += "--max-model-len=512", "--max-num-batched-tokens=32", "--num-blocks=32"
    nodes = ("prefill", *flags, "-tp=2"), ("decode", *flags)
    with fleet(stored, *nodes, router_flags=["--disaggregate=always"]) as (front, _, decode):
        for name, reference in (MODEL_NAME, twin), ("own", merged):
            reply = front.complete(prompt, 30, model=name, logprobs=0)
            scores = reply.json()["choices"][0]["logprobs"]["token_logprobs"]
            logprobs = [dict([each]) for each in zip(token_ids(reply), scores, strict=True)]
            assert_rounded_alike(reference, prompt, token_ids(reply), logprobs)
        assert decode.prompt_tokens("fetched") == 2 * 149
        assert decode.metric("batonkv_kv_group_reusable_pages", group="window") > 0
