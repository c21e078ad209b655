"""Which of a finished sequence's blocks go first, so that the fleet keeps one copy of each."""

import pytest

from batonkv.cache.holding import Holding
from batonkv.cache.manager import CacheManager
from batonkv.protocol.hashing import root_hash


@pytest.fixture
def cache():
    return CacheManager(num_blocks=8, block_size=1)


def finish(cache, prompt, reply=(), finished=True, **fields):
    sequence = Holding([*prompt, *reply], len(prompt), root_hash(), **fields)
    cache.assign(sequence, cache.cached_prefix(sequence))
    cache.fill(sequence, len(sequence.tokens), "computed")
    blocks = sequence.blocks
    cache.release(sequence, finished=finished)
    return blocks


def next_to_go(cache):
    return next(cache.pool.next_evictions(8))


@pytest.mark.parametrize("finished", [True, False])
def test_a_copy_that_another_node_keeps_goes_first_unless_it_is_only_preempted(cache, finished):
    older = finish(cache, [1, 2])
    spare = finish(cache, [3, 4], [5], finished, cached_elsewhere=True)
    assert next_to_go(cache) == (spare if finished else older)[-1]


def test_a_reply_does_not_keep_a_prompt_that_has_moved_to_another_node(cache):
    finish(cache, [1, 2])
    *prompt, _ = finish(cache, [3, 4], [5])
    cache.pool.evict_first(prompt)
    assert next_to_go(cache) == prompt[-1]
