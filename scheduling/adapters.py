"""Which adapter is in which slot, and whose sequences must wait for one. No clock or I/O."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from ..protocol.cluster import HeldAdapters
from .sequence import Sequence

_ASSUMED_LOAD_S = 0.1


class AdapterLoad(NamedTuple):
    slot: int
    digest: str
    name: str


class AdapterSlots:
    """For adapters that come on demand. Its owner carries out `orders`, and says how each ended."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.held: dict[str, int] = {}  # slots by digest, the least recently used first
        self.loading: dict[str, int] = {}
        self.orders: list[AdapterLoad] = []
        self.users: Counter[str] = Counter()  # of the last plan, like `blocked`
        self.blocked: set[Sequence] = set()
        self.evictions, self.load_seconds = 0, 0.0
        self.outcomes = Counter(loaded=0, broken=0, unavailable=0)
        self._load_s = _ASSUMED_LOAD_S
        self._empty = list(reversed(range(count)))

    def plan(self, computing: Iterable[Sequence], waiting: Iterable[Sequence]) -> None:
        """Order loads, and find who is `blocked`. `waiting` has the most important first."""
        if not self.count:
            return
        self.users = Counter(each.adapter for each in computing if each.adapter in self.held)
        self.blocked = set()
        closed: set[str] = set()  # to newcomers, or a stream of them could keep a slot for ever
        homeless: set[str] = set()
        for sequence in waiting:
            if not sequence.adapter_name:
                continue
            digest = sequence.adapter
            if digest in self.held and digest not in closed:
                self.users[digest] += 1
                continue
            self.blocked.add(sequence)
            settled = digest in self.held or digest in self.loading or digest in homeless
            if settled or len(closed) + len(self.loading) >= self.count:
                continue
            if (slot := self._take_slot()) is not None:
                self.loading[digest] = slot
                self.orders.append(AdapterLoad(slot, digest, sequence.adapter_name))
            else:
                homeless.add(digest)
                still_open = (each for each in self.held if each not in closed)
                closed.add(min(still_open, key=self.users.__getitem__))
        for digest in self.users:
            self.held[digest] = self.held.pop(digest)

    def take_orders(self) -> list[AdapterLoad]:
        orders, self.orders = self.orders, []
        return orders

    def loaded(self, digest: str, seconds: float) -> None:
        self.held[digest] = self.loading.pop(digest)
        self.outcomes["loaded"] += 1
        self.load_seconds += seconds
        self._load_s += (seconds - self._load_s) / 4

    def failed(self, digest: str, *, broken: bool = False) -> None:
        """End its waiting sequences too, or it is ordered again."""
        self.outcomes["broken" if broken else "unavailable"] += 1
        self._empty.append(self.loading.pop(digest))

    def report(self) -> HeldAdapters | None:
        if not self.count:
            return None
        spare = self.count - len(self.users) - len(self.loading)
        return HeldAdapters(tuple(sorted(self.held | self.loading)), spare, self._load_s)

    def _take_slot(self) -> int | None:
        if self._empty:
            return self._empty.pop()
        if idle := next((digest for digest in self.held if digest not in self.users), None):
            self.evictions += 1
            return self.held.pop(idle)
        return None
