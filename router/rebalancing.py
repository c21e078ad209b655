"""When a node should change its role. No clock or I/O.

Only nodes' reports count, and the choice of node is fixed, so every router comes to the same one.
"""

from collections.abc import Collection

from ..protocol.cluster import Role
from .placement import queue_s
from .view import NodeView

SAMPLE_S = 0.25
_MEMORY_S = 8.0  # of the running means
_BUSY = 0.7  # the share of a side that is in use, below which it needs no help
_MARGIN = 1.25  # the side that gives must be left this much less busy than the other was


class Rebalancer:
    """Demand is counted in nodes' worth of work, wherever that work is being done."""

    def __init__(self) -> None:
        self._demand: dict[Role, float] = {"prefill": 0.0, "decode": 0.0}

    def sample(self, fleet: Collection[NodeView]) -> tuple[NodeView, Role] | None:
        """Call it every `SAMPLE_S`. Returns a node and its new role, if one is due."""
        demand, weight = self._demand, SAMPLE_S / _MEMORY_S
        demand["prefill"] += (sum(map(_prompt_work, fleet)) - demand["prefill"]) * weight
        demand["decode"] += (sum(map(_reply_work, fleet)) - demand["decode"]) * weight
        in_rollout = len({node.fingerprint for node in fleet}) > 1
        if in_rollout or any(node.leaving or node.load.settling for node in fleet):
            return None
        sides: dict[Role, list[NodeView]] = {"prefill": [], "decode": []}
        for node in fleet:
            sides["prefill" if node.info.role == "prefill" else "decode"].append(node)
        for taker, giver in zip(sides, reversed(sides), strict=True):
            # The last node of a role stays. If that one dies, the other side makes it up.
            if (left := len(sides[giver]) - 1) < 1:
                continue
            busy = demand[taker] / max(len(sides[taker]), 0.5)
            if busy > max(_BUSY, _MARGIN * demand[giver] / left) and (
                able := [node for node in sides[giver] if _can_leave(node, sides[giver])]
            ):
                return min(able, key=lambda node: node.boot_id), taker
        return None


def _prompt_work(node: NodeView) -> float:
    # A prompt that a prefill node computes counts as one token here.
    is_computing = node.load.queued_tokens > node.load.sequences
    return is_computing + queue_s(node) / _MEMORY_S


def _reply_work(node: NodeView) -> float:
    """The share that its streams take of its seats, its blocks or its steps: the largest."""
    load, info, rates = node.load, node.info, node.load.rates
    if (streams := load.sequences - load.queued) <= 0:
        return 0.0
    compute = streams / rates.compute_tokens_per_s / max(rates.decode_step_s, 1e-6)
    return min(max(streams / info.max_num_seqs, load.active_blocks / info.num_blocks, compute), 1)


def _can_leave(node: NodeView, side: list[NodeView]) -> bool:
    """Not if some request that only it could generate would be left without a node."""
    info = node.info
    if info.role == "both" or "roles" not in info.features:
        return False
    return info.role == "prefill" or any(
        other.info.context_tokens >= 0.9 * info.context_tokens
        and other.info.adapters.items() >= info.adapters.items()
        and set(other.info.features) >= set(info.features)
        for other in side
        if other is not node
    )
