import json
import subprocess
import sys
from dataclasses import replace

import msgspec
import pytest
from typer.testing import CliRunner

from batonkv.bench.latency import Targets
from batonkv.bench.simulator.fleet import Layout, SimulatedFleet
from batonkv.bench.simulator.policies import POLICIES
from batonkv.bench.simulator.profile import DEFAULT_PROFILE
from batonkv.bench.simulator.replay import replay
from batonkv.bench.trace import Arrival, Chats, Trace, generate_trace
from batonkv.cli.main import app
from batonkv.common.errors import StartupError
from batonkv.protocol.groups import Group

TARGETS = Targets(2.0, 0.05)
BOTH, SPLIT = Layout(0, 4, 40_000), Layout(2, 2, 40_000)
CHATS = generate_trace(
    Chats(800, rate=6, prefix_tokens=256, prompt_tokens=1000, output_tokens=30, think_s=20), 128
)


def run(arrivals, layout, policy="batonkv"):
    return replay(Trace("", 1000, arrivals), layout, DEFAULT_PROFILE, policy, TARGETS)


def test_one_request_takes_the_time_that_the_profile_gives():
    latency = run([Arrival(0, 4000, 200, [1, 2, 3, 4])], BOTH).latency
    assert latency.first_token_s.max == pytest.approx(4000 / 20_000 + 0.0005)
    assert latency.inter_token_s.mean == latency.inter_token_s.max == pytest.approx(0.025)
    assert (latency.output_tokens, latency.within_targets) == (200, 1)


@pytest.mark.parametrize(("gap_s", "longest_s"), [(0, 0.41), (None, 0.12), (0.05, 0.05)])
def test_a_profile_may_pace_prompts_beside_a_stream(gap_s, longest_s):
    trace = Trace("", 1000, [Arrival(0, 10, 200, [0]), Arrival(1, 20_000, 1, [*range(1, 21)])])
    profile = msgspec.structs.replace(DEFAULT_PROFILE, stream_gap_s=gap_s)
    latency = replay(trace, Layout(0, 1, 40_000), profile, "batonkv", TARGETS).latency
    assert 0.75 * longest_s < latency.inter_token_s.max < 1.05 * longest_s


def test_a_hand_off_adds_a_transfer_and_a_step_and_is_no_reuse():
    result = run([Arrival(0, 4000, 2, [1, 2, 3, 4])], SPLIT)
    assert result.latency.first_token_s.max == pytest.approx(
        0.2 + 4000 / 150_000 + 0.025, abs=0.005
    )
    assert (result.reuse, result.placements) == (0, {"prefilled": 1})


def test_a_repeat_is_computed_once_unless_nodes_take_turns():
    twice = [Arrival(at_s, 4500, 2, [1, 2, 3, 4, 5]) for at_s in (0, 10)]
    reuse = {policy: run(twice, BOTH, policy).reuse for policy in POLICIES}
    assert reuse == pytest.approx({"batonkv": 4 / 9, "round-robin": 0, "prefix-only": 4 / 9})


def test_a_hot_prefix_reaches_every_prefill_node_even_when_none_is_busy():
    quiet = [Arrival(i, 7000, 2, [1, 2, 3, 4, 5, 6, 7 + i]) for i in range(100)]
    result = run(quiet, Layout(4, 4, 40_000))
    assert all(node.computed_tokens > 15_000 for node in result.nodes if node.role == "prefill")
    assert sum(node.computed_tokens for node in result.nodes) == 6000 + 100 * 1000


def test_a_request_that_fits_nowhere_counts_against_the_targets():
    latency = run([Arrival(0, 10, 1, [1]), Arrival(0, 50_000, 1, [2] * 50)], BOTH).latency
    assert (latency.requests, latency.failed, latency.within_targets) == (2, 1, 0.5)


