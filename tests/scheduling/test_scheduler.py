"""The scheduler, driven as the step loop drives it, on a model whose KV is tags."""

from collections import Counter, defaultdict, deque
from random import Random

import pytest

from batonkv.common.errors import RequestError
from batonkv.protocol.generation import Request, Sampling
from batonkv.scheduling.generation import Generations
from batonkv.scheduling.scheduler import Scheduler
from batonkv.scheduling.sequence import State
from batonkv.scheduling.settings import SchedulerSettings
from support.tags import TAG_VOCAB, TagModel, expected_output


class Driver:
    def __init__(self, num_blocks, block_size=16, seqs=16, budget=512, caching=True, depth=2):
        self.settings = SchedulerSettings(
            num_blocks=num_blocks,
            block_size=block_size,
            max_model_len=1024,
            max_num_seqs=seqs,
            max_num_batched_tokens=budget,
            enable_prefix_caching=caching,
        )
        self.scheduler = Scheduler(self.settings)
        self.generations = Generations(self.scheduler)
        self.pool, self.counts = self.scheduler.pool, self.scheduler.cache.counts
        self.requests, self.outputs, self.finished = {}, defaultdict(list), []
        self.peak_blocks = 0
        self._model, self._depth, self._in_flight = TagModel(num_blocks, block_size), depth, deque()

    def submit(self, prompt, max_tokens, priority=0, cache_salt="", **sampling):
        key = str(len(self.requests))
        sampling = Sampling(max_tokens=max_tokens, seed=len(self.requests), **sampling)
        request = Request(
            prompt=prompt, sampling=sampling, priority=priority, cache_salt=cache_salt
        )
        self.scheduler.add(self.generations.start(key, request).leader)
        self.requests[key] = request
        return key

    def cancel(self, key):
        self.generations.cancel(key)
        self.requests[key] = None

    def step(self):
        while len(self._in_flight) < self._depth and (step := self.scheduler.plan(0.0)):
            assert sum(len(c.tokens) for c in step.chunks) <= self.settings.max_num_batched_tokens
            assert len(step.chunks) <= self.settings.max_num_seqs
            self._in_flight.append(step)
        self._check_blocks()
        assert self._in_flight or not self.generations.active, "work is left, and none is planned"
        if not self._in_flight:
            return None
        results = self._model.run(step := self._in_flight.popleft())
        self.scheduler.complete()
        for generation, tokens in self.generations.accept(results).items():
            for token in tokens:
                self.outputs[generation.key, token.choice].append(token.id)
                self.finished += [generation.key] * bool(token.finish_reason)
        return step

    def finish(self):
        for _ in range(100_000):
            if not self.step():
                break
        assert not self.generations.active
        assert self.pool.num_active == 0
        for key, request in self.requests.items():
            for choice in range(request.sampling.n if request else 0):
                expected = expected_output(request, choice, self.settings.context_tokens)
                assert self.outputs[key, choice] == expected

    def _check_blocks(self):
        self.peak_blocks = max(self.peak_blocks, self.pool.num_active)
        owners = Counter(block for s in self.scheduler.admitted for block in s.blocks)
        assert all(self.pool.references(block) >= count for block, count in owners.items())
        touched = {b for step in self._in_flight for chunk in step.chunks for b in chunk.blocks}
        touched |= {b for step in self._in_flight for copy in step.copies for b in copy}
        assert all(map(self.pool.references, touched)), "a step in flight touches a free block"
        for sequence in self.scheduler.admitted:
            longest = max(len(sequence.tokens), sequence.planned)
            assert len(sequence.blocks) <= self.settings.blocks_for(longest)


def tokens(count, seed=0):
    return Random(seed).choices(range(TAG_VOCAB), k=count)


