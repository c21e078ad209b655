"""The scheduler over windows and recurrent states, on a model whose KV is tags."""

from collections import Counter
from random import Random

import pytest

from batonkv.cache import states
from batonkv.cache.tails import Tails
from batonkv.protocol.groups import Group
from support.driver import Driver, tokens
from support.tags import GROUP_KINDS, random_groups

WINDOW, STATE = Group("window", pages=3, reach=2), Group("state", pages=4, reach=1)


def test_no_page_or_slot_is_lost_or_misread_and_every_request_ends(monkeypatch):
    monkeypatch.setattr(states, "SNAPSHOT_EVERY", 8)
    seen = Counter()
    for seed in range(120):
        print("seed", seed)
        random = Random(seed)
        driver = Driver(
            num_blocks=random.randint(2, 16),
            block_size=random.choice([1, 2, 4, 7]),
            seqs=random.choice([1, 3, 16]),
            budget=random.choice([1, 5, 64]),
            caching=random.random() < 0.8,
            depth=random.choice([1, 2]),
            groups=random_groups(random, random.choice(GROUP_KINDS)),
            speculative_tokens=random.choice([0, 3]),
        )
        for _ in range(random.randint(1, 8)):
            length = random.randint(1, min(driver.settings.context_tokens - 1, 90))
            prompt, n = tokens(length, random.randrange(3)), random.choice([1, 1, 2, 5])
            priority, beams = random.choice([0, 0, 1, -1]), random.random() < 0.15
            driver.submit(prompt, random.randint(1, 25), priority, n=n, beam_search=beams)
            for _ in range(random.choice([0, 1, 2, 6])):
                driver.step()
            if random.random() < 0.2:
                driver.cancel(random.choice(list(driver.requests)))
        driver.finish()
        scheduler = driver.scheduler
        seen.update(preempted=scheduler.preemptions, drafts=scheduler.drafter.accepted)
        seen.update(hits=driver.counts.prompt["local"])
    assert all(seen.values()), seen


def test_the_resume_point_is_the_longest_prefix_with_its_whole_tail():
    for seed in range(300):
        random = Random(seed)
        tails = Tails(random_groups(random, random.choice(GROUP_KINDS)), block_size=1)
        chain = [random.randbytes(32) for _ in range(random.randrange(20))]
        pages = (name for block in chain for name in tails.of_block(block))
        held = {name for name in pages if random.random() < 0.9}
        whole = (d for d in range(len(chain) + 1) if held.issuperset(tails.of_prefix(chain[:d])))
        assert tails.resume_depth(chain, held.__contains__) == max(whole)


def hits(driver, prompt, max_tokens=1, **sampling):
    before = driver.counts.prompt["local"]
    key = driver.submit(prompt, max_tokens, **sampling)
    driver.finish()
    return driver.counts.prompt["local"] - before, driver.outputs[key, 0]


def test_a_window_holds_only_itself_and_a_chunk():
    driver = Driver(num_blocks=30, budget=32, depth=1, groups=(WINDOW,))
    assert driver.settings.context_tokens == 1024  # where whole windows would allow 481
    hits(driver, tokens(960), 40)
    assert driver.peak_blocks <= 63 + 3 * (2 + 1 + 2)


def test_a_window_model_reuses_any_prefix():
    driver = Driver(num_blocks=64, groups=(WINDOW,))
    hits(driver, tokens(300))
    assert hits(driver, tokens(100) + tokens(50, seed=1))[0] == 96


@pytest.mark.parametrize("groups", [(STATE,), (WINDOW, STATE)])
def test_a_next_turn_resumes_at_the_last_prompts_last_boundary(groups):
    driver = Driver(num_blocks=64, groups=groups)
    _, reply = hits(driver, tokens(205), 20)
    assert hits(driver, tokens(205) + reply + tokens(30, seed=1))[0] == 192


@pytest.mark.parametrize("groups", [(STATE,), (WINDOW, STATE)])
def test_a_shared_prefix_is_reused_from_the_third_request_on(groups):
    driver = Driver(num_blocks=64, groups=groups)
    found = [hits(driver, tokens(100) + tokens(60, seed))[0] for seed in range(1, 5)]
    assert found == [0, 0, 96, 96]


def test_requests_that_share_a_cold_prefix_compute_it_only_twice():
    driver = Driver(num_blocks=128, budget=100, groups=(STATE,))
    for seed in range(1, 6):
        driver.submit(tokens(160) + tokens(40, seed), 4)
    driver.finish()
    assert driver.counts.prompt["local"] == 3 * 160


def test_only_the_newest_snapshot_of_an_output_is_kept_when_room_runs_out():
    driver = Driver(num_blocks=64, groups=(STATE,))
    _, reply = hits(driver, tokens(20), 800)
    hits(driver, tokens(16 * 9, seed=1))  # evicts two snapshots' worth, and nothing else
    assert hits(driver, tokens(20) + reply)[0] == 768
    assert hits(driver, tokens(20) + reply[:600])[0] < 256


@pytest.mark.parametrize("caching", [True, False])
def test_choices_resume_from_their_prompts_snapshot(caching):
    driver = Driver(num_blocks=64, caching=caching, groups=(WINDOW, STATE))
    driver.submit(tokens(500), 1, n=4)
    computed = sum(step.num_tokens for step in iter(driver.step, None))
    assert computed == 500 + 3 * 4
    driver.finish()


def test_beams_compute_each_token_once():
    driver = Driver(num_blocks=64, groups=(WINDOW, STATE))
    driver.submit(tokens(50), 30, n=4, beam_search=True)
    assert sum(step.num_tokens for step in iter(driver.step, None)) == 50 + 4 * 29
    driver.finish()