@pytest.mark.parametrize("layout", [Layout(0, 2, 9000), Layout(1, 1, 9000)])
def test_skipping_uneventful_steps_changes_nothing(layout):
    def history(skip_steps):
        trace = CHATS.first(80).faster(4)
        fleet = SimulatedFleet(layout, DEFAULT_PROFILE, POLICIES["round-robin"], trace, skip_steps)
        fleet.replay()
        assert not any(node.core.scheduler.pool.num_active for node in fleet.nodes.values())
        return [
            value
            for each in fleet.outcomes
            for value in (each.first_at, each.last_at, each.output_tokens, each.cached_tokens)
        ]

    assert history(True) == pytest.approx(history(False))


def test_windows_and_states_are_simulated_and_cost_some_reuse():
    def reused(groups):
        layout = replace(SPLIT, cache_tokens=200_000, groups=groups)
        fleet = SimulatedFleet(layout, DEFAULT_PROFILE, POLICIES["batonkv"], CHATS.first(60))
        fleet.replay()
        assert not any(each.error for each in fleet.outcomes)
        return sum(each.cached_tokens for each in fleet.outcomes)

    plain = reused(())
    assert plain / 2 < reused((Group("window", 2, 2), Group("state", 3, 1))) < plain


@pytest.mark.parametrize(("layout", "share"), [(BOTH, 0.9), (SPLIT, 0.75)])
def test_the_fleet_reuses_nearly_as_much_as_one_cache_and_stays_balanced(layout, share):
    layout = replace(layout, cache_tokens=80_000)
    pooled = CHATS.pooled_reuse(4 * layout.cache_tokens)
    assert CHATS.pooled_reuse(2 * layout.cache_tokens) < share * pooled  # so every node counts
    result = replay(CHATS, layout, DEFAULT_PROFILE, "batonkv", TARGETS)
    assert result.reuse > share * pooled
    assert result.imbalance < 1.3
    assert not result.latency.failed


def test_the_command_prints_one_object_and_needs_no_torch():
    code = "import sys; sys.modules['torch'] = None; from batonkv.cli.main import main; main()"
    command = [sys.executable, "-P", "-c", code, "simulate", "--requests", "30", "--json"]
    result = json.loads(subprocess.check_output(command))
    computed = sum(node["computed_tokens"] for node in result["nodes"])
    assert result["reuse"] == 1 - computed / result["latency"]["prompt_tokens"] > 0
    assert result["simulated"]
    assert [other["policy"] for other in result["baselines"]] == ["round-robin", "prefix-only"]


def test_a_label_survives_a_terminal_that_cannot_show_it(tmp_path):
    costs = {"prefill_tokens_per_s": 9000, "fetch_tokens_per_s": 9000, "decode_step_s": 0.01}
    (path := tmp_path / "lab.json").write_text(json.dumps(costs | {"source": "Zo\xeb\x1b[2J"}))
    flags = "--requests", "2", "--no-baselines", "--profile", str(path)
    result = CliRunner(charset="ascii").invoke(app, ["simulate", *flags], catch_exceptions=False)
    assert r"lab.json: Zo\xeb\x1b[2J" in result.stdout


def test_a_sweep_shows_and_draws_each_split(tmp_path):
    plot = tmp_path / "sweep.svg"
    flags = "--requests", "20", "--nodes", "3", "--sweep", "--plot", str(plot)
    text = CliRunner().invoke(app, ["simulate", *flags], catch_exceptions=False).stdout
    assert "simulated" in text
    assert DEFAULT_PROFILE.source in text
    assert ["0:3", "1:2", "2:1"] in [line.split() for line in text.splitlines()]
    assert "<svg" in plot.read_text()


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ("--prefill 2", "with --decode"),
        ("--nodes 4 --decode 2", "either --nodes"),
        ("--cache-tokens 100", "a block of 512"),
        ("--plot a.png", "needs --sweep"),
        ("--sweep --plot missing/a.png", "cannot be written"),
        ("missing.jsonl", "cannot read missing.jsonl"),
        ("missing.jsonl --rate 9", "cannot change a trace"),
    ],
)
def test_flags_that_cannot_work_are_refused(flags, problem):
    with pytest.raises(StartupError, match=problem):
        CliRunner().invoke(app, ["simulate", *flags.split()], catch_exceptions=False)
