"""The scheduler, driven as the step loop drives it, on a model whose KV is tags."""

from random import Random

import pytest

from batonkv.common.errors import RequestError
from batonkv.scheduling.sequence import State
from support.driver import Driver, tokens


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
