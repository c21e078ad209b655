"""Choosing a request's nodes by estimated seconds, from rates that they measure. No clock or I/O.

The seconds are everyone's: the request's own wait, and the delay that it puts on running streams.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from ..cluster.index import KEY_BYTES, Probes
from ..protocol.images import Image
from .settings import Disaggregation
from .view import NodeView

Reason = Literal["computed", "cached", "fetched", "prefilled", "covering"]


@dataclass(frozen=True)
class PlacementQuery:
    tokens: int  # known so far
    choices: int
    output_tokens: float  # expected, for each choice
    probes: Probes
    held: dict[str, int]  # leading tokens, by boot id
    reuses_kv: bool = True  # not if it wants the logits of its whole prompt
    towers: Sequence[tuple[int, float]] = ()  # for each image: its end, and the tower's seconds
    adapter: str = ""  # its digest, if it comes on demand
    shared_tokens: int = 0  # that some node holds, though perhaps without a tail


def tower_costs(images: Sequence[Image], nodes: Sequence[NodeView]) -> list[tuple[int, float]]:
    """By the slowest node, since one that has had no image yet knows nothing of its tower."""
    token_s = max(node.load.rates.tower_token_s for node in nodes) if images else 0.0
    return [(image.end, image.num_rows * token_s) for image in images]


class TypicalOutput:
    """A running mean of replies' lengths, which `max_tokens` says little about."""

    tokens = 256.0

    def note(self, tokens: int) -> None:
        self.tokens += (tokens - self.tokens) / 50


class PromptPlan(Struct, frozen=True):
    """How one node would come by a prompt's KV."""

    node: NodeView
    local_tokens: int
    holder: NodeView | None
    reused_tokens: int  # local, and then fetched from the holder
    fetch_s: float
    compute_s: float


@dataclass(frozen=True)
class Placement:
    decode: PromptPlan
    prefill: PromptPlan | None
    seconds: float
    prefill_keeps: bool = False  # after the hand-off, its copy stays cached and the other goes

    @property
    def reason(self) -> Reason:
        if self.prefill:
            return "prefilled"
        if self.decode.node.info.role == "prefill":
            return "covering"
        if self.decode.holder:
            return "fetched"
        return "cached" if self.decode.local_tokens else "computed"


def place(
    query: PlacementQuery,
    generators: Sequence[NodeView],
    prefillers: Sequence[NodeView],
    holders: Sequence[NodeView],
    disaggregate: Disaggregation,
) -> Placement:
    """All the nodes have one fingerprint. Between equals, the one longest unchosen wins."""
    holder = max(holders, key=lambda n: (query.held.get(n.boot_id, 0), -n.load.queued_tokens))
    prefill, prefill_s = None, 0.0
    if prefillers and query.reuses_kv and query.tokens > 1 and disaggregate != "never":
        works = [_work(query, node, holder) for node in prefillers]
        prefill, prefill_s = _best_prefill(query, works, holders)

    best: tuple[float, int, PromptPlan, PromptPlan | None] | None = None
    for node in generators:
        work, load = _work(query, node, holder), node.load
        # Its streams stall while it computes, and so would the next to start.
        prompt_s, helper = work.fetch_s + work.compute_s * (load.sequences + 2), None
        if prefill:
            # Blocks ship while later ones are computed.
            ship_s = _fetch_s(node, query.tokens - work.local_tokens)
            handoff_s = max(prefill_s, ship_s)
            stalls = work.compute_s > load.rates.decode_step_s
            if disaggregate == "always" or (stalls and handoff_s < prompt_s):
                prompt_s, helper = handoff_s, prefill
        if best and prompt_s > best[0]:
            continue  # most nodes of a large fleet are out by now
        seconds = queue_s(node) + prompt_s + _generating_s(query, node) + _adapter_s(query, node)
        if best is None or (seconds, node.chosen_at) < best[:2]:
            best = seconds, node.chosen_at, work, helper
    assert best
    seconds, _, decode, prefill = best
    return Placement(decode, prefill, seconds, bool(prefill and _keeps(query, prefill, holders)))


