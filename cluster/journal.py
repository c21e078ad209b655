"""What a node has stored and evicted since an index last heard from it."""

from ..kvtransfer.store import BlockStore
from ..protocol.hashing import BlockHash
from ..protocol.messages import Holdings
from .index import KEY_BYTES, is_indexed


class Journal:
    """Changes that cancel out are forgotten, so it never outgrows what the node can hold."""

    def __init__(self, store: BlockStore) -> None:
        self._store = store
        self._changes: dict[BlockHash, bool] = {}
        self.restart()
        for pool in store.pools:
            pool.watchers.append(self._record)

    def __bool__(self) -> bool:
        return bool(self._changes)

    def restart(self) -> None:
        """Begin again from an empty index."""
        self._changes = {name: True for name, depth in self._store.names() if is_indexed(depth)}

    def take(self) -> Holdings:
        changes, self._changes = self._changes, {}
        return Holdings(
            stored=[name[:KEY_BYTES] for name, held in changes.items() if held],
            evicted=[name[:KEY_BYTES] for name, held in changes.items() if not held],
        )

    def close(self) -> None:
        for pool in self._store.pools:
            pool.watchers.remove(self._record)

    def _record(self, name: BlockHash, depth: int, _: int, present: bool) -> None:
        if not is_indexed(depth):
            return
        copies = sum(pool.find(name) is not None for pool in self._store.pools)
        if copies == present and self._changes.pop(name, None) is None:  # its first or its last
            self._changes[name] = present