@pytest.mark.parametrize(
    "seeds", [range(start, start + 100) for start in range(0, 400, 100)], ids=str
)
def test_no_block_is_lost_or_misread_and_every_request_ends(seeds):
    preemptions = 0
    for seed in seeds:
        print("seed", seed)
        random = Random(seed)
        driver = Driver(
            num_blocks=random.randint(2, 24),
            block_size=random.choice([1, 2, 4, 7]),
            seqs=random.choice([1, 3, 16]),
            budget=random.choice([1, 5, 64]),
            caching=random.random() < 0.8,
            depth=random.choice([1, 2]),
        )
        for _ in range(random.randint(1, 12)):
            prompt = tokens(
                random.randint(1, driver.settings.context_tokens - 1), random.randrange(3)
            )
            stops = frozenset([0] if random.random() < 0.3 else [])
            n, priority = random.choice([1, 1, 2, 5]), random.choice([0, 0, 1, -1])
            driver.submit(prompt, random.randint(1, 30), priority, n=n, stop_token_ids=stops)
            for _ in range(random.choice([0, 1, 2, 6])):
                driver.step()
            if random.random() < 0.2:
                driver.cancel(random.choice(list(driver.requests)))
        driver.finish()
        preemptions += driver.scheduler.preemptions
    assert preemptions > 0


@pytest.mark.parametrize("length", [*range(238, 259), 300])
def test_a_prompt_near_the_pools_size_finishes_or_is_refused_at_once(length):
    driver = Driver(num_blocks=16)
    if length > 256:
        with pytest.raises(RequestError, match=f"prompt is too long: {length} tokens"):
            driver.submit(tokens(length), 16)
    else:
        driver.submit(tokens(length), 16)
    driver.submit(tokens(10, seed=1), 4)
    driver.finish()


def test_requests_that_outgrow_the_pool_together_are_preempted_only_a_few_times():
    driver = Driver(num_blocks=8)
    for seed in range(4):
        driver.submit(tokens(48, seed), 60)
    driver.finish()
    assert 1 <= driver.scheduler.preemptions <= 4
    assert driver.counts.prompt["computed"] == 4 * 48
    assert driver.counts.recomputed > 0


def test_an_urgent_request_takes_the_blocks_of_a_running_one():
    driver = Driver(num_blocks=8)
    relaxed = driver.submit(tokens(80), 40)
    driver.step()
    urgent = driver.submit(tokens(80, seed=1), 4, priority=-1)
    driver.finish()
    assert driver.finished == [urgent, relaxed]


def test_nothing_is_preempted_for_an_urgent_request_that_still_would_not_fit():
    driver = Driver(num_blocks=8)
    driver.submit(tokens(70), 10, priority=-2)
    driver.submit(tokens(5, seed=1), 10)
    driver.step()
    driver.submit(tokens(100, seed=2), 4, priority=-1)
    driver.finish()
    assert driver.scheduler.preemptions == 0


def test_a_long_prompt_is_chunked_and_never_starves_a_stream():
    driver = Driver(num_blocks=64, budget=32, depth=1)
    driver.submit(tokens(4), 50)
    driver.step()
    driver.submit(tokens(100, seed=1), 1, priority=-1)
    sizes = [[len(chunk.tokens) for chunk in driver.step().chunks] for _ in range(4)]
    assert sizes == [[1, 31], [1, 31], [1, 31], [1, 7]]
    driver.finish()


def test_requests_that_share_a_cold_prefix_compute_it_once():
    driver = Driver(num_blocks=64, budget=100)
    for seed in range(1, 6):
        driver.submit(tokens(160) + tokens(10, seed), 4)
    driver.finish()
    assert driver.counts.prompt == {"computed": 160 + 5 * 10, "local": 4 * 160, "fetched": 0}


def test_salts_keep_prefixes_apart():
    driver = Driver(num_blocks=64)
    for salt in ("a", "b", "", "a"):
        driver.submit(tokens(33), 1, cache_salt=salt)
        driver.finish()
    assert driver.counts.prompt["local"] == 32


@pytest.mark.parametrize("caching", [True, False])
def test_choices_share_their_prompts_blocks(caching):
    driver = Driver(num_blocks=512, caching=caching)
    driver.submit(tokens(500), 4, n=8)
    driver.finish()
    assert driver.counts.prompt["computed"] == 500
    assert driver.peak_blocks <= 32 + 8  # the prompt, and a copy of its last block for each


def test_a_step_is_planned_before_the_last_ones_token_is_known():
    driver = Driver(num_blocks=8)
    driver.submit(tokens(4), 3)
    [sequence] = driver.scheduler.waiting
    driver.scheduler.plan(0.0)
    assert driver.scheduler.plan(0.0).chunks[0].start == len(sequence.tokens) == 4
    assert sequence.state is State.RUNNING