def overbooking(node: NodeView, tokens: int, choices: int) -> float:
    """By what share of its blocks or its seats the node would be too full. Zero if it has room."""
    info, load = node.info, node.load
    blocks = (
        load.active_blocks
        + load.wanted_blocks
        + node.room_for(tokens) / info.fingerprint.block_size
    )
    seats = load.sequences + choices
    return max(blocks / info.num_blocks - 1, seats / info.max_num_seqs - 1, 0)


def _best_prefill(
    query: PlacementQuery, works: list[PromptPlan], fleet: Sequence[NodeView]
) -> tuple[PromptPlan, float]:
    """A node that is passed over round after round is forgiven its fetch and a step.

    Under light load, a hot prefix's first holders would otherwise get every prompt for ever, and
    the others' memory would stay empty. No node is favoured that would have to compute more.
    """
    most = max(work.reused_tokens for work in works)
    latest = max(node.chosen_at for node in fleet)

    def rank(work: PromptPlan) -> tuple[float, int]:
        node = work.node
        seconds = queue_s(node) + work.fetch_s + work.compute_s + _adapter_s(query, node)
        if work.reused_tokens == most:
            rounds, step_s = (latest - node.chosen_at) / len(fleet), node.load.rates.decode_step_s
            seconds -= min(rounds * step_s / 2, work.fetch_s + step_s)
        return seconds, node.chosen_at

    best = min(works, key=rank)
    return best, rank(best)[0]


def _keeps(query: PlacementQuery, prefill: PromptPlan, holders: Sequence[NodeView]) -> bool:
    """Each role caches prompts in proportion to its memory, so that all of it is one cache."""
    # Only the decode node has the reply's KV, so it keeps whatever is mostly reply.
    if not query.probes.keys or query.tokens - prefill.reused_tokens <= query.output_tokens:
        return False
    prefill_blocks = sum(node.info.num_blocks for node in holders if node.info.role == "prefill")
    lot = int.from_bytes(query.probes.keys[-1]) / (
        1 << 8 * KEY_BYTES
    )  # every router draws the same
    return lot * sum(node.info.num_blocks for node in holders) < prefill_blocks


def _work(query: PlacementQuery, node: NodeView, holder: NodeView) -> PromptPlan:
    rates = node.load.rates
    local = query.probes.tokens_in(node.promised, query.held.get(node.boot_id, 0))
    remote = query.held.get(holder.boot_id, 0)
    compute_s = _compute_s(query, node, local)
    if remote > local:
        # Even the shortest fetch misses a step.
        fetch_s = _fetch_s(node, remote - local) + rates.decode_step_s
        if fetch_s + (rest_s := _compute_s(query, node, remote)) < compute_s:
            return PromptPlan(node, local, holder, remote, fetch_s, rest_s)
    return PromptPlan(node, local, None, local, 0.0, compute_s)


def _compute_s(query: PlacementQuery, node: NodeView, reused: int) -> float:
    seconds = (query.tokens - reused) / node.load.rates.compute_tokens_per_s
    for end, tower_s in query.towers:
        seconds += tower_s * (end > reused)
    return seconds


def _fetch_s(node: NodeView, tokens: int) -> float:
    return node.sent_for(tokens) / node.load.rates.fetch_tokens_per_s


def queue_s(node: NodeView) -> float:
    return node.load.queued_tokens / node.load.rates.compute_tokens_per_s


def _adapter_s(query: PlacementQuery, node: NodeView) -> float:
    held = node.load.held_adapters
    if not (query.adapter and held) or query.adapter in held.digests:
        return 0.0
    # The one that it evicts will be loaded again. A slot comes free within about one generation.
    wait_s = query.output_tokens * node.load.rates.decode_step_s if held.spare_slots <= 0 else 0.0
    return 2 * held.load_s + wait_s


def _generating_s(query: PlacementQuery, node: NodeView) -> float:
    rates = node.load.rates
    # Each other sequence adds one token's work to every step.
    crowding_s = node.load.sequences * query.output_tokens / rates.compute_tokens_per_s
    # A node's whole room comes free in about the time of one generation.
    turnover_s = query.output_tokens * rates.decode_step_s
    return crowding_s + overbooking(node, query.tokens, query.choices) * turnover_s
