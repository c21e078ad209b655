"""The fleet behind the API: its members, the prefix index, and the placing of requests."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace
from prometheus_client import CollectorRegistry

from ..cluster.index import Probes, TailProbes
from ..common.errors import RequestError, prompt_too_long
from ..protocol.cluster import LORA_DIR, Role
from ..protocol.generation import Request
from ..protocol.hashing import chain_hashes, root_hash
from ..protocol.images import IMAGES, as_seen_by
from ..protocol.messages import Assign
from .adapters import AdapterResolver
from .admission import Admission
from .contract import Caller
from .dispatch import Candidates, candidates, known_tokens
from .links import NodeLinks
from .metrics import RouterMetrics
from .placement import Placement, PlacementQuery, TypicalOutput, place, tower_costs
from .rebalancing import SAMPLE_S, Rebalancer
from .run import LiveRun
from .settings import FleetSettings
from .ticket import Ticket
from .view import NodeView
from .waiting import WaitingRoom

if TYPE_CHECKING:
    from ..cluster.redis_index import RedisIndex

_NEARLY_ALL = 0.9


class LiveFleet:
    def __init__(
        self, settings: FleetSettings, registry: CollectorRegistry, redis: "RedisIndex | None"
    ) -> None:
        self.settings, self._redis = settings, redis
        self.nodes = NodeLinks(settings, holdings=redis is None)
        self.metrics = RouterMetrics(settings.model_name, registry)
        for role, gauge in self.metrics.nodes.items():
            gauge.set_function(partial(self._count, role))
        self.queue = WaitingRoom(Admission(self._groups), self.nodes.links)
        self.nodes.on_change = self.queue.stir
        self.metrics.waiting.set_function(lambda: self.queue.admission.waiting)
        self.leaving = False
        self._rebalancing = False
        self._heard_of: dict[str, str] = {}
        self.resolver = AdapterResolver(folder) if (folder := settings.adapter_folder) else None
        self.typical_output = TypicalOutput()

    @property
    def ready(self) -> bool:
        return not self.leaving and any(not view.leaving for view in self.nodes.links)

    @property
    def context_tokens(self) -> int:
        limit = self.settings.max_model_len
        covering = max((view.info.context_tokens for view in self.nodes.links), default=limit)
        return min(self.nodes.decode_context or covering, limit)

    @property
    def adapters(self) -> dict[str, str]:
        for view in self.nodes.links:  # a name outlasts its nodes, so that requests can wait
            self._heard_of |= view.info.adapters
        return self._heard_of | self.settings.adapters

    async def start(
        self, request: Request, caller: Caller, produced: Sequence[int] = ()
    ) -> LiveRun:
        if (room := self.context_tokens - len(request.prompt)) <= len(produced):
            raise prompt_too_long(len(request.prompt) + len(produced), self.context_tokens)
        if request.sampling.max_tokens > room:
            request = replace(request, sampling=replace(request.sampling, max_tokens=room))
        for field in request.features if self.nodes.links else ():
            if not any(field in view.info.features for view in self.nodes.links):
                other = ", or serves only this model's text" * (field == IMAGES)
                message = f"{field}: every node is of a release without it{other}"
                raise RequestError(message, param=field)
        if request.adapter_name:
            if self.nodes.links and not any(LORA_DIR in v.info.features for v in self.nodes.links):
                raise RequestError("model: no node has --lora-dir", param="model", status=503)
            assert self.resolver
            request = await self.resolver.with_digest(request)
        if caller.bill:
            request = caller.bill.tenant.confine(request)
        run = LiveRun(self, request, caller, produced)
        try:
            await run.begin()
        except BaseException:
            run.close()
            raise
        return run

    async def choose(
        self, ticket: Ticket, *, admitted: bool
    ) -> tuple[PlacementQuery, Placement] | None:
        """Where a request should go now, or None if no node can take it."""
        while True:
            groups = self._groups(ticket)
            lookups = [await self._lookup(ticket, group) for group in groups]
            # Redis took a moment. Placing must be one act with committing, on live nodes only.
            if all(view in self.nodes.links for group in groups for view in group.holders):
                break
        options = []
        for query, group in zip(lookups, groups, strict=True):
            usable = self.queue.admission.with_room(ticket, group) if admitted else group
            if nodes := usable.generators:
                policy = self.settings.disaggregate
                options.append(
                    (query, place(query, nodes, usable.prefillers, group.holders, policy))
                )
        return min(options, key=lambda option: option[1].seconds, default=None)

    async def rebalance(self) -> None:
        """Roles take seconds to follow the load, so idle prefill nodes are borrowed meanwhile."""
        rebalancer, self._rebalancing = Rebalancer(), True
        try:
            while True:
                await asyncio.sleep(SAMPLE_S)
                if change := rebalancer.sample(self.nodes.links):
                    self.nodes.links[change[0]].send(Assign(change[1]))
        finally:
            self._rebalancing = False

    def describe(self) -> dict[str, Any]:
        index = "memory" if self._redis is None else "redis" if self._redis.up else "redis (down)"
        nodes = sorted(self.nodes.links, key=lambda view: view.url)
        return {
            "model": self.settings.model_name,
            "disaggregate": self.settings.disaggregate,
            "index": index,
            "waiting": self.queue.admission.waiting,
            "nodes": [self._describe(view) for view in nodes],
        }

    def _describe(self, view: NodeView) -> dict[str, Any]:
        return {
            "url": view.url,
            **msgspec.to_builtins(view.info),
            **msgspec.to_builtins(view.load),
            "model": self.settings.model_name,
            "role": view.info.role,
            "leaving": view.leaving,
            "kv_usage": view.load.active_blocks / view.info.num_blocks,
            "requests": len(self.nodes.links[view].listeners),
        }

    def _count(self, role: Role) -> int:
        views = list(self.nodes.links)  # a scrape may come from another thread
        return sum(v.info.role == role and not (v.leaving or v.info.replica) for v in views)

    def _groups(self, ticket: Ticket) -> list[Candidates]:
        request, outputs, last = ticket.request, ticket.outputs, ticket.last
        nodes = [view for view in self.nodes.links if view not in ticket.shunned]
        known = len(request.prompt) + max(map(len, (outputs or {}).values()), default=0)
        longest = len(request.prompt) + request.sampling.max_tokens
        # Pools that are sized from free memory differ a little. The largest must not get every
        # request that may run to the end of the context, as a chat without `max_tokens` may.
        if longest >= self.context_tokens:
            longest = int(_NEARLY_ALL * longest)
        if request.adapter_name:
            nodes = [view for view in nodes if LORA_DIR in view.info.features]
        elif request.adapter:
            nodes = [view for view in nodes if request.adapter in view.info.adapters.values()]
        if request.images:  # which a prefill node must know of too
            nodes = [view for view in nodes if IMAGES in view.info.features]
        # Whether queues are full is for admission to say.
        groups = candidates(
            nodes, known, longest, under_way=True, needs=request.features, borrow=self._rebalancing
        )
        if self.settings.disaggregate == "never":
            groups = [Candidates(group.generators, [], group.holders) for group in groups]
        # Other weights would go on in another voice, which is still better than not going on.
        same = [g for g in groups if last and g.generators[0].fingerprint == last.fingerprint]
        return same or groups

    async def _lookup(self, ticket: Ticket, group: Candidates) -> PlacementQuery:
        request, outputs, last = ticket.request, ticket.outputs, ticket.last
        tokens, first = known_tokens(request, outputs), group.holders[0]
        size = first.info.fingerprint.block_size
        choice_matters = len(group.holders) > 1
        root = root_hash(request.cache_salt, request.adapter)
        images = as_seen_by(first.info.tower, request.cache_salt, request.images)
        names = chain_hashes(root, tokens[:-1] * choice_matters, size, images)
        probes = Probes.of(names, size)
        held = await self._held(probes, group.holders)
        shared = 0
        if first.info.groups:
            shared = max(held.values())
            held = await self._resumable(TailProbes(names, size), held, first.fingerprint)
        if last in group.holders and outputs and any(outputs.values()):
            held[last.boot_id] = len(names) * size  # more than any index has heard of yet
        output = min(request.sampling.max_tokens, self.typical_output.tokens)
        choices = len(outputs or range(request.sampling.n))
        reuses_kv = request.sampling.prompt_logprobs is None or len(tokens) > len(request.prompt)
        return PlacementQuery(
            len(tokens),
            choices,
            output,
            probes,
            held if reuses_kv else {},
            reuses_kv,
            tower_costs(images, group.holders),
            request.adapter if request.adapter_name else "",
            shared,
        )

    async def _resumable(
        self, probes: TailProbes, held: dict[str, int], fingerprint: str
    ) -> dict[str, int]:
        """As `_held`, but only up to a tail. Whichever index knows of one is right."""
        found = self.nodes.index.resumable(probes, held)
        if not self._redis:
            return found
        in_redis = await self._redis.resumable(probes, fingerprint, held)
        return {boot_id: max(tokens, in_redis.get(boot_id, 0)) for boot_id, tokens in found.items()}

    async def _held(self, probes: Probes, holders: list[NodeView]) -> dict[str, int]:
        """How many leading tokens each holds: from Redis, or else from the node itself."""
        boot_ids = [view.boot_id for view in holders]
        if not (self._redis and probes.keys):
            return self.nodes.index.lookup(probes, boot_ids)
        held = await self._redis.lookup(probes, holders[0].fingerprint, boot_ids)
        self.nodes.hear_from(missing := [view for view in holders if view.boot_id not in held])
        return held | self.nodes.index.lookup(probes, (view.boot_id for view in missing))
