"""Steps take the virtual time that a machine's profile gives them."""

from collections import defaultdict, deque
from itertools import pairwise
from random import Random

import pytest
from msgspec.structs import replace

from batonkv.bench.load.presets import batch_lengths
from batonkv.bench.simulator.profile import Profile
from batonkv.protocol.generation import Request, Sampling
from batonkv.scheduling.generation import Generations
from batonkv.scheduling.pace import pacer_for
from batonkv.scheduling.scheduler import Scheduler
from batonkv.scheduling.settings import SchedulerSettings
from batonkv.scheduling.step import Chunk, Sampled, Step


def machine(tokens_per_s, step_s, decode_context_s, prefill_context_s, budget):
    return Profile(
        prefill_tokens_per_s=tokens_per_s,
        fetch_tokens_per_s=1,
        decode_step_s=step_s,
        decode_context_s=decode_context_s,
        prefill_context_s=prefill_context_s,
        max_num_batched_tokens=budget,
    )


SMALL_ON_CPU = machine(930, 0.010, 1.3e-6, 4e-7, 512)
LARGE_ON_CPU = machine(65, 0.150, 1e-5, 1.1e-6, 512)
GPU = machine(40_000, 0.010, 4e-8, 1e-9, 8192)


class Node:
    def __init__(self, profile, gap_s=None, stages=1, warm_error=1, pacer=None):
        budget = profile.max_num_batched_tokens
        settings = SchedulerSettings(2048, 64, 2**17, 64, budget, False, stages=stages)
        rates = profile.prefill_tokens_per_s * warm_error, profile.decode_step_s / warm_error
        self.pacer = pacer or pacer_for(settings, rates, gap_s)
        self.scheduler = Scheduler(settings, self.pacer)
        self.generations, self.profile = Generations(self.scheduler), profile
        self.now, self.slowness, self.times, self.chunks = 0.0, lambda: 1, defaultdict(list), []
        self._free_at, self._in_flight = [0.0] * stages, deque()

    def submit(self, key, length, max_tokens=1, **sampling):
        sampling = Sampling(max_tokens=max_tokens, seed=0, **sampling)
        request = Request(prompt=[1] * length, sampling=sampling)
        self.scheduler.add(self.generations.start(key, request).leader)

    def step(self):
        while len(self._in_flight) <= len(self._free_at) and (step := self.scheduler.plan(0)):
            at, seconds = self.now, self.profile.step_s(step) * self.slowness()
            for stage, free_at in enumerate(self._free_at):
                at = self._free_at[stage] = max(at, free_at) + seconds
            self._in_flight.append((at, seconds))
            self.chunks += [len(chunk.tokens) for chunk in step.chunks if len(chunk.tokens) > 1]
        self.now, seconds = self._in_flight.popleft()
        chunks = self.scheduler.complete(seconds).chunks
        for generation in self.generations.accept(
            [Sampled(c.sequence, 1) for c in chunks if c.draw]
        ):
            self.times[generation.key].append(self.now)

    def stream(self, steps=1, max_tokens=9999, **sampling):
        self.submit("stream", 16, max_tokens, **sampling)
        for _ in range(steps):
            self.step()
        return self

    def prompt(self, length):
        """The seconds to its token."""
        self.submit(key := str(sent_at := self.now), length)
        self.chunks = []
        while not self.times[key]:
            self.step()
        return self.now - sent_at

    @property
    def gaps(self):
        return [after - before for before, after in pairwise(self.times["stream"])]


@pytest.mark.parametrize(("profile", "length"), [(SMALL_ON_CPU, 4096), (GPU, 100_000)])
def test_a_long_prompt_neither_stalls_a_stream_nor_takes_much_longer(profile, length):
    paced, plain = Node(profile).stream(), Node(profile, gap_s=0).stream()
    assert paced.prompt(length) < 1.05 * plain.prompt(length)
    assert max(paced.gaps) < 0.14 and max(plain.gaps) > 0.6
    assert paced.chunks[1] > 2 * paced.chunks[-2]  # attention grows with the depth


