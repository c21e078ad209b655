"""Real nodes in the test's own process, on loopback sockets, with the test as their router."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
import torch

from batonkv.checkpoint.checkpoint import Checkpoint
from batonkv.checkpoint.reading import ConfigOptions
from batonkv.common.sockets import listen
from batonkv.engine.engine import load_engine
from batonkv.engine.settings import EngineSettings
from batonkv.layers.loader import Target
from batonkv.layers.sharding import Shard
from batonkv.models.registry import blueprint_of
from batonkv.node.node import Node
from batonkv.node.settings import NodeSettings
from batonkv.node.storage import open_storages
from batonkv.protocol.connection import Connection
from batonkv.protocol.generation import Request, Sampling
from batonkv.protocol.messages import Address, Cancel, Generate, Prefill, Source, ToRouter, Watch

from .models import TINY_VOCAB, reference_logprobs


def built_model(folder, backend, dtype, max_model_len, shard=None, model_impl="auto"):
    blueprint = blueprint_of(Checkpoint.open(folder, ConfigOptions(model_impl)))
    return blueprint.build(Target(backend, dtype, max_model_len, shard or Shard()))


def small_engine(model, adapters=None, options=None, shard=None, **settings):
    small = {"dtype": "float32", "device": "cpu", "threads": 1, "num_blocks": 64}
    small |= {"max_model_len": 256, "max_num_seqs": 8, "max_num_batched_tokens": 32}
    checkpoint = Checkpoint.open(model, options)
    return load_engine(checkpoint, EngineSettings(**small | settings), adapters, shard)


def scored_request(prompt, max_tokens=6, **fields):
    """Greedy, with the whole distribution before each token."""
    sampling = Sampling(max_tokens=max_tokens, seed=0, temperature=0, logprobs=TINY_VOCAB)
    return Request(prompt=prompt, sampling=sampling, **fields)


def assert_same_logits(model, prompt, tokens, reference=reference_logprobs):
    """`tokens` answer a `scored_request`. Logprobs are logits, less a constant for each row."""
    ours = torch.tensor([[score for _, score in sorted(t.logprobs.top)] for t in tokens])
    theirs = reference(model, prompt, [token.id for token in tokens])
    torch.testing.assert_close(ours, theirs, rtol=0, atol=3e-4)


def assert_same_scores(model, prompt, tokens, tolerance=3e-4):
    output = [token.id for token in tokens]
    expected = reference_logprobs(model, prompt, output)[range(len(output)), output].tolist()
    assert [token.logprobs.chosen for token in tokens] == pytest.approx(expected, abs=tolerance)


class LinkedNode:
    def __init__(self, node, address, connection):
        self.node, self.address, self._connection = node, address, connection

    def prompt_tokens(self, origin):
        return self.node.core.scheduler.cache.counts.prompt[origin]

    async def generate(self, request, prefill=None):
        """The request's tokens, or its failure."""
        key, source, tokens = "key", None, []
        if prefill:
            job = Prefill(key, request.prompt[:-1], adapter=request.adapter)
            prefill._connection.send(job)
            source = Source(prefill.address, len(job.tokens), job=key)
        self._connection.send(Generate(key, request, source))
        try:
            while not (tokens and tokens[-1].finish_reason):
                for output in (await self._connection.receive(ToRouter)).outputs:
                    if output.failure:
                        return output.failure
                    tokens += output.tokens
            return tokens
        finally:
            for each in filter(None, [self, prefill]):
                each._connection.send(Cancel(key))


@asynccontextmanager
async def _linked_node(engine):
    settings = NodeSettings("both", "model", "", "tcp", 0, 16, step_timeout_s=120, grace_s=0)
    peer_listener = listen("127.0.0.1", 0)
    (storage,) = open_storages(engine, settings, listen("127.0.0.1", 0), {})
    node = Node(engine, storage, settings, peer_listener)
    running = asyncio.create_task(node.run())
    address = Address(*peer_listener.getsockname(), settings.boot_id)
    connection = await Connection.open(address, "")
    connection.send(Watch(holdings=False))
    try:
        yield LinkedNode(node, address, connection)
    finally:
        connection.close()
        running.cancel()
        for transport in node.transports:
            await transport.close()
        if running.done():
            running.result()  # what made it stop


def with_nodes(engines, scenario):
    """Run the coroutine `scenario`, which gets a `LinkedNode` for each engine."""

    async def run():
        async with AsyncExitStack() as stack, asyncio.timeout(120):
            nodes = [await stack.enter_async_context(_linked_node(each)) for each in engines]
            return await scenario(*nodes)

    return asyncio.run(run())


def generate(engine, request):
    return with_nodes([engine], lambda node: node.generate(request))
