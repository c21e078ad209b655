"""A node on two machines: how it starts, hands KV over, and ends."""

import re
import signal
from contextlib import ExitStack, contextmanager
from functools import partial

import pytest

from support.certificates import issue
from support.families import save_family
from support.fleet import (
    Process,
    cached_tokens,
    eventually,
    free_port,
    http,
    node,
    router,
    token_ids,
    wait_linked,
)
from support.machines import assert_all_end, machine, machines, processes_of
from support.models import assert_greedy, assert_sampled, ids, save_tiny_model

SLOW = "--kernels=reference", "--max-num-batched-tokens=32", "--max-model-len=512"
STAGES = *SLOW, "--pipeline-parallel-size=2"
SECRET = {"BATONKV_CLUSTER_SECRET": "shared"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Deep enough, on the reference kernels, for a fault to land in the middle of a stream."""
    return save_tiny_model(tmp_path_factory.mktemp("model"), num_hidden_layers=7)


@pytest.fixture(scope="module")
def spare(model):
    with node("prefill", model, *SLOW) as process:
        yield process


@contextmanager
def two_machines(model, spare, *flags, split="always"):
    """A router, and a decode node's leader and worker."""
    with (
        machines("decode", model, 2, *STAGES, *flags) as group,
        router(model, [group[0], spare], f"--disaggregate={split}", "--node-timeout=60") as front,
    ):
        for each in group:
            each.wait_ready()
        wait_linked(front, 2)
        yield front, *group


def assert_streams_survive(model, front, leader, fault, replicas=("",), length=40):
    own = {"temperature": 1, "cache_salt": leader.url}  # or the spare has an earlier test's KV
    with ExitStack() as stack:
        streams = [
            stack.enter_context(front.stream(ids(length, seed), 150, seed=seed, **own))
            for seed in range(3)
        ]
        homes = {stream.read(5).decode_node for stream in streams}
        assert homes == {leader.url + path for path in replicas}
        fault()
        for seed, stream in enumerate(streams):
            assert len(stream.read().tokens[0]) == 150 and not stream.error
            assert_sampled(model, ids(length, seed), stream.tokens[0], seed)
    assert front.metric("batonkv_resumes_total") > 0


def assert_last_words(process, cause):
    assert "Traceback" not in process.log()
    assert re.search(f"exiting: ({cause})", process.log())


def test_two_machines_are_one_node_until_a_worker_is_killed(model, spare):
    with two_machines(model, spare) as (front, leader, worker):
        assert_greedy(model, ids(70, seed=9), token_ids(front.complete(ids(70, seed=9), 20)))
        assert leader.prompt_tokens("fetched") == 69
        assert leader.metric("batonkv_node_shape_info", pipeline="2", machines="2")
        assert leader.metric("batonkv_rank_step_bytes_total") > 0
        assert http.get(f"{worker.url}/internal/v1/info").status_code == 404
        (rank,) = worker.children()
        assert "127.0.0.2" in {each.laddr.ip for each in rank.net_connections() if not each.raddr}

        everyone = processes_of([leader, worker])
        assert_streams_survive(model, front, leader, worker.kill)
        assert leader.process.wait() == 1
        assert_all_end(everyone)
        assert_last_words(leader, "(machine|rank) 1 is gone")


def test_a_frozen_rank_ends_the_node_and_is_killed(model, spare):
    with two_machines(model, spare, "--rank-timeout=4") as (front, leader, worker):
        everyone = processes_of([leader, worker])
        try:
            assert_streams_survive(model, front, leader, worker.children()[0].suspend)
            assert (leader.process.wait(), worker.process.wait()) == (1, 1)
            assert_last_words(leader, "rank 1 has been silent for 4 s")
            assert_last_words(worker, "machine 0 is gone")
        finally:
            assert_all_end(everyone)


@pytest.mark.real
@pytest.mark.parametrize("killed", [0, 1], ids=["leader", "worker's rank"])
def test_a_rank_that_is_lost_in_a_collective_leaves_no_traceback(model, spare, killed):
    with two_machines(model, spare, "-pp=1", "-tp=2") as (front, leader, worker):
        everyone = processes_of([leader, worker])
        victim = worker.children()[0] if killed else leader
        assert_streams_survive(model, front, leader, victim.kill)
        assert_all_end(everyone)
        assert_last_words(worker, "machine 0 is gone|rank 1 has exited")
        if killed:
            assert_last_words(leader, "(machine|rank) 1 is gone")


@pytest.mark.real
@pytest.mark.parametrize("frozen", [0, 1], ids=["leader", "worker"])
def test_a_frozen_machine_is_left_by_the_other_and_ends_when_it_thaws(model, spare, frozen):
    with (
        machines("decode", model, 2, *STAGES, "--rank-timeout=3") as group,
        router(model, [group[0], spare]) as front,
    ):
        group[1].wait_ready()
        wait_linked(front, 2)
        everyone, still = processes_of(group), processes_of([group[frozen]])
        try:
            assert_streams_survive(model, front, group[0], lambda: [p.suspend() for p in still])
            assert group[1 - frozen].process.wait(60) == 1
        finally:
            for process in reversed(still):
                process.resume()
            assert_all_end(everyone)


@pytest.mark.real
@pytest.mark.parametrize("stopped", [0, 1], ids=["leader", "worker"])
def test_sigterm_on_any_machine_drains_the_node_with_its_kv(model, spare, stopped):
    """The spare has not seen the prompts, which are long enough to be worth a fetch."""
    with two_machines(model, spare, split="never") as (front, *group):
        everyone, fetched = processes_of(group), spare.prompt_tokens("fetched")
        assert_streams_survive(model, front, group[0], group[stopped].process.terminate, length=300)
        assert [each.process.wait() for each in group] == [0, 0]
        assert spare.prompt_tokens("fetched") > fetched
        assert_all_end(everyone)


@pytest.mark.real
@pytest.mark.parametrize(("sent", "status"), [(signal.SIGKILL, 1), (signal.SIGTERM, 0)])
def test_the_streams_of_every_replica_outlive_their_node(tmp_path, sent, status):
    model = save_family(tmp_path, "qwen3-moe", num_hidden_layers=7)
    with (
        node("prefill", model, *SLOW) as spare,
        machines("decode", model, 2, *SLOW, "-dp=2", "-ep") as (leader, worker),
        router(model, [leader, spare], "--node-timeout=60") as front,
    ):
        worker.wait_ready()
        wait_linked(front, 3)
        everyone, fault = processes_of([leader, worker]), partial(worker.process.send_signal, sent)
        assert_streams_survive(model, front, leader, fault, replicas=("", "/replicas/1"))
        assert leader.process.wait() == status
        assert_all_end(everyone)


def test_a_machine_that_does_not_belong_is_refused_and_told_why(model):
    def refusal(rank, *flags, **options):
        with machine("decode", model, rank, 2, port, *STAGES, *flags, **options) as worker:
            assert worker.process.wait() == 2
            return worker.log()

    port = free_port()
    for rank in 0, 1:  # that is no loopback address, but a call to it would stay on this machine
        assert "use --host 0.0.0.0" in refusal(rank, "--master-addr=0.0.0.0")
    with machine("decode", model, 1, 2, port, *STAGES) as early:
        eventually(lambda: "waiting for --node-rank 0" in early.log())
        assert http.get(f"{early.url}/health").is_success and not early.is_ready()
        early.process.send_signal(signal.SIGTERM)
        assert early.process.wait() == 0
    with machine("decode", model, 0, 2, port, *STAGES) as leader:
        assert "has '--block-size=8' where --node-rank 0 has 'the default'" in refusal(
            1, "--block-size=8"
        )
        assert "BATONKV_CLUSTER_SECRET differs" in refusal(1, env=SECRET)
        assert "--node-rank 2 must be below --nnodes 2" in refusal(2)
        assert leader.process.poll() is None and not leader.is_ready()


@pytest.mark.real
def test_what_keeps_a_worker_from_starting_is_the_leaders_error_too(model, tmp_path):
    port = free_port()
    with (
        machine("decode", model, 0, 2, port, *STAGES) as leader,
        machine("decode", tmp_path, 1, 2, port, *STAGES) as worker,
    ):
        assert (leader.process.wait(), worker.process.wait()) == (2, 2)
        assert f"error: machine 1: rank 1: cannot read {tmp_path}" in leader.log()


@pytest.mark.real
def test_tls_the_host_tier_and_a_shared_disk_work_across_machines(model, tmp_path):
    tls = f"--cluster-tls-dir={issue(tmp_path / 'tls')}"
    disk = f"--disk-cache-dir={tmp_path}", "--disk-cache-gib=0.01", "--host-cache-gib=0.001"
    prompts = [ids(170, seed) for seed in range(2)]
    for expected in [0, 0, 160], [160, 160, 160]:
        with (
            machines("decode", model, 2, *STAGES, *disk, tls, "--num-blocks=12") as group,
            router(model, group[:1], tls, "--node-timeout=60") as front,
        ):
            wait_linked(front, 1)
            for index, cached in enumerate(expected):
                reply = front.complete(prompt := prompts[index % 2], 4)
                assert_greedy(model, prompt, token_ids(reply))
                assert cached_tokens(reply) == cached
                least = min(10 * index + 10, 20)
                eventually(lambda n=least: group[0].metric("batonkv_disk_cache_blocks") >= n)
            group[0].process.terminate()
            assert [each.process.wait() for each in group] == [0, 0]
    assert (tmp_path / "machine-1/0/v1-rank0.blocks").stat().st_size


@pytest.mark.real
def test_serve_runs_the_router_on_the_first_machine_alone(model):
    flags = *STAGES, "--dtype=float32", "--nnodes=2", f"--master-port={free_port()}"
    with (
        Process("serve", model, *flags, "--node-rank=0", env=SECRET) as front,
        Process("serve", model, *flags, "--node-rank=1", "--headless", env=SECRET) as worker,
    ):
        assert_greedy(model, ids(50), token_ids(front.wait_ready().complete(ids(50))))
        front.process.terminate()
        assert (front.process.wait(), worker.process.wait()) == (0, 0)
