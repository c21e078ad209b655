"""The scheduler with fewer slots than adapters, on a model whose KV is tags."""

from collections import defaultdict, deque
from itertools import count
from random import Random

import pytest

from batonkv.protocol.generation import Request, Sampling
from batonkv.scheduling.generation import Generations
from batonkv.scheduling.scheduler import Scheduler
from batonkv.scheduling.settings import SchedulerSettings
from support.tags import TAG_VOCAB, TagModel, expected_output


class Rig:
    """Two steps are in flight, and a load ends only when the test says so."""

    def __init__(self, slots, num_blocks=200):
        settings = SchedulerSettings(num_blocks, 4, 256, 8, 32, adapter_slots=slots)
        self.scheduler = Scheduler(settings)
        self.slots, self.generations = self.scheduler.adapters, Generations(self.scheduler)
        self.outputs, self.loads, self.loaded = defaultdict(list), deque(), []
        self._model, self._in_flight, self._keys = TagModel(num_blocks, 4), deque(), count()
        self._memory = [None] * slots

    def submit(self, name, tokens=3, prompt=(5, 6, 7), **sampling):
        key, sampling = str(next(self._keys)), Sampling(max_tokens=tokens, seed=0, **sampling)
        request = Request(prompt=[*prompt], sampling=sampling, adapter=name, adapter_name=name)
        self.scheduler.add(self.generations.start(key, request).leader)
        return key, request

    def step(self, loads=9):
        for _ in range(min(loads, len(self.loads))):
            order = self.loads.popleft()
            self._memory[order.slot] = order.digest
            self.loaded.append(order.digest)
            self.slots.loaded(order.digest, 0.1)
        while len(self._in_flight) < 2 and (step := self.scheduler.plan(0.0)):
            self._in_flight.append(step)
        for order in self.slots.take_orders():
            self._memory[order.slot] = None  # it may be overwritten from now on
            self.loads.append(order)
        assert all(c.adapter in ["", *self._memory] for s in self._in_flight for c in s.chunks)
        assert self._in_flight or self.loads or not self.generations.active, "it is stuck"
        if self._in_flight:
            results = self._model.run(self._in_flight.popleft())
            self.scheduler.complete()
            for generation, tokens in self.generations.accept(results).items():
                for token in tokens:
                    self.outputs[generation.key, token.choice].append(token.id)

    def finish(self):
        while self.generations.active or self._in_flight:
            self.step()


def test_the_least_recently_used_adapter_is_evicted():
    rig = Rig(slots=2)
    for name in "abacab":
        rig.submit(name)
        rig.finish()
    assert rig.loaded == [*"abcb"] and rig.slots.evictions == 2


def test_a_slow_load_holds_up_only_its_own_requests():
    rig = Rig(slots=2)
    rig.submit("held")
    rig.finish()
    slow, *others = (rig.submit(name)[0] for name in ("slow", "", "held"))
    for _ in range(9):
        rig.step(loads=0)
    assert [*rig.generations.active] == [slow]
    assert all(len(rig.outputs[key, 0]) == 3 for key in others)


def test_a_stream_of_requests_cannot_keep_a_slot_from_an_earlier_one():
    rig = Rig(slots=1)
    rig.submit("popular", tokens=9)
    rig.step(), rig.step()
    rare, _ = rig.submit("rare")
    for _ in range(25):
        rig.submit("popular", tokens=9)
        rig.step()
    assert rare not in rig.generations.active


@pytest.mark.parametrize("seed", range(20))
def test_no_step_meets_a_slot_that_is_being_loaded(seed):
    rng = Random(seed)
    rig, requests = Rig(slots=rng.randint(1, 4), num_blocks=rng.choice([12, 200])), {}
    for _ in range(150):
        if rng.random() < 0.3:
            name, prompt = rng.choice(["", *"abcdef"]), rng.choices(range(TAG_VOCAB), k=9)
            key, request = rig.submit(name, rng.randint(1, 20), prompt, n=rng.randint(1, 3))
            requests[key] = request
        if rig.generations.active and rng.random() < 0.05:
            rig.generations.cancel(key := rng.choice([*rig.generations.active]))
            del requests[key]
        rig.step(loads=rng.random() < 0.5)
    rig.finish()
    assert rig.slots.evictions
    for key, request in requests.items():
        for choice in range(request.sampling.n):
            assert rig.outputs[key, choice] == expected_output(request, choice, 256)
