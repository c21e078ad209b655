"""The router's links: one to each node that discovery names, opened again whenever it is lost."""

import asyncio
import logging
import ssl
from collections.abc import Callable
from contextlib import closing
from typing import Literal, Protocol

import httpx
import msgspec

from ..cluster.discovery import Discovery
from ..cluster.index import MemoryIndex
from ..common.errors import ProtocolError, StartupError
from ..common.http import peer_client
from ..protocol.cluster import NodeInfo
from ..protocol.connection import INFO_PATH, VERSION, Connection, proof_of
from ..protocol.messages import Address, Holdings, ImageWanted, Output, Report, ToRouter, Watch
from .images import HeldFiles
from .settings import FleetSettings
from .silence import silence_timeout
from .view import NodeView

log = logging.getLogger(__name__)

Loss = Literal["died", "frozen", "dropped", "drained"]
_FROM_NODE = ToRouter | ImageWanted
_RETRY_S = 0.1, 1.0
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
        self.urls: frozenset[str] = frozenset()
        self.problems: dict[str, str] = {}  # why a URL has no link
        self.index = MemoryIndex()
        self.first_link_at: float | None = None
        self.decode_context = 0  # the longest sequence that a decode node holds
        self.on_change: Callable[[], None] = lambda: None  # a node has reported, or has gone
        self._settings, self._holdings = settings, holdings
        self._missed_at: dict[NodeView, float] = {}  # by Redis
        self._keepers: dict[str, asyncio.Task[None]] = {}
        self._boot_ids: set[str] = set()  # of the nodes that have a link, or are about to

    async def run(self, discovery: Discovery) -> None:
        headers = {"authorization": f"Bearer {proof_of(self._settings.secret, INFO_PATH)}"}
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        http = peer_client(timeout_s=3, headers=headers, limits=limits)
        try:
            async with http, asyncio.TaskGroup() as tasks:
                async for self.urls in discovery.watch():
                    for view in self.links:
                        view.retired = view.url not in self.urls
                    for url in sorted(self.urls - self._keepers.keys()):
                        self._keepers[url] = tasks.create_task(self._keep(url, http))
                await asyncio.Future()
        except* StartupError as errors:  # discovery's; out of its group, it is shown as one line
            raise errors.exceptions[0] from None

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

    async def _keep(self, url: str, http: httpx.AsyncClient) -> None:
        delay_s, longest_s = _RETRY_S
        while url in self.urls:
            try:
                await self._link(url, await self._describe(url, http))
                delay_s = _RETRY_S[0]
            except (OSError, httpx.HTTPError, msgspec.DecodeError) as error:
                self._note_problem(url, error)
                await asyncio.sleep(delay_s)
                if self.first_link_at is not None and self.links:
                    delay_s = min(delay_s * 1.05, longest_s)
        del self._keepers[url]
        self.problems.pop(url, None)

    def _note_problem(self, url: str, error: Exception) -> None:
        problem = str(error) or type(error).__name__
        if problem != self.problems.get(url):
            if isinstance(error, ProtocolError | msgspec.DecodeError | ssl.SSLError):
                log.warning("not using %s: %s", url, problem)
            elif isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | OSError):
                log.info("cannot reach %s, and will keep trying: %s", url, problem)
        self.problems[url] = problem

    async def _describe(self, url: str, http: httpx.AsyncClient) -> NodeInfo:
        reply = await http.get(url + INFO_PATH)
        if reply.status_code == 503:
            raise httpx.HTTPError("it is loading its model")
        if reply.status_code == 404:
            raise ProtocolError(f"it is not a node that speaks protocol version {VERSION}")
        if reply.is_error:
            raise ProtocolError(f"it answers {reply.status_code} {reply.text[:200]!r}")
        info = msgspec.json.decode(reply.content, type=NodeInfo)
        if info.fingerprint.tokenizer != self._settings.tokenizer_digest:
            raise ProtocolError("its tokenizer differs from the router's")
        if info.tls != (self._settings.tls is not None):
            raise ProtocolError(
                f"only the {'node' if info.tls else 'router'} has --cluster-tls-dir"
            )
        return info

    async def _call(self, address: Address) -> Connection:
        return await Connection.open(address, self._settings.secret, self._settings.tls)

    async def _link(self, url: str, info: NodeInfo) -> None:
        address = Address(httpx.URL(url).host, info.peer_port, info.boot_id)
        if info.boot_id in self._boot_ids:
            raise ProtocolError("that node is already linked under another URL")
        self._boot_ids.add(info.boot_id)
        try:
            with closing(await self._call(address)) as connection:
                connection.send(Watch(self._holdings))
                await self._listen(url, address, info, connection)
        finally:
            self._boot_ids.remove(info.boot_id)
            self.index.drop(info.boot_id)

    async def _listen(
        self, url: str, address: Address, info: NodeInfo, connection: Connection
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
                        link = link or self._join(
                            NodeView(url, address, info, message.load), connection
                        )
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
        about = view.info.role, view.info.tier, view.info.kernels
        log.info("%s joined: role %s, %s tier, %s kernels", view.url, *about)
        for other in {node.fingerprint: node for node in self.links}.values():
            if differences := view.info.fingerprint.differences(other.info.fingerprint):
                log.warning("%s is never paired with %s: %s", view.url, other.url, differences)
        self.problems.pop(view.url, None)
        self.first_link_at = self.first_link_at or asyncio.get_running_loop().time()
        view.retired = view.url not in self.urls
        self.links[view] = Link(view, connection)
        self._measure_context()
        return self.links[view]

    def _measure_context(self) -> None:
        """With no decode node up it stays, so that an outage is not blamed on a prompt."""
        contexts = [view.info.context_tokens for view in self.links if view.info.role != "prefill"]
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
