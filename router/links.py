"""The router's links to the nodes of one model."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import closing
from typing import Literal, Protocol

from ..cluster.index import MemoryIndex
from ..common.errors import ProtocolError
from ..protocol.cluster import NodeInfo
from ..protocol.connection import Connection
from ..protocol.messages import Address, Holdings, ImageWanted, Output, Report, ToRouter, Watch
from .images import HeldFiles
from .settings import FleetSettings
from .silence import silence_timeout
from .view import NodeView

log = logging.getLogger(__name__)

Loss = Literal["died", "frozen", "dropped", "drained"]
_FROM_NODE = ToRouter | ImageWanted
_HEAR_S = 30.0  # a node lists all its blocks each time that it is asked anew


class Listener(Protocol):
    """A request that a node is generating."""

    def on_output(self, output: Output) -> None: ...

    def on_leaving(self) -> None: ...

    def on_lost(self, loss: Loss) -> None: ...


class Link:
    def __init__(self, view: NodeView, connection: Connection) -> None:
        self.files = HeldFiles(connection.send)
        self.view, self.connection, self.send = view, connection, self.files.send
        self.listeners: dict[str, Listener] = {}


class NodeLinks:
    def __init__(self, settings: FleetSettings, *, holdings: bool) -> None:
        self.links: dict[NodeView, Link] = {}
        self.index = MemoryIndex()
        self.decode_context = 0  # the longest sequence that a decode node holds
        self.on_change: Callable[[], None] = lambda: None  # a node has reported, or has gone
        self._settings, self._holdings = settings, holdings
        self._missed_at: dict[NodeView, float] = {}  # by Redis
        self._boot_ids: set[str] = set()  # of the nodes that have a link, or are about to

    @property
    def in_use(self) -> bool:
        return bool(self._boot_ids)

    def hear_from(self, views: list[NodeView]) -> None:
        """Have the nodes that Redis lacks fill the in-memory index, for some time to come."""
        now = asyncio.get_running_loop().time()
        for view in views:
            if view not in self._missed_at:
                self._watch(view, holdings=True)
            self._missed_at[view] = now
        for view in [view for view, at in self._missed_at.items() if now - at > _HEAR_S]:
            del self._missed_at[view]
            self._watch(view, holdings=False)

    def _watch(self, view: NodeView, *, holdings: bool) -> None:
        if link := self.links.get(view):
            self.index.drop(view.boot_id)
            link.send(Watch(holdings))

    async def _call(self, address: Address) -> Connection:
        return await Connection.open(address, self._settings.secret, self._settings.tls)

    async def link(
        self, url: str, address: Address, info: NodeInfo, joined: Callable[[NodeView], None]
    ) -> None:
        """Returns when the link is lost, and raises an `OSError` if it never came about."""
        if info.boot_id in self._boot_ids:
            raise ProtocolError("that node is already linked under another URL")
        self._boot_ids.add(info.boot_id)
        try:
            with closing(await self._call(address)) as connection:
                connection.send(Watch(self._holdings))
                await self._listen(url, address, info, connection, joined)
        finally:
            self._boot_ids.remove(info.boot_id)
            self.index.drop(info.boot_id)

    async def _listen(
        self,
        url: str,
        address: Address,
        info: NodeInfo,
        connection: Connection,
        joined: Callable[[NodeView], None],
    ) -> None:
        link: Link | None = None
        try:
            async with silence_timeout(self._settings.silence_s) as heard:
                while True:
                    message: ToRouter | ImageWanted = await connection.receive(_FROM_NODE)
                    heard()
                    if isinstance(message, Holdings):
                        self.index.apply(info.boot_id, message)
                    elif isinstance(message, ImageWanted):
                        if link:
                            link.files.answer(message)
                    else:
                        if link is None:
                            link = self._join(
                                NodeView(url, address, info, message.load), connection
                            )
                            joined(link.view)
                        self._deliver(link, message)
        except OSError as error:
            if link is None:
                raise
            del self.links[link.view]
            self._measure_context()
            self.on_change()
            connection.close()
            loss = await self._diagnose(link.view, error)
            log.log(logging.INFO if loss == "drained" else logging.WARNING, "%s %s", url, loss)
            for listener in list(link.listeners.values()):
                listener.on_lost(loss)

    def _join(self, view: NodeView, connection: Connection) -> Link:
        about = view.info.role, view.info.tier, view.info.kernels, self._settings.model_name
        log.info("%s joined: role %s, %s tier, %s kernels, model %r", view.url, *about)
        for other in {node.fingerprint: node for node in self.links}.values():
            if differences := view.info.fingerprint.differences(other.info.fingerprint):
                log.warning("%s is never paired with %s: %s", view.url, other.url, differences)
        self.links[view] = Link(view, connection)
        self._measure_context()
        return self.links[view]

    def _measure_context(self) -> None:
        """With no decode node up it stays, so that an outage is not blamed on a prompt."""
        contexts = [view.info.context_tokens for view in self.links if view.info.role != "prefill"]
        if all(view.first_role == "prefill" for view in self.links):  # stand-ins may hold less
            contexts.append(self.decode_context)
        self.decode_context = max(contexts, default=self.decode_context)

    def _deliver(self, link: Link, report: Report) -> None:
        role = link.view.info.role
        link.view.report(report.load, report.received)
        if link.view.info.role != role:
            log.info("%s has the role %s now", link.view.url, link.view.info.role)
            self._measure_context()
        for output in report.outputs:
            if listener := link.listeners.get(output.key):
                listener.on_output(output)
        if report.load.leaving:
            for listener in list(link.listeners.values()):
                listener.on_leaving()
        self.on_change()

    async def _diagnose(self, view: NodeView, error: OSError) -> Loss:
        """Only a death may be a request's fault, so tell it apart from the rest."""
        if view.load.leaving:
            return "drained"
        if isinstance(error, TimeoutError):
            return "frozen"
        try:
            async with asyncio.timeout(0.5):
                (await self._call(view.address)).close()
        except TimeoutError:
            return "frozen"
        except OSError:
            return "died"
        return "dropped"
