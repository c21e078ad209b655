"""One trace over one fleet under one policy, and what came of it."""

from collections import defaultdict

from msgspec import Struct

from ..latency import Summary, Targets, summarise
from ..trace import Trace
from .fleet import Layout, SimulatedFleet
from .policies import POLICIES
from .profile import Profile


class NodeWork(Struct, frozen=True):
    role: str
    computed_tokens: int  # of prompts, a second time included
    fetched_tokens: int
    generated_tokens: int
    preemptions: int


class Replay(Struct, frozen=True):
    policy: str
    prefill: int
    decode: int
    reuse: float  # 1 - prompt tokens computed anywhere / prompt tokens
    imbalance: float  # the most tokens that a node computed or generated, over the mean of its role
    latency: Summary
    placements: dict[str, int]
    nodes: list[NodeWork]

    @property
    def split(self) -> str:
        return f"{self.prefill}:{self.decode}"


def replay(
    trace: Trace,
    layout: Layout,
    profile: Profile,
    policy: str,
    targets: Targets,
) -> Replay:
    fleet = SimulatedFleet(layout, profile, POLICIES[policy], trace)
    fleet.replay()
    nodes, by_role = [], defaultdict(list)
    for node in fleet.nodes.values():
        scheduler, computed = node.core.scheduler, node.computed_tokens
        fetched = scheduler.cache.counts.prompt["fetched"]
        nodes.append(
            NodeWork(node.role, computed, fetched, node.generated_tokens, scheduler.preemptions)
        )
        by_role[node.role].append(computed + node.generated_tokens)
    latency = summarise(fleet.outcomes, targets)
    computed = sum(node.computed_tokens for node in nodes)
    return Replay(
        policy=policy,
        prefill=layout.prefill,
        decode=layout.decode,
        reuse=1 - computed / latency.prompt_tokens if latency.prompt_tokens else 0.0,
        imbalance=max((max(w) * len(w) / sum(w) for w in by_role.values() if any(w)), default=1.0),
        latency=latency,
        placements=dict(fleet.reasons),
        nodes=nodes,
    )
