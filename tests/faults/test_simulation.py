from collections import Counter

import pytest

from batonkv.cache.grouped import GroupedManager
from batonkv.cache.states import StateGroup
from batonkv.kvtransfer.client import FetchClient
from batonkv.kvtransfer.receiver import Receiver
from batonkv.kvtransfer.store import BlockStore
from support.faults.simulation import simulate
from support.tags import GROUP_KINDS

SEEDS = range(300)


def test_requests_end_once_with_the_right_tokens_and_pools_end_empty():
    seen = sum(map(simulate, SEEDS), Counter())
    faults = "crash", "drain", "freeze", "cut", "slow", "preemption", "accepted draft"
    fetches = "complete", "short", "cancelled", "expired", "timeout", "broken", "damaged"
    others = "by tcp", "by nixl", "by host", "came to a queue", "waited too long", "tenant"
    for event in (*faults, *(f"fetch {end}" for end in fetches), *others):
        assert seen[event], f"no seed reached: {event}"


def test_so_do_they_with_windows_and_states():
    seen = sum((simulate(seed, GROUP_KINDS[seed % 3]) for seed in range(60)), Counter())
    kinds = "full group", "window group", "state group", "tail fetched", "tail found"
    for event in (*kinds, "crash", "drain", "preemption", "accepted draft", "by nixl", "by host"):
        assert seen[event], f"no seed reached: {event}"


def test_so_do_they_with_drafters():
    kinds = [("drafter", *groups) for groups in ((), *GROUP_KINDS)]
    seen = sum((simulate(seed, kinds[seed % 4]) for seed in range(20)), Counter())
    for event in "draft of a small model", "draft of a head", "crash", "drain", "preemption":
        assert seen[event], f"no seed reached: {event}"


async def skip_the_quarantine(client, fetch):
    return True


def trust_a_damaged_write(receiver, fetch, intact, now, written=Receiver.written):
    written(receiver, fetch, True, now)


def forget_to_unpin(store, blocks, sent):
    pass


@pytest.mark.parametrize(
    ("owner", "method", "fault", "symptom"),
    [
        (FetchClient, "_write_is_over", skip_the_quarantine, "wrong"),
        (Receiver, "written", trust_a_damaged_write, "wrong"),
        (BlockStore, "unpin", forget_to_unpin, "TimeoutError"),
    ],
)
def test_a_planted_fault_is_caught_with_its_seed(monkeypatch, owner, method, fault, symptom):
    monkeypatch.setattr(owner, method, fault)
    with pytest.raises(AssertionError, match=rf"seed \d+ failed.*{symptom}"):
        for seed in SEEDS:
            simulate(seed)


def name_a_snapshot_a_block_early(group, pages, blocks, depth, name=StateGroup._name):
    (block,) = blocks
    chains = (sequence.hashes(4) for sequence in group._states)
    chain = next(chain for chain in chains if block in chain)
    name(group, pages, [chain[max(chain.index(block) - 1, 0)]], depth)


def fetch_only_part_of_a_tail(cache, sequence, tokens, landing=GroupedManager.landing):
    return landing(cache, sequence, tokens)[-1:]


@pytest.mark.parametrize(
    ("owner", "method", "fault", "symptom"),
    [
        (StateGroup, "_name", name_a_snapshot_a_block_early, "wrong snapshot"),
        (GroupedManager, "landing", fetch_only_part_of_a_tail, "wrong (window|snapshot)"),
    ],
)
def test_a_wrong_tail_is_caught_with_its_seed(monkeypatch, owner, method, fault, symptom):
    monkeypatch.setattr(owner, method, fault)
    with pytest.raises(AssertionError, match=rf"seed \d+ failed.*{symptom}"):
        for seed in SEEDS:
            simulate(seed, GROUP_KINDS[0])