def test_without_a_stream_prompts_get_the_whole_budget():
    node = Node(SMALL_ON_CPU).stream(steps=3, max_tokens=3)
    node.submit("earlier", 512)
    node.prompt(1024)
    assert node.chunks == [512] * 3


def test_a_streams_last_token_is_not_held_up_either():
    node = Node(SMALL_ON_CPU).stream(max_tokens=3)
    node.prompt(1024)
    assert len(node.gaps) == 2 and max(node.gaps) < 0.14


def test_prompts_keep_most_of_a_machine_whose_decode_step_is_past_the_gap():
    paced, plain = Node(LARGE_ON_CPU).stream(), Node(LARGE_ON_CPU, gap_s=0).stream()
    assert paced.prompt(1024) < 1.1 * plain.prompt(1024)
    assert max(paced.gaps) < 0.7 and max(plain.gaps) > 7


def test_a_gap_that_is_asked_for_holds_down_to_the_least_chunk():
    node = Node(GPU, gap_s=0.02).stream()
    node.prompt(8192)
    assert 0.015 < max(node.gaps) < 0.023
    node = Node(LARGE_ON_CPU, gap_s=0.02).stream()
    node.prompt(240)
    assert node.chunks == [24] * 10


def test_many_short_prompts_share_one_steps_time_and_a_batch_loses_little():
    def seconds(node):
        for key, (length, output) in enumerate([(16, 64), *batch_lengths()]):
            node.submit(str(key) if key else "stream", length, output)
            if not key:
                node.step()
        while node.generations.active:
            node.step()
        return node.now

    assert seconds(paced := Node(SMALL_ON_CPU)) < 1.02 * seconds(Node(SMALL_ON_CPU, gap_s=0))
    assert max(paced.gaps) < 0.22


@pytest.mark.parametrize(("stages", "sampling"), [(2, {}), (1, {"grammar": "any"})])
def test_the_steps_that_a_stream_sits_out_share_its_gap(stages, sampling):
    node = Node(GPU, gap_s=0.12, stages=stages).stream(**sampling)
    node.prompt(40_000)
    assert 0.09 < max(node.gaps) < 0.14


def test_a_stream_on_one_replica_paces_anothers_prompt_and_waiting_teaches_nothing():
    streaming = Node(SMALL_ON_CPU).stream()
    for _ in range(80):
        streaming.pacer.record(Step([Chunk(0, 16, [1], [])], rows=(1, 512), num_tokens=1), 0.6)
    (other := Node(SMALL_ON_CPU, pacer=streaming.pacer)).prompt(512)
    assert 80 < other.chunks[0] < 120


@pytest.mark.parametrize("warm_error", [0.3, 3])
def test_a_streams_own_steps_correct_a_wrong_warm_up(warm_error):
    node = Node(SMALL_ON_CPU, warm_error=warm_error).stream(steps=80)
    node.prompt(1024)
    assert max(node.gaps) < 0.15 and node.chunks[0] > 70


@pytest.mark.parametrize("dearness", [0.1, 4])
def test_the_cost_of_depth_is_learned_and_kept_for_the_next_prompt(dearness):
    pair_s = dearness * GPU.prefill_context_s * 6
    node = Node(replace(GPU, prefill_context_s=pair_s)).stream()
    node.prompt(30_000)
    node.times["stream"].clear()
    node.prompt(30_000)
    assert all(0.09 < gap < 0.14 for gap in node.gaps[1:-1])


def test_chunks_follow_the_machines_speed_through_noise_and_a_stall():
    node, random = Node(SMALL_ON_CPU).stream(), Random(0)
    for slowness in 1, 2, 0.7:
        node.slowness = lambda usual=slowness: usual * random.lognormvariate(0, 0.1)
        node.prompt(1024)
        node.times["stream"].clear()
        node.prompt(1024)
        assert 0.1 < sum(node.gaps) / len(node.gaps) < 0.13 and max(node.gaps) < 0.18
    usual = node.chunks[0]
    node.slowness = iter([100] + [0.7] * 99).__next__
    node.prompt(512)
    assert min(node.chunks[:-1]) > 0.7 * usual
