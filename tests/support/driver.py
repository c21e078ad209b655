"""A scheduler, driven as the step loop drives it, on a model whose KV is tags."""

from collections import Counter, defaultdict, deque
from random import Random

from batonkv.protocol.generation import Request, Sampling
from batonkv.scheduling.generation import Generations
from batonkv.scheduling.scheduler import Scheduler
from batonkv.scheduling.settings import SchedulerSettings
from batonkv.scheduling.sizing import with_state_slots
from support.tags import TAG_VOCAB, TagModel, expected_output


class Driver:
    def __init__(
        self, num_blocks, block_size=16, seqs=16, budget=512, caching=True, depth=2, **more
    ):
        settings = SchedulerSettings(
            num_blocks=num_blocks,
            block_size=block_size,
            max_model_len=1024,
            max_num_seqs=seqs,
            max_num_batched_tokens=budget,
            enable_prefix_caching=caching,
            **more,
        )
        self.settings = with_state_slots(settings)
        self.scheduler = Scheduler(self.settings)
        self.generations = Generations(self.scheduler)
        self.pool, self.counts = self.scheduler.pool, self.scheduler.cache.counts
        self.requests, self.outputs, self.finished = {}, defaultdict(list), []
        self.peak_blocks = 0
        self._model = TagModel(self.settings.num_pages, block_size, self.settings.groups)
        self._depth, self._in_flight = depth, deque()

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
        assert self.pool.num_active == self.scheduler.cache.slots.num_active == 0
        for key, request in self.requests.items():
            sampled = request and not request.sampling.beam_search
            for choice in range(request.sampling.n if sampled else 0):
                expected = expected_output(request, choice, self.settings.context_tokens)
                assert self.outputs[key, choice] == expected

    def _check_blocks(self):
        self.peak_blocks = max(self.peak_blocks, self.pool.num_active)
        owners = Counter(block for s in self.scheduler.admitted for block in s.blocks)
        assert all(self.pool.references(block) >= count for block, count in owners.items())
        touched = {b for step in self._in_flight for chunk in step.chunks for b in chunk.blocks}
        touched |= {b for step in self._in_flight for copy in step.copies for b in copy}
        for places in (c.places for step in self._in_flight for c in step.chunks if c.places):
            touched.update(places.load, places.save)
        assert all(map(self.pool.references, touched)), "a step in flight touches a free block"
        for sequence in self.scheduler.admitted:
            drafts = self.settings.speculative_tokens
            longest = max(len(sequence.tokens), sequence.planned + drafts)
            assert len(sequence.blocks) <= self.settings.blocks_for(longest)


def tokens(count, seed=0):
    return Random(seed).choices(range(TAG_VOCAB), k=count)
