"""Which shapes of node a fleet could have, and the choice among them."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from ..checkpoint.config import ModelConfig
from ..checkpoint.parallelism import Parallelism
from ..common.errors import StartupError
from .plan import GIB, ModelSizes, Needs, NodePlan, plan_node

_MOST_MACHINES = 16  # unless more are asked for
MOST_STAGES, MOST_REPLICAS = 16, 64  # that a node's flags take
_PROMPTS_HELD = 2  # by a prefill node: it ships one while it computes the next


def plan_nodes(
    model: ModelSizes, needs: Needs, pinned: Parallelism | None = None, machines: int | None = None
) -> list[NodePlan]:
    """The shapes that hold a request, the smallest and plainest first."""
    if pinned:
        fewest = math.ceil(pinned.ranks / needs.gpus_in_a_machine)
        even = (count for count in range(fewest, pinned.ranks + 1) if pinned.ranks % count == 0)
        pinned = replace(pinned, machines=machines or next(even))
        model.check(pinned)
        plans = [plan_node(model, needs, pinned)]
    else:
        plans = list(_plans_on(model, needs, machines) if machines else _plans(model, needs))
    if not plans:
        raise StartupError(f"this model cannot be split over {machines} whole machines")
    if fitting := [plan for plan in plans if plan.requests > 0]:
        return fitting
    may_grow = model.can_split and (pinned or machines)
    raise StartupError(
        f"{model.weight_bytes(needs.dtype) / GIB:.1f} GiB of weights and one request of "
        f"{needs.context_tokens} tokens do not fit in {plans[-1].gpus} GPUs of "
        f"{needs.gpu_bytes / GIB:g} GiB; choose {'more ranks, ' if may_grow else ''}"
        "a larger --gpu or a shorter --context"
    )


def choose(plans: list[NodePlan], concurrency: int) -> tuple[NodePlan, int]:
    """The cheapest decode nodes. Of equals the largest, which leave the most for KV."""
    fleets = [(plan, -(-concurrency // plan.requests)) for plan in plans]
    return min(fleets, key=lambda fleet: (_cost(*fleet), spread(fleet[0]), fleet[1]))


def choose_prefill(plans: list[NodePlan], busy_gpus: float) -> tuple[NodePlan, int]:
    """The cheapest again. Of equals the smallest nodes, whose ranks exchange the least."""
    roomy = [plan for plan in plans if plan.requests >= _PROMPTS_HELD * plan.shape.data]
    fleets = [(plan, max(math.ceil(busy_gpus / plan.gpus), 1)) for plan in roomy or plans[-1:]]
    return min(fleets, key=lambda fleet: _cost(*fleet))


def spread(plan: NodePlan) -> int:
    return max(plan.shape.machines, plan.shape.pipeline)


def _cost(plan: NodePlan, nodes: int) -> int:
    """A larger node always stores fewer copies of the weights, but it is slower and fails sooner.

    So twice the machines or stages must halve the GPUs.
    """
    return plan.gpus * nodes * spread(plan)


def _plans(model: ModelSizes, needs: Needs) -> Iterator[NodePlan]:
    """The cost only rises beyond twice the fewest machines that hold the model."""
    most = _MOST_MACHINES
    for machines in range(1, _MOST_MACHINES + 1):
        for plan in _plans_on(model, needs, machines) if machines <= most else ():
            if plan.requests > 0:
                most = min(most, 2 * machines)
            yield plan


def _plans_on(model: ModelSizes, needs: Needs, machines: int) -> Iterator[NodePlan]:
    """Tensor parallelism exchanges the most, so it stays within a machine."""
    whole = needs.gpus_in_a_machine
    parts = [part for part in range(1, whole + 1) if whole % part == 0]
    for gpus in parts if machines == 1 else [machines * whole]:
        tensors = [part for part in reversed(parts) if gpus % part == 0]
        in_stages = [Parallelism(tensor=t, pipeline=gpus // t, machines=machines) for t in tensors]
        plain = next(_possible(model, needs, in_stages), None)
        if plain:
            yield plain
        if not isinstance(model.shape, ModelConfig) or gpus <= model.shape.num_key_value_heads:
            continue  # no rank repeats another's KV
        by_data = [
            Parallelism(tensor=t, data=gpus // t, experts=True, machines=machines)
            for t in tensors
            if t < gpus
        ]
        best = max(_possible(model, needs, by_data), key=lambda plan: plan.requests, default=None)
        if best and (not plain or best.requests > plain.requests):
            yield best


def _possible(model: ModelSizes, needs: Needs, shapes: list[Parallelism]) -> Iterator[NodePlan]:
    for shape in shapes:
        if shape.pipeline > MOST_STAGES or shape.data > MOST_REPLICAS:
            continue
        with suppress(StartupError):
            model.check(shape)
            yield plan_node(model, needs, shape)
