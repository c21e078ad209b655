"""The paper's claims, and that each timed benchmark still runs. No time is judged here."""

import asyncio
import json
import socket

import psutil
import pytest
from msgspec.structs import replace

from batonkv.bench import (
    adapters,
    disk,
    drafters,
    handoff,
    lookup,
    neighbours,
    one_stream,
    paper,
    pipeline,
    placement,
    processes,
    router,
    scheduling,
    start_up,
    step_messages,
    transfer,
)
from batonkv.common.errors import StartupError
from batonkv.protocol.generation import Request, Sampling
from support.programs import program


def test_paged_memory_is_nearly_all_tokens_and_seats_more():
    model = paper.stand_in()
    requests = paper.draw_requests(60, paper.MEAN_LENGTHS["Chats"], model)
    paged, reserved = paper.paged_and_reserved(requests, model)
    assert paged.tokens / paged.blocks / 16 > 0.96
    assert reserved.tokens / reserved.blocks / 16 < 0.3
    assert paged.sampled == reserved.sampled
    assert paged.steps < reserved.steps / 2


def test_samples_share_their_prompt_and_beams_share_more():
    request = Request(prompt=[1] * 161, sampling=Sampling(max_tokens=16, seed=0))
    # After the first step, four tables of 11 blocks have the first 10 in common.
    saved = paper.saved_by_sharing([request], 4, False, paper.stand_in())
    assert saved == pytest.approx(1 - 14 / 44, abs=0.015)
    longer = replace(request, sampling=Sampling(max_tokens=200, seed=0))
    samples, beams = (
        paper.saved_by_sharing([longer], 4, b, paper.stand_in()) for b in (False, True)
    )
    assert samples + 0.1 < beams < 0.75


@pytest.mark.real
def test_the_adapters_benchmark_runs(tiny_model, capsys):
    small = {"clients": 2, "prompt_tokens": 8, "output_tokens": 4, "requests": 4, "rounds": 1}
    adapters.main(str(tiny_model), adapters=8, **small)
    assert "8 loads of" in (shown := capsys.readouterr().out) and "% loading" in shown


@pytest.mark.real
def test_the_drafters_benchmark_runs(tiny_model, capsys):
    config = json.dumps({"model": str(tiny_model)})
    drafters.main(str(tiny_model), config, max_tokens=8, scale=0.02, threads=1)
    assert "| One chat |" in (shown := capsys.readouterr().out) and " of 32 |" in shown


def test_the_timed_benchmarks_run(tiny_model, capsys):
    placement.main(nodes=4, tokens=100, repeats=2)
    assert "2:2, cold" in capsys.readouterr().out
    assert [len(step) for step in scheduling.time_steps(4, context=40, steps=20)] == [3] * 20
    scheduling.main(context=2, steps=3)
    assert "2,560" in capsys.readouterr().out
    step_messages.main(sequences=4, context=100, steps=3)
    assert "Changes" in capsys.readouterr().out
    transfer.main(block_kib=[64], mib=1, repeats=1)
    assert "64 KiB, scattered" in capsys.readouterr().out
    router.main(str(tiny_model), streams=20, tokens=5, step_ms=5, repeats=2)
    assert "20 and 0" in capsys.readouterr().out


@pytest.mark.real
def test_the_hand_off_benchmark_runs(tiny_model, capsys):
    handoff.main(str(tiny_model), tokens=40, threads=1, repeats=1, idle_s=0)
    printed = capsys.readouterr().out
    assert all(f"role {role}" in printed for role in ("both", "prefill", "decode"))


@pytest.mark.real
@pytest.mark.parametrize("model_type", ["nemotron_h", "deepseek_v32"])
def test_the_benchmark_of_one_stream_runs(capsys, model_type):
    one_stream.main(model_type, prompt_tokens=4, output_tokens=2, rounds=1)
    assert "transformers, float32" in capsys.readouterr().out


@pytest.mark.real
def test_the_pipeline_benchmark_runs(tiny_model, capsys):
    pipeline.main(str(tiny_model), scale=0.1, rounds=1)
    assert "2 stages" in capsys.readouterr().out


@pytest.mark.real
def test_the_start_up_benchmark_runs(tiny_model, capsys):
    start_up.main(str(tiny_model), repeats=1)
    assert "to its first token" in capsys.readouterr().out


def test_a_process_that_never_gets_ready_is_given_up_and_ended(tiny_model):
    async def start(mute_node):
        url = f"http://127.0.0.1:{mute_node.getsockname()[1]}"
        async with processes.running("router", tiny_model, "--node", url, limit_s=0.3):
            pytest.fail("it has no node")

    others = set(psutil.Process().children())
    error = pytest.raises(StartupError, match=r"batonkv router was not ready in 0\.3 s")
    with socket.create_server(("127.0.0.1", 0)) as mute_node, error:
        asyncio.run(start(mute_node))
    assert set(psutil.Process().children()) <= others


@pytest.mark.real
def test_the_disk_benchmark_runs(tiny_model, capsys):
    disk.main(str(tiny_model), tokens=40, repeats=1)
    assert "From disk" in capsys.readouterr().out


@pytest.mark.real
def test_the_neighbours_benchmark_runs(tiny_model, capsys):
    neighbours.main(str(tiny_model), ["late"], scale=0.01)
    assert "MB read" in capsys.readouterr().out


def test_the_lookup_benchmark_runs(capsys, monkeypatch):
    monkeypatch.setattr("batonkv.cluster.redis_client._CALL_TIMEOUT_S", 60)
    lookup.main(sizes=[16], repeats=2, redis_server=program("redis-server"))
    assert "16 nodes" in capsys.readouterr().out
