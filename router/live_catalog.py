"""A running router's models: those that it was given, and those that its nodes turn out to have."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, cast

import msgspec

from ..checkpoint.weight_sample import sample_weights
from ..cluster.discovery import Discovery
from ..common.errors import ProtocolError, StartupError
from ..protocol.cluster import ModelCard, NodeInfo
from ..protocol.messages import Address
from .catalog import Catalog
from .finder import NodeFinder
from .fleet import LiveFleet
from .learning import Learner, OpenBundle
from .links import NodeLinks
from .ownership import owner_of
from .served import ServedModel

if TYPE_CHECKING:
    from .stored.responses import StoredResponses

log = logging.getLogger(__name__)

_REVIEW_S = 1.0
_FORGET_S = 900.0  # without a node; long enough for a large model's only node to restart


@dataclass(eq=False)
class _Entry:
    card: ModelCard
    model: ServedModel
    folder: TemporaryDirectory[str] | None = None  # of a model that was learned
    tasks: list[asyncio.Task[None]] = field(default_factory=list)
    unserved_s: float = 0.0

    @property
    def fleet(self) -> LiveFleet:
        return cast(LiveFleet, self.model.fleet)

    def shares_tokenizer(self, info: NodeInfo) -> bool:
        return info.fingerprint.tokenizer == self.fleet.settings.tokenizer_digest

    def stop(self) -> None:
        while self.tasks:
            self.tasks.pop().cancel()

    def discard_files(self) -> None:
        if self.folder:
            self.folder.cleanup()


class LiveCatalog(Catalog):
    def __init__(
        self,
        given: Mapping[ModelCard, ServedModel],
        open_bundle: OpenBundle,
        stored: "StoredResponses | None" = None,
    ) -> None:
        self._given = [_Entry(card, model) for card, model in given.items()]
        self._learned: dict[str, _Entry] = {}
        self._settings, self._stored = self._given[0].fleet.settings, stored
        self.finder = NodeFinder(self._settings.secret, self._find_home)
        self._learner = Learner(self._settings.secret, self._settings.tls, open_bundle)
        self._learning: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._lookalikes: set[str] = set()  # names that have been warned of
        self._started = self._leaving = False
        for entry in self._given:
            self._add_store(entry)

    def __iter__(self) -> Iterator[ServedModel]:
        return (entry.model for entry in self._entries)

    @property
    def _entries(self) -> list[_Entry]:
        """Learned models go by name, so that every router has the same order."""
        return self._given + [entry for _, entry in sorted(self._learned.copy().items())]

    @property
    def ready(self) -> bool:
        self._started = self._started or self.finder.has_settled(self._settings.startup_wait_s)
        return self._started and super().ready

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"unavailable": dict(self.finder.problems)}

    def waiting(self, model_name: str, tenant: str) -> int:
        fleets = (entry.fleet for entry in self._entries if entry.model.name == model_name)
        return sum(fleet.queue.admission.shares.waiting_of(tenant) for fleet in fleets)

    async def run(self, discovery: Discovery) -> None:
        try:
            async with asyncio.TaskGroup() as self._tasks:
                for entry in self._given:
                    self._start(entry)
                await self.finder.run(discovery)
        except* StartupError as errors:
            raise errors.exceptions[0] from None

    def leave(self) -> None:
        self._leaving = True
        for entry in self._entries:
            entry.fleet.leaving = True

    async def close(self) -> None:
        await asyncio.gather(*map(self._release, self._entries))

    async def _find_home(self, address: Address, info: NodeInfo) -> NodeLinks:
        assert info.card
        if info.tls != (self._settings.tls is not None):
            side = "node" if info.tls else "router"
            raise ProtocolError(f"only the {side} has --cluster-tls-dir")
        if info.card.weights and not self._owner(info.card):
            await self._sample_given()
        self._warn_of_lookalike(info.card, info)
        if self._must_learn(info):
            async with self._learning[info.card.name]:
                if self._must_learn(info):
                    await self._learn(address, info.card, info.fingerprint.tokenizer)
        if not (entry := self._owner(info.card)):
            raise ProtocolError(
                f"its model is {info.card.name!r}, and its release cannot teach that to a router"
            )
        if not entry.shares_tokenizer(info):
            raise ProtocolError("its tokenizer differs from the router's")
        return entry.fleet.nodes

    async def _sample_given(self) -> None:
        """Only for a node that may have a copy: most routers never read a weight."""
        for entry in self._given:
            if not entry.card.weights:
                sample = await asyncio.to_thread(sample_weights, entry.model.checkpoint.folder)
                entry.card = msgspec.structs.replace(entry.card, weights=sample)

    def _warn_of_lookalike(self, card: ModelCard, info: NodeInfo) -> None:
        """Release 0.1 would have taken it for the first model, and its operator may still."""
        first, given = self._given[0], [entry.card for entry in self._given]
        if card.is_named or card.name in self._lookalikes or owner_of(card, given, []):
            return
        if first.shares_tokenizer(info):
            self._lookalikes.add(card.name)
            log.warning(
                "nodes of %r are not known to have the model %r. If they do, add their name to "
                "the router's --served-model-name: after release 0.1 they are a model of their own",
                card.name,
                first.card.name,
            )

    def _owner(self, card: ModelCard) -> _Entry | None:
        entries = {entry.card: entry for entry in self._entries}
        cards, count = list(entries), len(self._given)
        if owner := owner_of(card, cards[:count], cards[count:]):
            return entries[owner]
        # Release 0.1 knew of one model, and its nodes' names meant nothing.
        return self._given[0] if not card.digest and len(entries) == 1 else None

    def _must_learn(self, info: NodeInfo) -> bool:
        if not (info.card and info.card.digest):
            return False
        if not (entry := self._owner(info.card)):
            return True
        is_free = entry.folder is not None and not entry.fleet.nodes.in_use
        return is_free and entry.card.name == info.card.name and not entry.shares_tokenizer(info)

    async def _learn(self, address: Address, card: ModelCard, tokenizer: str) -> None:
        new = _Entry(card, *await self._learner.learn(address, card, tokenizer))
        new.fleet.leaving = self._leaving
        old = self._learned.get(card.name)
        if old and _can_renew(old, new):  # its links, queue and counts go on
            old.fleet.settings, old.fleet.resolver = new.fleet.settings, new.fleet.resolver
            kept = old.model
            old.model = replace(
                new.model, fleet=kept.fleet, registry=kept.registry, pooling=kept.pooling
            )
            old.discard_files()
            old.card, old.folder = card, new.folder
            if self._stored:
                self._stored.backgrounds[card.name].model = old.model
            self._start(old)
        else:
            if old:
                await self._forget(old)
            self._learned[card.name] = new
            self._add_store(new)
            self._start(new)
            self._tasks.create_task(self._review(new))
        log.info("learned the model %r from %s", card.name, address.host)
        for entry in self._entries:  # a node that was taken on trust may be this model's
            for view, link in entry.fleet.nodes.links.items():
                if view.info.card and self._owner(view.info.card) is not entry:
                    link.connection.close()

    def _add_store(self, entry: _Entry) -> None:
        if self._stored:
            self._stored.add(entry.model, entry.fleet.settings.tokenizer_digest)

    def _start(self, entry: _Entry) -> None:
        entry.stop()
        if entry.fleet.settings.rebalance:
            entry.tasks.append(self._tasks.create_task(entry.fleet.rebalance()))
        if self._stored:
            background = self._stored.backgrounds[entry.model.name]
            entry.tasks.append(self._tasks.create_task(background.run()))

    async def _review(self, entry: _Entry) -> None:
        """A learned model follows its nodes: through a rollout, and out of the catalog."""
        name = entry.card.name
        while self._learned.get(name) is entry:
            async with self._learning[name]:
                if self._learned.get(name) is entry:
                    await self._follow_nodes(entry)
            await asyncio.sleep(_REVIEW_S)

    async def _follow_nodes(self, entry: _Entry) -> None:
        nodes, name = entry.fleet.nodes, entry.card.name
        entry.unserved_s = 0 if nodes.in_use else entry.unserved_s + _REVIEW_S
        if entry.unserved_s > _FORGET_S:
            log.info("forgot the model %r, which has had no node for %g s", name, _FORGET_S)
            await self._forget(entry)
        cards = {view.info.card: view for view in nodes.links}
        teachers = {card: view for card, view in cards.items() if card and card.digest}
        if teachers and all(c.name == name and c.digest != entry.card.digest for c in teachers):
            card, view = teachers.popitem()
            try:
                await self._learn(view.address, card, view.info.fingerprint.tokenizer)
            except OSError as error:
                log.debug("%r keeps its earlier files: %s", name, error)

    async def _forget(self, entry: _Entry) -> None:
        del self._learned[entry.card.name]
        for link in entry.fleet.nodes.links.values():
            link.connection.close()
        await self._release(entry)

    async def _release(self, entry: _Entry) -> None:
        entry.stop()
        if self._stored:
            await self._stored.backgrounds[entry.model.name].hand_over()
        entry.discard_files()


def _can_renew(old: _Entry, new: _Entry) -> bool:
    """Whether the requests that one has prepared suit the other's nodes."""
    digests = {entry.fleet.settings.tokenizer_digest for entry in (old, new)}
    return len(digests) == 1 and old.model.tasks == new.model.tasks
