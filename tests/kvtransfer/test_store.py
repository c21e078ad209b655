from unittest.mock import Mock

from batonkv.cache.pool import BlockPool
from batonkv.cluster.journal import Journal
from batonkv.kvtransfer.store import BlockStore


def cache(store, *names):
    for name in names:
        [block] = store.pool.allocate(1)
        store.pool.name(block, name, 0)
        store.pool.release([block])


def save(store):
    saves = store.tier.begin_saves(100)
    store.tier.end_saves(saves)
    return [saved.name for saved in saves]


def test_a_saved_block_outlives_its_eviction_and_stays_in_the_index():
    store = BlockStore(BlockPool(2), tier_blocks=8)
    journal = Journal(store)
    cache(store, b"a", b"b")
    assert save(store) == [b"a", b"b"]
    assert journal.take().stored == [b"a", b"b"]
    cache(store, b"c")
    assert [store.in_tier(block) for block in store.pin_prefix([b"a", b"b"])] == [True, False]
    changes = journal.take()
    assert (changes.stored, changes.evicted) == ([b"c"], [])


def test_saving_holds_no_block_back_and_a_torn_copy_is_dropped():
    store = BlockStore(BlockPool(2), tier_blocks=8)
    cache(store, b"a", b"b")
    saves = store.tier.begin_saves(100)
    assert store.pool.num_available == 2
    cache(store, b"c")
    store.tier.end_saves(saves)
    assert not store.holds(b"a")
    assert store.tier.find(b"b") is not None


def test_a_small_tier_saves_only_what_is_about_to_be_evicted():
    store = BlockStore(BlockPool(8), tier_blocks=4)
    cache(store, *(bytes([i]) for i in range(6)))
    assert save(store) == []
    cache(store, b"x", b"y")
    assert save(store) == [b"\x00", b"\x01"]


def test_a_long_eviction_order_is_not_searched_after_every_step():
    store = BlockStore(BlockPool(20_000), tier_blocks=20_000)
    cache(store, *(i.to_bytes(4) for i in range(20_000)))
    while save(store):
        pass
    store.pool.next_evictions = searches = Mock(wraps=store.pool.next_evictions)
    cache(store, b"new")
    assert [name for _ in range(50) for name in save(store)] == [(10_000).to_bytes(4)]
    assert searches.call_count <= 6


def test_an_unread_journal_holds_no_more_than_the_node():
    store = BlockStore(BlockPool(4))
    journal = Journal(store)
    cache(store, *(bytes([i]) for i in range(200)))
    changes = journal.take()
    assert (len(changes.stored), changes.evicted) == (4, [])


def test_a_small_disk_saves_each_block_once_and_at_once():
    store = BlockStore(BlockPool(8), disk_blocks=2)
    cache(store, b"a", b"b", b"c")
    saved = []
    for _ in range(9):
        saved += store.disk.end_saves(store.disk.begin_saves(100))
    assert [each.name for each in saved] == [b"a", b"b", b"c"] and not store.disk.is_behind


def test_a_spoilt_block_leaves_the_index_once_it_is_unpinned():
    store = BlockStore(BlockPool(2), tier_blocks=3, disk_blocks=4)
    store.disk.restore([(3, b"a", 0), (0, b"b", 0), (1, b"a", 0)])
    journal = Journal(store)
    assert journal.take().stored == [b"a", b"b"]
    pinned = store.pin_prefix([b"a", b"b"])
    assert pinned == [8, 5]
    store.disk.spoil(3)
    assert store.disk.num_available == 2
    store.unpin(pinned, [])
    assert journal.take().evicted == [b"a"] and store.holds(b"b")
    assert store.disk.num_available == 4
