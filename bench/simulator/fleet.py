"""A router and its nodes in virtual time, on the production index, placement and dispatch."""

from collections import Counter
from dataclasses import dataclass
from functools import partial

from ...cluster.index import MemoryIndex, Probes, TailProbes
from ...cluster.journal import Journal
from ...common.errors import RequestError
from ...protocol.cluster import Fingerprint, Load, NodeInfo, Role
from ...protocol.generation import Request, Sampling
from ...protocol.groups import Groups
from ...protocol.hashing import chain_hashes, root_hash
from ...protocol.messages import Address, Cancel, Output
from ...router.dispatch import candidates, commit
from ...router.placement import Placement, PlacementQuery, TypicalOutput
from ...router.settings import Disaggregation
from ...router.view import NodeView
from ...scheduling.settings import SchedulerSettings
from ...scheduling.sizing import with_state_slots
from ..latency import Outcome
from ..trace import Arrival, Trace
from .clock import Clock
from .node import MAX_QUEUED, SimulatedNode
from .policies import Policy
from .profile import Profile

_TICK_S = 0.25


@dataclass(frozen=True)
class Layout:
    prefill: int
    decode: int  # without prefill nodes, these have both roles
    cache_tokens: int  # in each node
    disaggregate: Disaggregation = "auto"
    groups: Groups = ()  # of the model's cache

    @property
    def roles(self) -> list[Role]:
        generating: Role = "decode" if self.prefill else "both"
        prefill: list[Role] = ["prefill"] * self.prefill
        return prefill + [generating] * self.decode


@dataclass
class _Run:
    outcome: Outcome
    placement: Placement
    promised: list[bytes]


class SimulatedFleet:
    def __init__(
        self,
        layout: Layout,
        profile: Profile,
        policy: Policy,
        trace: Trace,
        skip_steps: bool = True,
    ) -> None:
        self.nodes: dict[str, SimulatedNode] = {}
        self.outcomes: list[Outcome] = []
        self.reasons: Counter[str] = Counter()
        self._layout, self._policy, self._trace = layout, policy, trace
        self._clock, self._index, self._typical = Clock(), MemoryIndex(), TypicalOutput()
        self._runs: dict[str, _Run] = {}
        self._ticking = False
        limits = SchedulerSettings(
            num_blocks=layout.cache_tokens // trace.block_size,
            block_size=trace.block_size,
            max_model_len=layout.cache_tokens,
            groups=layout.groups,
            max_num_seqs=profile.max_num_seqs,
            max_num_batched_tokens=profile.max_num_batched_tokens,
        )
        limits = with_state_slots(limits)
        for number, role in enumerate(layout.roles):
            name = f"{role}-{number}"
            self.nodes[name] = SimulatedNode(
                name, role, limits, profile, self._clock, self.nodes, self, skip_steps=skip_steps
            )
        self._views = [
            view_of(name, node.role, limits, node.core.load()) for name, node in self.nodes.items()
        ]
        self._journals = {name: Journal(node.core.store) for name, node in self.nodes.items()}

    def replay(self) -> None:
        for arrival in self._trace.arrivals:
            self._clock.at(arrival.at_s, self._arrive, arrival)
        self._clock.run()

    def on_output(self, output: Output, at: float) -> None:
        run = self._runs[output.key]
        if output.timings or output.failure:
            self._prompt_is_over(output.key, run.placement, run.promised)
        if output.timings:
            run.outcome.cached_tokens = output.timings.cached_tokens
        if output.failure:
            run.outcome.error = output.failure.message
            del self._runs[output.key]
        for token in output.tokens:
            run.outcome.hear(at)
            run.outcome.output_tokens += 1
            if token.finish_reason:
                self._typical.note(run.outcome.output_tokens)
                del self._runs[output.key]

    def on_repeats(self, key: str, tokens: int) -> None:
        outcome = self._runs[key].outcome
        outcome.hear(self._clock.now, tokens)
        outcome.output_tokens += tokens

    def _arrive(self, arrival: Arrival) -> None:
        self.outcomes.append(outcome := Outcome(self._clock.now, arrival.prompt_tokens))
        self._hear_reports()
        known, size = arrival.prompt_tokens, self._trace.block_size
        try:
            groups = candidates(self._views, known, known + arrival.output_tokens, under_way=False)
        except RequestError as error:
            outcome.error = error.message
            return
        if not groups:
            outcome.error = "the request does not fit in a node's cache"
            return
        prompt = _prompt(arrival, size)
        names = chain_hashes(root_hash(), prompt, size)[: (known - 1) // size]
        probes, shared = Probes.of(names, size), 0
        held = self._index.lookup(probes, self.nodes)
        if self._layout.groups:
            held, shared = self._index.resumable(TailProbes(names, size), held), max(held.values())
        # Placement does not get to know the output's length, since a real router would not.
        query = PlacementQuery(known, 1, self._typical.tokens, probes, held, shared_tokens=shared)
        placement = self._policy(query, groups[0], self._layout.disaggregate)
        self.reasons[placement.reason] += 1

        key, sampling = str(len(self.outcomes)), Sampling(max_tokens=arrival.output_tokens, seed=0)
        generate, job = commit(
            key, Request(prompt=prompt, sampling=sampling), None, query, placement
        )
        for work, order in (placement.prefill, job), (placement.decode, generate):
            if work and order:
                node = self.nodes[work.node.boot_id]
                node.post(partial(node.handle, order, submission=True))
        (placement.prefill or placement.decode).node.promise(probes.keys)
        self._runs[key] = _Run(outcome, placement, probes.keys)
        if not self._ticking:
            self._tick()

    def _prompt_is_over(self, key: str, placement: Placement, promised: list[bytes]) -> None:
        (placement.prefill or placement.decode).node.withdraw(promised)
        if placement.prefill:
            node = self.nodes[placement.prefill.node.boot_id]
            node.post(node.handle, Cancel(key))

    def _hear_reports(self) -> None:
        """Nodes report every change at once, but only a placement reads what they said."""
        for view in self._views:
            if (node := self.nodes[view.boot_id]).changed:
                node.changed = False
                self._index.apply(view.boot_id, self._journals[view.boot_id].take())
                view.report(node.core.load(), node.received)

    def _tick(self) -> None:
        for node in self.nodes.values():
            node.tick()
        self._ticking = bool(self._runs)
        if self._ticking:
            self._clock.at(self._clock.now + _TICK_S, self._tick)


def _prompt(arrival: Arrival, block_size: int) -> list[int]:
    tokens: list[int] = []
    for block in arrival.blocks:
        tokens += [block] * block_size
    del tokens[arrival.prompt_tokens :]
    return tokens


def view_of(name: str, role: Role, limits: SchedulerSettings, load: Load) -> NodeView:
    """A node that does not exist, as a router would see it."""
    info = NodeInfo(
        boot_id=name,
        role=role,
        peer_port=0,
        fingerprint=Fingerprint("", "", "", "", limits.block_size, ""),
        num_blocks=limits.num_blocks,
        context_tokens=limits.context_tokens,
        max_num_seqs=limits.max_num_seqs,
        max_queued=MAX_QUEUED,
        groups=limits.groups,
    )
    return NodeView(name, Address(name, 0, name), info, load)
