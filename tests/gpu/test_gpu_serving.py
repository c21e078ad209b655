"""A hand-off between two processes on this machine's devices, and the benchmark's upkeep."""

import json
from importlib.util import find_spec

import pytest
import torch

from batonkv.bench import gpu
from support.devices import DEVICE, ON_GPU, UCX_ON_DEVICE
from support.fleet import eventually, serve, token_ids
from support.models import assert_greedy, ids


def split(model, transport, *flags):
    if transport == "nixl" and not find_spec("nixl"):
        pytest.skip("NIXL is not installed")
    roles = "--prefill", 1, "--decode", 1, "--disaggregate", "always", "--kv-transport", transport
    return serve(model, *roles, *flags, env=UCX_ON_DEVICE)


@pytest.mark.parametrize("transport", ["tcp", pytest.param("nixl", marks=pytest.mark.real)])
def test_a_decode_node_continues_from_a_prefill_nodes_blocks(tiny_model, transport):
    with split(tiny_model, transport, "--num-blocks", 64) as front:
        assert_greedy(tiny_model, ids(500), token_ids(front.complete(ids(500))))
        (decode,) = front.nodes("decode")
        assert (decode.prompt_tokens("fetched"), decode.prompt_tokens("computed")) == (499, 1)
        assert decode.metric("batonkv_kv_transfer_blocks_total", transport=transport) == 32
        assert [node.metric("batonkv_kernel_fallback") for node in front.nodes()] == [0, 0]


@pytest.mark.real
def test_a_dead_nodes_memory_goes_to_its_replacement(tiny_model):
    """Two pools fill most of the GPU, so a third could not be had."""
    block_bytes = 16 * 2 * 2 * 2 * 16 * 4
    blocks = int(0.35 * torch.cuda.mem_get_info()[1] / block_bytes) if ON_GPU else 64
    with split(tiny_model, "nixl", "--num-blocks", blocks, "--device", DEVICE) as front:
        front.complete(ids(100))
        (decode,) = front.nodes("decode")
        (victim := front.child_at(decode.url)).kill()
        eventually(
            lambda: front.child_at(decode.url) not in (None, victim) and decode.is_ready(), 120
        )
        eventually(lambda: front.nodes("decode"))
        prompt = ids(100, seed=1)
        assert_greedy(tiny_model, prompt, token_ids(front.complete(prompt)))
        assert decode.metric("batonkv_kv_transfer_blocks_total", transport="nixl") > 0


@pytest.mark.skipif(ON_GPU, reason="`make gpu-check` runs it at full size")
def test_the_benchmark_reports_each_goal(tmp_path, capsys):
    gpu.main(tmp_path / "figures.json")
    rows = json.loads((tmp_path / "figures.json").read_text())["rows"]
    assert [row["goal"] for row in rows if row["goal"]] == [0.8, 0.7, 0.6, 0.95]
    assert all(row["share"] > 0 for row in rows)
    assert capsys.readouterr().out.startswith("No GPU")
