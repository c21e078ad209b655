"""Which nodes may take a request, and the orders that a placement turns into. No clock or I/O."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from itertools import count

from msgspec.structs import replace

from ..common.errors import RequestError
from ..protocol.generation import Request
from ..protocol.messages import Generate, Prefill, Source
from .placement import Placement, PlacementQuery, PromptPlan
from .view import Claim, NodeView

_placements = count(1)


@dataclass(frozen=True)
class Candidates:
    """Nodes of one fingerprint."""

    generators: list[NodeView]
    prefillers: list[NodeView]
    holders: list[NodeView]
    spare: list[NodeView] = field(default_factory=list)  # prefillers that may generate when idle


def candidates(
    nodes: Collection[NodeView],
    known: int,
    longest: int,
    *,
    under_way: bool,
    needs: frozenset[str] = frozenset(),
    borrow: bool = False,
) -> list[Candidates]:
    """For a request of `known` tokens that may grow to `longest`. Empty if no node fits.

    Only the node that generates is told how to sample, so only it must list the `needs`.
    """

    def can_generate(node: NodeView) -> bool:
        # On a node with less room, the reply would be cut short.
        return node.info.context_tokens >= longest and needs.issubset(node.info.features)

    fitting = [node for node in nodes if not node.leaving and node.info.context_tokens > known]
    generators = [node for node in fitting if node.info.role != "prefill"] or fitting
    if not (generators := list(filter(can_generate, generators))):
        return []
    if not under_way and not (generators := _with_queue_room(generators)):
        raise RequestError("every node's queue is full", code="overloaded", status=429)

    groups: defaultdict[str, Candidates] = defaultdict(lambda: Candidates([], [], []))
    for node in generators:
        groups[node.fingerprint].generators.append(node)
    for node in nodes:
        if node.fingerprint in groups:
            groups[node.fingerprint].holders.append(node)
    if generators[0].info.role != "prefill":
        for node in _with_queue_room(fitting):
            if node.info.role == "prefill" and node.fingerprint in groups:
                groups[node.fingerprint].prefillers.append(node)
                if borrow and can_generate(node):
                    groups[node.fingerprint].spare.append(node)
    return list(groups.values())


def _with_queue_room(nodes: Iterable[NodeView]) -> list[NodeView]:
    return [node for node in nodes if node.load.queued < node.info.max_queued]


def known_tokens(request: Request, outputs: dict[int, list[int]] | None) -> list[int]:
    """The tokens of the choice that leads, which is the one whose KV travels."""
    return request.prompt + next(iter(outputs.values())) if outputs else request.prompt


def commit(
    key: str,
    request: Request,
    outputs: dict[int, list[int]] | None,
    query: PlacementQuery,
    placement: Placement,
) -> tuple[Generate, Prefill | None]:
    """Count the placement against its nodes at once, and return what to send them."""
    decode, prefill = placement.decode, placement.prefill
    shared = query.shared_tokens
    if prefill is None:
        _claim(decode, query, query.choices, query.tokens - decode.reused_tokens)
        return Generate(key, request, _source(decode), outputs, shared_tokens=shared), None
    tokens = known_tokens(request, outputs)[:-1]
    _claim(decode, query, query.choices, 1)
    _claim(prefill, query, 0, query.tokens - prefill.reused_tokens)
    keeps = placement.prefill_keeps
    job = Prefill(
        key, tokens, request.priority, request.cache_salt, _source(prefill), request.adapter, keeps
    )
    job = replace(
        job, images=request.images, adapter_name=request.adapter_name, shared_tokens=shared
    )
    source = Source(prefill.node.address, len(tokens), key, keeps)
    return Generate(key, request, source, outputs), job


def _claim(work: PromptPlan, query: PlacementQuery, sequences: int, tokens: int) -> None:
    node = work.node
    blocks = -(-node.room_for(query.tokens) // node.info.fingerprint.block_size)
    node.claim(Claim(sequences, tokens, blocks, query.adapter))
    node.chosen_at = next(_placements)


def _source(work: PromptPlan) -> Source | None:
    return Source(work.holder.address, work.reused_tokens) if work.holder else None
