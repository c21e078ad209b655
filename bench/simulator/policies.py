"""Ways to place a request: batonkv's own, and two common ones to hold it against."""

from collections.abc import Callable

from ...router.dispatch import Candidates
from ...router.placement import Placement, PlacementQuery, PromptPlan, place
from ...router.settings import Disaggregation
from ...router.view import NodeView

Policy = Callable[[PlacementQuery, Candidates, Disaggregation], Placement]


def by_estimated_time(
    query: PlacementQuery, nodes: Candidates, disaggregate: Disaggregation
) -> Placement:
    return place(query, nodes.generators, nodes.prefillers, nodes.holders, disaggregate)


def round_robin(
    query: PlacementQuery, nodes: Candidates, disaggregate: Disaggregation
) -> Placement:
    return _best_of_each_role(query, nodes, disaggregate, lambda node: 0)


def prefix_only(
    query: PlacementQuery, nodes: Candidates, disaggregate: Disaggregation
) -> Placement:
    """The node that holds the longest prefix, however busy it is."""
    return _best_of_each_role(query, nodes, disaggregate, lambda node: query.held[node.boot_id])


def _best_of_each_role(
    query: PlacementQuery,
    nodes: Candidates,
    disaggregate: Disaggregation,
    merit: Callable[[NodeView], int],
) -> Placement:
    """Equals take turns. Nothing is fetched but the hand-off, and nothing is estimated."""

    def best(views: list[NodeView]) -> PromptPlan:
        node = min(views, key=lambda view: (-merit(view), view.chosen_at))
        held = query.held[node.boot_id]
        return PromptPlan(node, held, None, held, 0.0, 0.0)

    splits = nodes.prefillers and query.tokens > 1 and disaggregate != "never"
    prefill = best(nodes.prefillers) if splits else None
    # Without fetches from decode nodes, only the prefill node's copy can save any work.
    return Placement(best(nodes.generators), prefill, 0.0, prefill_keeps=True)


POLICIES: dict[str, Policy] = {
    "batonkv": by_estimated_time,
    "round-robin": round_robin,
    "prefix-only": prefix_only,
}
