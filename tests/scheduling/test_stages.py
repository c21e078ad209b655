"""Planning for a pipeline, and what other ranks are sent of each step."""

from collections import Counter
from random import Random

import pytest

from batonkv.bench.step_messages import streams
from batonkv.cache import states
from batonkv.engine.execution.changes import StepReader, StepWriter
from batonkv.scheduling.step import PENDING
from support.driver import Driver, tokens
from support.tag_drafter import DraftedTagModel
from support.tags import GROUP_KINDS, random_groups


def as_a_rank_gets_them(driver):
    """Its model then runs only what has come through a message."""
    writer, reader, run = StepWriter(with_draws=True), StepReader(samples=True), driver._model.run

    def relayed(step):
        read = reader.read(writer.write(step))
        assert read == step
        assert driver.settings.stages == 1 or all(PENDING not in c.tokens for c in step.chunks)
        return run(read)

    driver._model.run = relayed
    return driver


def test_any_work_comes_through_any_stages_and_their_messages(monkeypatch):
    monkeypatch.setattr(states, "SNAPSHOT_EVERY", 8)
    seen = Counter()
    for seed in range(80):
        print("seed", seed)
        random = Random(seed)
        stages = random.choice([1, 2, 2, 3, 5])
        driver = Driver(
            num_blocks=random.randint(2, 24),
            block_size=random.choice([1, 2, 4, 7]),
            seqs=random.choice([1, 3, 16]),
            budget=random.choice([1, 5, 64]),
            caching=random.random() < 0.8,
            stages=stages,
            depth=stages + random.choice([0, 1]),
            groups=random_groups(random, random.choice(GROUP_KINDS)) * random.choice([0, 1]),
            speculative_tokens=random.choice([0, 3]),
        )
        as_a_rank_gets_them(driver)
        for _ in range(random.randint(1, 8)):
            length = random.randint(1, min(driver.settings.context_tokens - 1, 90))
            prompt, priority = tokens(length, random.randrange(3)), random.choice([0, 0, 1, -1])
            sampling = {"n": random.choice([1, 1, 2, 5]), "beam_search": random.random() < 0.15}
            sampling["repetition_penalty"] = random.choice([1, 1.2])
            driver.submit(prompt, random.randint(1, 40), priority, **sampling)
            for _ in range(random.choice([0, 1, 2, 6])):
                driver.step()
            if random.random() < 0.2:
                driver.cancel(random.choice(list(driver.requests)))
        driver.finish()
        if stages > 1:
            scheduler = driver.scheduler
            seen.update(preempted=scheduler.preemptions, drafts=scheduler.drafter.accepted)
    assert all(seen.values()), seen


def test_streams_are_shared_out_so_that_every_stage_has_a_step():
    driver = Driver(num_blocks=256, stages=3, depth=4)
    for seed in range(12):
        driver.submit(tokens(10, seed), 30)
    sizes = [len(driver.step().chunks) for _ in range(40)]
    assert sizes[-30:] == [4] * 30
    assert len(driver._in_flight) == 2  # beside the one that has just ended
    driver.finish()


def test_one_prompts_chunks_follow_each_other_through_the_stages():
    driver = Driver(num_blocks=64, budget=32, stages=3, depth=4)
    driver.submit(tokens(200), 1)
    driver.step()
    assert [step.chunks[0].start for step in driver._in_flight] == [32, 64, 96]
    driver.finish()


def test_a_message_does_not_grow_with_the_context():
    def mean_bytes(context):
        writer = StepWriter(with_draws=True)
        sizes = [len(writer.write(step)) for step in streams(16, context, steps=33)]
        return sum(sizes[1:]) / 32

    assert mean_bytes(32_000) < 1.2 * mean_bytes(300) < 16 * 40


def drafting(kind, num_blocks):
    driver = Driver(num_blocks, 2, speculative_tokens=3, drafter=kind, drafter_context=1024)
    driver._model = DraftedTagModel(num_blocks, driver.settings)
    return as_a_rank_gets_them(driver)


@pytest.mark.parametrize("kind", ["small model", "head"])
def test_a_drafters_tables_come_through_a_preemption(kind):
    driver = drafting(kind, num_blocks=64)
    for seed in range(4):
        driver.submit(tokens(20, seed % 2), 80)
    driver.finish()
    assert driver.scheduler.preemptions and driver.scheduler.drafter.accepted


@pytest.mark.parametrize("kind", ["small model", "head"])
def test_a_drafters_tables_are_sent_once(kind):
    driver, writer = drafting(kind, num_blocks=256), StepWriter(with_draws=True)
    driver.submit(tokens(300), 100)
    written = [(step, writer.write(step)) for step in iter(driver.step, None)]
    first, *later = (len(message) for step, message in written if step.drafter)
    assert max(later) < 150 < first  # 150 blocks take at least a byte each
