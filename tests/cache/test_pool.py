from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from batonkv.cache.pool import BlockPool

SIZE = 6


class PoolAgainstAModel(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.pool = BlockPool(SIZE)
        self.held, self.names, self.idle = Counter(), {}, []  # idle: named, oldest first

    @precondition(lambda self: len(self.held) < SIZE)
    @rule()
    def allocate(self):
        must_evict = len(self.held) + len(self.idle) == SIZE
        [block] = self.pool.allocate(1)
        assert block not in self.held
        assert (block in self.idle) == must_evict
        if must_evict:
            assert block == self.idle.pop(0)
            del self.names[block]
        self.held[block] = 1

    @precondition(lambda self: self.held)
    @rule(data=st.data(), name=st.sampled_from([bytes([i]) for i in range(9)]))
    def name(self, data, name):
        block = data.draw(st.sampled_from(sorted(self.held)))
        if block not in self.names:
            owner = next((b for b, known in self.names.items() if known == name), block)
            assert self.pool.name(block, name, 0) == owner
            self.names[owner] = name

    @precondition(lambda self: self.names)
    @rule(data=st.data())
    def share(self, data):
        block = data.draw(st.sampled_from(sorted(self.names)))
        self.pool.retain(self.pool.find_prefix([self.names[block]]))
        self.held[block] += 1
        self.idle = [other for other in self.idle if other != block]

    @precondition(lambda self: self.held)
    @rule(data=st.data())
    def release(self, data):
        block = data.draw(st.sampled_from(sorted(self.held)))
        self.pool.release([block])
        self.held -= Counter([block])
        if block not in self.held and block in self.names:
            self.idle.append(block)

    @invariant()
    def agrees(self):
        pool = self.pool
        assert [pool.references(b) for b in range(SIZE)] == [self.held[b] for b in range(SIZE)]
        assert (pool.num_active, pool.num_cached) == (len(self.held), len(self.idle))
        assert {pool.find(name): name for name, _ in pool.names()} == self.names
        for block in self.held:
            assert pool.is_writable(block) == (self.held[block] == 1 and block not in self.names)


TestPoolAgainstAModel = PoolAgainstAModel.TestCase
TestPoolAgainstAModel.settings = settings(max_examples=40, stateful_step_count=60)


def cache(pool, path):
    """Cache a chain whose names are the prefixes of `path`."""
    names = [path[: depth + 1].encode() for depth in range(len(path))]
    blocks = pool.find_prefix(names)
    pool.retain(blocks)
    for depth in range(len(blocks), len(path)):
        blocks.append(pool.name(pool.allocate(1)[0], names[depth], depth, names[depth][:-1]))
    pool.release(blocks)
    return blocks


def eviction_order(pool):
    order = []
    pool.watchers.append(lambda name, *_: order.append(name.decode()))
    pool.allocate(pool.num_blocks)
    return order


def test_a_prefix_outlives_what_follows_it():
    pool = BlockPool(8)
    cache(pool, "abc")
    cache(pool, "xy")
    assert eviction_order(pool) == ["abc", "ab", "a", "xy", "x"]


def test_sent_blocks_go_first_but_not_a_prefix_that_others_need():
    pool = BlockPool(8)
    cache(pool, "ax")
    pool.evict_first(cache(pool, "abc"))
    assert eviction_order(pool) == ["abc", "ab", "ax", "a"]
