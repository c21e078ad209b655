"""Running a model without an engine: whole, or with a thread for each rank."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Barrier, Lock, current_thread

import torch

from batonkv.engine.execution import ranks as collectives
from batonkv.kernels.choice import choose_backend
from batonkv.kernels.scattered import scattered_batch
from batonkv.layers.loader import Target
from batonkv.layers.sharding import Shard
from batonkv.models.general.classes import ModelClass
from batonkv.models.registry import blueprint_of

CPU = torch.device("cpu")


def logprobs_of(model, tokens):
    """[token, vocab]: the distribution after each."""
    batch, blocks = scattered_batch([(len(tokens), len(tokens))])
    batch = replace(batch, token_ids=torch.tensor(tokens, dtype=torch.int32))
    pool = torch.zeros(model.kv_shape(blocks, 16))
    return model.logits(model.forward(batch, pool)).log_softmax(-1)


class Threads:
    """In place of torch.distributed, with a thread for each rank."""

    def __init__(self, size):
        self._barrier, self._offered = Barrier(size, timeout=60), {}

    def all_gather(self, parts, own, group=None):
        self._offered[current_thread().rank] = own.clone()
        self._barrier.wait()
        parts[:] = [tensor for _, tensor in sorted(self._offered.items())]
        self._barrier.wait()

    def all_reduce(self, tensor, group=None):
        self.all_gather(parts := [], tensor)
        tensor.copy_(sum(parts))

    def broadcast(self, tensor, source, group=None):
        self.all_gather(parts := [], tensor)
        tensor.copy_(parts[source])


def assert_ranks_compute_the_whole(checkpoint, monkeypatch, most_weights, rounding=None):
    blueprint, load, lock = blueprint_of(checkpoint), ModelClass.load, Lock()

    def load_alone(*arguments):
        with lock:  # transformers patches torch while it loads
            return load(*arguments)

    monkeypatch.setattr(ModelClass, "load", load_alone)
    monkeypatch.setattr(collectives, "distributed", Threads(4))

    def run(shard):
        current_thread().rank = shard.rank
        backend = choose_backend("auto", CPU, 1)
        model = blueprint.build(Target(backend, torch.float32, 64, shard, rounding))
        batch, blocks = scattered_batch([(45, 45), (3, 3)])
        pool = torch.zeros(model.kv_shape(blocks, 16))
        return model, model.logits(model.forward(batch, pool)), pool

    shards = [collectives.RankShard(rank, 4, device=CPU) for rank in range(4)]
    with ThreadPoolExecutor(4) as threads:
        whole, expected, whole_pool = threads.submit(run, Shard()).result()
        results = list(threads.map(run, shards))
    for shard, (model, logits, pool) in zip(shards, results, strict=True):
        torch.testing.assert_close(logits, expected, rtol=0, atol=2e-4)
        own = whole_pool[:, list(shard.heads(whole_pool.shape[1]))]
        torch.testing.assert_close(pool, own, rtol=0, atol=2e-4)
        assert model.weights_digest == whole.weights_digest
        assert model.weight_bytes < most_weights * whole.weight_bytes
