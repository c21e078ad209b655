"""One node as a router sees it: its last report, plus what the router has sent it since."""

from collections import Counter, deque
from dataclasses import dataclass

from msgspec.structs import replace

from ..protocol.cluster import HeldAdapters, Load, NodeInfo
from ..protocol.groups import as_blocks, pages_a_snapshot, pages_to_run
from ..protocol.messages import Address


@dataclass(frozen=True)
class Claim:
    """What one submission adds to a node's load."""

    sequences: int
    tokens: int
    blocks: int
    adapter: str = ""  # the digest of one that it may have to load


class NodeView:
    def __init__(self, url: str, address: Address, info: NodeInfo, load: Load) -> None:
        self.url, self.address, self.info, self.load = url, address, info, load
        self.boot_id, self.fingerprint = info.boot_id, info.fingerprint.digest()
        self.first_role = info.role  # before any router changed it
        self.retired = False  # discovery no longer lists it
        self.promised: Counter[bytes] = Counter()  # index keys of the prompts that it is computing
        self.chosen_at = 0  # in placements
        self._submitted = 0
        self._unreported: deque[Claim] = deque()

    @property
    def leaving(self) -> bool:
        return self.retired or self.load.leaving

    def room_for(self, tokens: int, extra_pages: int = 0) -> int:
        """What a sequence takes of its pool, in tokens that no window has passed."""
        if not (groups := self.info.groups):
            return tokens
        size = self.info.fingerprint.block_size
        return as_blocks(groups, pages_to_run(groups, -(-tokens // size)) + extra_pages) * size

    def sent_for(self, tokens: int) -> int:
        """What a fetch of so many moves, in the same unit."""
        return self.room_for(tokens, pages_a_snapshot(self.info.groups)) if tokens > 0 else 0

    def claim(self, claim: Claim) -> None:
        self._submitted += 1
        self._unreported.append(claim)
        self._count(claim)

    def report(self, load: Load, received: int) -> None:
        while len(self._unreported) > max(self._submitted - received, 0):
            self._unreported.popleft()
        self.load = load
        if load.role and load.role != self.info.role:
            self.info = replace(self.info, role=load.role)
        for claim in self._unreported:
            self._count(claim)

    def promise(self, keys: list[bytes]) -> None:
        self.promised.update(keys)

    def withdraw(self, keys: list[bytes]) -> None:
        for key in keys:
            self.promised[key] -= 1
            if not self.promised[key]:
                del self.promised[key]

    def _count(self, claim: Claim) -> None:
        held = self.load.held_adapters
        if claim.adapter and held and claim.adapter not in held.digests:
            digests, spare = (*held.digests, claim.adapter), held.spare_slots - 1
            self.load = replace(self.load, held_adapters=HeldAdapters(digests, spare, held.load_s))
        self.load = replace(
            self.load,
            sequences=self.load.sequences + claim.sequences,
            queued=self.load.queued + 1,
            queued_tokens=self.load.queued_tokens + claim.tokens,
            wanted_blocks=self.load.wanted_blocks + claim.blocks,
        )
