"""A node of any shape in this process: a real engine for each rank, with queues for wires."""

from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from queue import SimpleQueue
from threading import Event
from types import SimpleNamespace

import torch

from batonkv.checkpoint.checkpoint import Checkpoint
from batonkv.engine.engine import load_engine
from batonkv.engine.execution import ranks as collectives
from batonkv.engine.execution.changes import StepReader
from batonkv.engine.execution.executor import RankExecutor
from batonkv.engine.execution.lockstep import Lockstep
from batonkv.engine.settings import EngineSettings
from batonkv.models.registry import blueprint_of
from batonkv.scheduling.generation import Generations
from batonkv.scheduling.scheduler import Scheduler

SMALL = {"dtype": "float32", "device": "cpu", "threads": 1, "num_blocks": 64}
SMALL |= {"max_model_len": 256, "max_num_seqs": 8, "max_num_batched_tokens": 32}


@dataclass
class _Group:
    own: int
    ranks: list[int]


class _Wires:
    """In place of torch.distributed. A group knows whose it is."""

    def __init__(self, node):
        pairs = [(one, other) for one in range(node.ranks) for other in range(node.ranks)]
        self._queues = {pair: SimpleQueue() for pair in pairs}
        self._stage = node.tensor * node.data

    def _swap(self, group, parts):
        for rank, part in zip(group.ranks, parts, strict=True):
            self._queues[group.own, rank].put(part.clone())
        return [self._queues[rank, group.own].get(timeout=60) for rank in group.ranks]

    def all_gather(self, parts, own, group):
        parts[:] = self._swap(group, [own] * len(group.ranks))

    def all_reduce(self, tensor, group):
        tensor.copy_(sum(self._swap(group, [tensor] * len(group.ranks))))

    def broadcast(self, tensor, source, group):
        tensor.copy_(self._swap(group, [tensor] * len(group.ranks))[group.ranks.index(source)])

    def all_to_all_single(self, out, rows, received, sent, group):
        parts = self._swap(group, rows.split(sent))
        assert [len(part) for part in parts] == received
        out.copy_(torch.cat(parts))

    def isend(self, tensor, target):
        self._queues[target - self._stage, target].put(tensor)
        return SimpleNamespace(wait=lambda: None)

    def recv(self, tensor, source):
        sent = self._queues[source, source + self._stage].get(timeout=60)
        assert (sent.shape, sent.dtype) == (tensor.shape, tensor.dtype)
        tensor.copy_(sent)


class _Shard(collectives.RankShard):
    def smallest(self, value):
        return value


class SplitNode:
    def __init__(self, model, node, monkeypatch, adapters=None, **settings):
        monkeypatch.setattr(collectives, "distributed", _Wires(node))
        blueprint_of(checkpoint := Checkpoint.open(model)).check_ranks(node)

        def load(rank):
            stage, replica, share = node.place(rank)
            shard = _Shard(
                *(share, node.tensor, node.tensor == node.data == 1),
                stage=stage,
                replica=replica,
                node=node,
                device=torch.device("cpu"),
                splitters=_Group(rank, [node.rank(stage, replica, i) for i in range(node.tensor)]),
                twins=_Group(rank, [node.rank(stage, i, share) for i in range(node.data)]),
            )
            return load_engine(checkpoint, EngineSettings(**SMALL | settings), adapters, shard)

        with ThreadPoolExecutor(node.ranks) as threads:
            self.node, self.engines = node, list(threads.map(load, range(node.ranks)))
        self.executors = [self._executor(replica) for replica in range(node.data)]
        self.schedulers = [Scheduler(self.engines[0].limits) for _ in range(node.data)]

    def _executor(self, replica):
        results = []

        def follower(rank):
            samples = rank == self.node.sampler(replica)
            steps, runner = StepReader(samples), self.engines[rank].runner

            def run(changes):
                future = runner.launch(steps.read(changes))
                results.extend([future] * samples)
                future.add_done_callback(Future.result)  # so that any rank's error is logged

            return run

        return RankExecutor(None, [*map(follower, self.node.of_replica(replica))], results.pop)

    def generate(self, *batches):
        """For each replica's requests, the `Token`s by request and choice."""
        stages = self.node.pipeline
        steps, woken = Lockstep(self.executors, stages + 1, stages), Event()
        outputs, everyone = [defaultdict(list) for _ in batches], []
        for scheduler, requests, tokens in zip(self.schedulers, batches, outputs, strict=True):
            everyone.append(generations := Generations(scheduler))
            for index, request in enumerate(requests):
                scheduler.add(generations.start(str(index), request).leader)

            def complete(result, scheduler=scheduler, generations=generations, tokens=tokens):
                scheduler.complete()
                for generation, new in generations.accept(result.sampled).items():
                    for token in new:
                        tokens[int(generation.key), token.choice].append(token)

            steps.join(lambda scheduler=scheduler: scheduler.plan(0.0), complete, woken.set)
        steps.advance()
        while steps.busy:
            assert woken.wait(120)
            woken.clear()
            steps.advance()
        assert not any(each.active for each in everyone)
        return outputs
