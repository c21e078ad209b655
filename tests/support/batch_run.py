"""Many requests at once on one engine, with no node around it."""

from collections import defaultdict
from dataclasses import replace

from batonkv.engine.execution.loop import StepLoop
from batonkv.scheduling.generation import Generations
from batonkv.scheduling.scheduler import Scheduler


class BatchRun:
    """A fresh scheduler, whose settings may be tighter than the engine's."""

    def __init__(self, engine, overlap=True, **limits):
        self.scheduler, self.steps = Scheduler(replace(engine.limits, **limits)), []
        self._generations = Generations(self.scheduler)
        self._loop = StepLoop(
            engine.runner, lambda: self.scheduler.plan(0.0), self._complete, overlap=overlap
        )

    def __call__(self, *requests):
        """The `Token`s of each choice of each request."""
        self._tokens = defaultdict(list)
        for index, request in enumerate(requests):
            self.scheduler.add(self._generations.start(str(index), request).leader)
        while self._generations.active or self._loop.busy:
            self._loop.wait()
            self._loop.advance()
            assert self._loop.busy or not self._generations.active, "work is left, but not planned"
        assert self.scheduler.pool.num_active == 0
        return [self._tokens[key] for key in sorted(self._tokens)]

    def _complete(self, result):
        self.steps.append(self.scheduler.complete())
        for generation, tokens in self._generations.accept(result.sampled).items():
            for token in tokens:
                self._tokens[int(generation.key), token.choice].append(token)
