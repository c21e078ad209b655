"""A model with windows, on real processes: ranks, NIXL and the disk."""

from contextlib import ExitStack

import pytest

from support.families import save_family
from support.fleet import cached_tokens, node, router, token_ids, wait_linked
from support.models import assert_greedy, ids

pytestmark = pytest.mark.real
SMALL = "--max-model-len", 512, "--max-num-batched-tokens", 32, "--num-blocks", 32


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Two full layers and three with a window, so that each kind has several pages a block."""
    shape = {"num_hidden_layers": 5, "num_key_value_heads": 2}
    return save_family(tmp_path_factory.mktemp("gemma"), "gemma3", **shape)


def complete(model, nodes, prompt):
    with router(model, nodes, "--disaggregate", "always") as front:
        wait_linked(front, len(nodes))
        reply = front.complete(prompt, 30)
    assert_greedy(model, prompt, token_ids(reply))
    return cached_tokens(reply)


@pytest.mark.parametrize("transport", ["tcp", "nixl"])
def test_a_window_goes_from_two_ranks_to_one_and_outlives_a_restart(model, tmp_path, transport):
    flags, prompt = (*SMALL, "--kv-transport", transport), ids(150)
    on_disk = *flags, "--disk-cache-dir", tmp_path, "--disk-cache-gib", 0.01
    with ExitStack() as stack:
        prefill = stack.enter_context(node("prefill", model, *flags, "--tensor-parallel-size", 2))
        decode = stack.enter_context(node("decode", model, *on_disk))
        for process in (prefill, decode):
            process.wait_ready()
        complete(model, [prefill, decode], prompt)
        assert decode.prompt_tokens("fetched") == 149
        pages = decode.metric("batonkv_kv_transfer_blocks_total", transport=transport)
        assert pages == 10 * 2 + 3 * 3
        assert decode.metric("batonkv_kv_group_reusable_pages", group="window") == 3 * 4
        decode.process.terminate()
        assert decode.process.wait() == 0
    with node("decode", model, *on_disk) as again:
        again.wait_ready()
        assert complete(model, [again], prompt) == 144
