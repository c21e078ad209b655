"""Real nodes that restart on a disk cache, which is damaged or full."""

import resource

import pytest

from support.fleet import cached_tokens, eventually, fleet, token_ids
from support.models import assert_greedy, ids

PATIENT = "--node-timeout=60"


def disk_in(folder):
    """The default size would be millions of these tiny blocks."""
    return f"--disk-cache-dir={folder}", "--disk-cache-gib=0.1"


def reused(front, model, prompt):
    reply = front.complete(prompt, 4)
    assert_greedy(model, prompt, token_ids(reply))
    return cached_tokens(reply)


def errors(node, operation):
    return node.metric("batonkv_disk_cache_errors_total", operation=operation)


@pytest.mark.parametrize("more", [("-tp", 2), ("--host-cache-gib", 0.0001)])
def test_a_restart_is_warm_and_damage_is_a_miss_that_heals(tiny_model, tmp_path, more):
    flags = "decode", "--num-blocks", 12, *disk_in(tmp_path), *more
    first, second, third = (ids(170, seed=seed) for seed in range(3))
    with fleet(tiny_model, flags, router_flags=[PATIENT]) as (front, node):
        assert reused(front, tiny_model, first) == 0
        eventually(lambda: node.metric("batonkv_disk_cache_blocks") == 10)
        assert reused(front, tiny_model, second) == 0
        node.process.terminate()
        assert node.process.wait() == 0
    with fleet(tiny_model, flags, router_flags=[PATIENT]) as (front, node):
        block_bytes = (tmp_path / "0/v1-rank0.blocks").stat().st_size // 20
        assert [reused(front, tiny_model, each) for each in (first, second, first)] == [160] * 3
        assert reused(front, tiny_model, third) == 0
        with sorted(tmp_path.glob("0/*.blocks"))[-1].open("r+b") as file:
            file.seek(11 * block_bytes)  # into the second prompt
            file.write(b"damage" * 2000)
        assert reused(front, tiny_model, second) < 160
        eventually(lambda: errors(node, "read") and node.metric("batonkv_disk_cache_blocks") == 30)
        assert [reused(front, tiny_model, each) for each in (third, second)] == [160] * 2
        assert errors(node, "write") == node.active_blocks() == 0


def test_a_peer_fetches_from_the_disk_of_a_node_that_was_killed(tiny_model, tmp_path):
    disk, prompt = ("prefill", *disk_in(tmp_path)), ids(1500, seed=4)
    with fleet(tiny_model, disk) as (front, _):
        reused(front, tiny_model, prompt)
        eventually(lambda: (tmp_path / "0/v1-rank0.index").stat().st_size == 93 * 2 * 64)
    flags = [PATIENT, "--disaggregate=never"]
    with fleet(tiny_model, disk, ["decode"], router_flags=flags) as (front, holder, receiver):
        assert reused(front, tiny_model, prompt) == receiver.prompt_tokens("fetched") == 93 * 16
        assert holder.metric("batonkv_kv_blocks", state="cached") == 0


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="it needs Linux's prlimit")
def test_a_disk_that_takes_no_more_fails_no_request(tiny_model, tmp_path):
    flags = "decode", "--num-blocks", 12, *disk_in(tmp_path)
    with fleet(tiny_model, flags, router_flags=[PATIENT]) as (front, node):
        resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE, (100_000, 100_000))
        kept, lost = ids(170, seed=5), ids(170, seed=6)
        reused(front, tiny_model, kept)
        eventually(lambda: node.metric("batonkv_disk_cache_blocks") == 10)
        reused(front, tiny_model, lost)
        eventually(lambda: errors(node, "write"))
        assert reused(front, tiny_model, kept) == 160
        assert reused(front, tiny_model, lost) < 160
        assert "File too large" in node.log()
