"""When a pooling node takes its step for a hung one."""

import asyncio
import socket
import threading

import pytest
import torch
from prometheus_client import CollectorRegistry

from batonkv.engine.pooling import PoolingEngine
from batonkv.models.pooling.parts import Room
from batonkv.node.pooling import PoolingNode
from batonkv.node.settings import NodeSettings
from batonkv.protocol.cluster import Fingerprint
from batonkv.protocol.messages import Pool
from batonkv.protocol.pooling import Text


@pytest.mark.parametrize(("tokens", "patience"), [(1, "0.25"), (24, "0.75")])
def test_a_text_gets_the_time_of_all_the_steps_that_it_is_worth(tokens, patience):
    over = threading.Event()

    def hanging(texts):
        over.wait()
        return torch.zeros(len(texts), 1)

    async def run(listener):
        weights = Fingerprint("", "", "", "float32", 1, "")
        engine = PoolingEngine(
            hanging, [], torch.device("cpu"), Room(8, 8), 64, 9, weights, "torch", "tuned", False
        )
        settings = NodeSettings("both", "model", "", "tcp", 0, 1, step_timeout_s=0.25, grace_s=0)
        node = PoolingNode(engine, settings, listener, CollectorRegistry())
        node.core.handle(Pool("key", [Text([0] * tokens)], 0))
        try:
            await node.run()
        finally:
            over.set()

    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        pytest.raises(TimeoutError, match=f"over {patience} s"),
    ):
        asyncio.run(run(listener))
