"""Real nodes change role under open streams."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from batonkv.protocol.connection import Connection
from batonkv.protocol.messages import Address, Assign, Report, Watch
from support.fleet import eventually, fleet, token_ids
from support.models import assert_greedy, ids


async def assign(described, role):
    """As another router would."""
    address = Address("127.0.0.1", described["peer_port"], described["boot_id"])
    with closing(await Connection.open(address, "")) as link:
        link.send(Watch(holdings=False))
        link.send(Assign(role))
        while (load := (await link.receive(Report)).load).role != role:
            pass
        return load


def test_nodes_change_role_and_keep_their_streams_and_their_cache(tiny_model):
    nodes = [(role, "--max-num-seqs", 2) for role in ("decode", "prefill", "prefill")]
    flags = "--rebalance", "--disaggregate=always", "--node-timeout=60"
    with fleet(tiny_model, *nodes, router_flags=flags) as (front, decode, *prefills):
        replies, stop, prompt = [], threading.Event(), ids(40)

        def client():
            while not stop.is_set():
                replies.append(token_ids(front.complete(prompt, 300)))

        with ThreadPoolExecutor(6) as pool:
            clients = [pool.submit(client) for _ in range(6)]
            try:
                eventually(lambda: len(front.nodes("decode")) == 2, 120)
                changed = next(n for n in prefills if n.metric("batonkv_role_changes_total"))
                eventually(lambda: changed.metric("vllm:generation_tokens_total"))
                (described,) = (n for n in front.cluster()["nodes"] if n["url"] == decode.url)
                assert asyncio.run(assign(described, "prefill")).active_blocks
                eventually(lambda: [n.url for n in front.nodes("decode")] == [changed.url])
            finally:
                stop.set()
        assert [each.result() for each in clients] and replies
        for tokens in set(map(tuple, replies)):
            assert len(tokens) == 300
            assert_greedy(tiny_model, prompt, list(tokens))
        assert front.metric("batonkv_resumes_total") == 0
        assert decode.metric("batonkv_kv_blocks", state="cached")
        assert changed.metric("batonkv_node_info", role="decode") == 1
