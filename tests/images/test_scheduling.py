"""Images in block names and in the scheduler's plans. No model takes part."""

from hashlib import sha256

import pytest

from batonkv.common.errors import RequestError
from batonkv.protocol.generation import Request, Sampling
from batonkv.protocol.hashing import block_hash, prefix_names, root_hash
from batonkv.protocol.images import Image, as_seen_by
from batonkv.scheduling import images as gate
from batonkv.scheduling.generation import Generations
from batonkv.scheduling.pace import pacer_for
from batonkv.scheduling.scheduler import Scheduler
from batonkv.scheduling.settings import SchedulerSettings
from batonkv.scheduling.step import Sampled

TOKENS = [7] * 40


def image(name, start, end):
    return Image(sha256(name.encode()).digest(), ((start, end),))


def names(*images):
    return prefix_names(root_hash(), TOKENS, 16, images)


@pytest.mark.parametrize("start", [0, 15, 16, 31, 33])
def test_an_image_renames_the_block_that_it_begins_in_and_all_after(start):
    a, b, moved = image("a", start, 40), image("b", start, 40), image("a", start ^ 1, 40)
    by_block = zip(names(), names(a), names(b), names(moved), strict=True)
    assert [len(set(each)) for each in by_block] == [1 if i < start // 16 else 4 for i in range(3)]
    assert names(a)[1:] == prefix_names(names(a)[0], TOKENS[16:], 16, [a], first=16)


def test_the_name_of_a_block_with_an_image_is_pinned():
    seen = sha256(sha256(b"a").digest() + b"tower salt:tenant").digest()
    parent = sha256(b"image:" + root_hash() + seen + b"3").digest()
    images = as_seen_by("tower", "tenant", [image("a", 3, 9)])
    assert names(*images)[0] == block_hash(parent, TOKENS[:16])


class Driver:
    def __init__(self, budget=64, whole=False, gap_s=0):
        settings = SchedulerSettings(64, 4, 256, 8, budget, tower="t", whole_images=whole)
        self.scheduler = Scheduler(settings, pacer_for(settings, (10, 1), gap_s))
        self.generations, self.gate = Generations(self.scheduler), self.scheduler.images

    def submit(self, key, length, *images, max_tokens=1):
        sampling = Sampling(max_tokens=max_tokens, seed=0)
        request = Request(prompt=[ord(key)] * length, sampling=sampling, images=images)
        self.scheduler.add(self.generations.start(key, request).leader)

    def step(self):
        """What it has computed: from and to, by key."""
        if not (step := self.scheduler.plan(0.0)):
            return {}
        spans = {self.generations.owner(c.sequence).key: (c.start, c.end) for c in step.chunks}
        self.scheduler.complete()
        self.generations.accept([Sampled(c.sequence, 1) for c in step.chunks if c.draw])
        return spans

    def run_tower(self):
        """The indices of the images that were missing, and how many others were dropped."""
        missing = list(self.gate.missing().values())
        dropped = [self.gate.add(sequence.images[index]) for sequence, index in missing]
        return [index for _, index in missing], sum(map(len, dropped))


def test_a_prompt_waits_at_its_image_and_holds_up_nothing_else():
    driver = Driver()
    driver.submit("a", 30, image("x", 5, 12), image("y", 14, 20), image("x", 21, 28))
    driver.submit("b", 9)
    assert driver.step() == {"a": (0, 5), "b": (0, 9)}
    assert driver.step() == {}
    assert driver.run_tower() == ([0, 1], 0)
    assert driver.step() == {"a": (5, 30)}


def test_an_image_whose_kv_is_cached_needs_no_tower_and_spare_rows_are_bounded(monkeypatch):
    monkeypatch.setattr(gate, "_SPARE_ROWS", 0)
    driver = Driver()
    for key, dropped in ("a", 0), ("b", 1):
        driver.submit(key, 30, image(key, 0, 12))
        assert driver.step() == {} and driver.run_tower() == ([0], dropped)
        assert driver.step() == {key: (0, 30)}
    driver.submit("a", 30, image("a", 0, 12))
    assert driver.step() == {"a": (28, 30)} and not driver.gate.missing()


@pytest.mark.parametrize(("whole", "end"), [(True, 50), (False, 24)])
def test_beside_a_stream_a_chunk_grows_only_to_hold_a_whole_image(whole, end):
    driver = Driver(whole=whole, gap_s=0.1)
    driver.submit("s", 1, max_tokens=9)
    driver.submit("a", 90, image("x", 0, 50))
    assert driver.step() == {"s": (0, 1)}
    driver.run_tower()
    assert driver.step() == {"s": (1, 2), "a": (0, end)}
    assert driver.step() == {"s": (2, 3), "a": (end, end + 24)}


def test_an_image_that_attends_both_ways_is_never_cut_nor_overtaken_for_ever():
    driver = Driver(budget=10, whole=True)
    driver.submit("s", 1, max_tokens=3)
    driver.submit("a", 16, image("x", 3, 13))
    assert driver.step() == {"s": (0, 1), "a": (0, 3)}
    driver.run_tower()
    driver.submit("b", 2, max_tokens=9)
    assert [driver.step(), driver.step()] == [{"s": (1, 2)}, {"s": (2, 3)}]
    assert driver.step() == {"a": (3, 13)}
    with pytest.raises(RequestError, match="11 tokens needs --max-num-batched-tokens"):
        driver.submit("c", 16, image("y", 3, 14))
