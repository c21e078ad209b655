"""Keeps a link to each node that discovery names, among the links of that node's model."""

import asyncio
import logging
import ssl
from collections.abc import Awaitable, Callable

import httpx
import msgspec
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from ..cluster.discovery import Discovery
from ..common.errors import ProtocolError, StartupError
from ..common.http import peer_client
from ..protocol.cluster import ModelCard, NodeInfo, replica_path
from ..protocol.connection import INFO_PATH, VERSION, proof_of
from ..protocol.messages import Address
from .links import NodeLinks
from .view import NodeView

log = logging.getLogger(__name__)

_RETRY_S = 0.1, 1.0

# Raises `ProtocolError` for a node that belongs nowhere.
FindHome = Callable[[Address, NodeInfo], Awaitable[NodeLinks]]


class NodeFinder:
    def __init__(self, secret: str, find_home: FindHome) -> None:
        self.urls: frozenset[str] = frozenset()
        self.problems: dict[str, str] = {}  # why a URL has no link
        self._secret, self._find_home = secret, find_home
        self._replicas: dict[str, int] = {}  # behind each of those, when it last answered
        self._wanted: set[str] = set()  # with the replicas' own
        self._keepers: dict[str, asyncio.Task[None]] = {}
        self._linked: dict[str, NodeView] = {}
        self._first_link_at: float | None = None

    def has_settled(self, patience_s: float) -> bool:
        """Whether every node is linked, or the first has been for that long."""
        if self._first_link_at is None:
            return False
        waited_s = asyncio.get_running_loop().time() - self._first_link_at
        return len(self._linked) >= len(self._wanted) or waited_s > patience_s

    async def run(self, discovery: Discovery) -> None:
        headers = {"authorization": f"Bearer {proof_of(self._secret, INFO_PATH)}"}
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        http = peer_client(timeout_s=3, headers=headers, limits=limits)
        try:
            async with http, asyncio.TaskGroup() as tasks:
                async for self.urls in discovery.watch():
                    self._update(tasks, http)
                await asyncio.Future()
        except* StartupError as errors:  # discovery's; out of its group, it is shown as one line
            raise errors.exceptions[0] from None

    def _update(self, tasks: asyncio.TaskGroup, http: httpx.AsyncClient) -> None:
        self._wanted = {
            url + replica_path(index)
            for url in self.urls
            for index in range(self._replicas.get(url, 1))
        }
        for url, view in self._linked.items():
            view.retired = url not in self._wanted
        for url in sorted(self._wanted - self._keepers.keys()):
            self._keepers[url] = tasks.create_task(self._keep(url, tasks, http))

    async def _keep(self, url: str, tasks: asyncio.TaskGroup, http: httpx.AsyncClient) -> None:
        delay_s, longest_s = _RETRY_S
        while url in self._wanted:
            try:
                info = await self._describe(url, http)
                if url in self.urls and info.replicas != self._replicas.get(url, 1):
                    self._replicas[url] = info.replicas
                    self._update(tasks, http)
                await self._link(url, info)
                delay_s = _RETRY_S[0]
            except (OSError, httpx.HTTPError, msgspec.DecodeError) as error:
                self._note_problem(url, error)
                await asyncio.sleep(delay_s)
                if self._linked:
                    delay_s = min(delay_s * 1.05, longest_s)
        del self._keepers[url]
        self._replicas.pop(url, None)
        self.problems.pop(url, None)

    async def _link(self, url: str, info: NodeInfo) -> None:
        """Whatever comes up at the URL next may be another model's."""
        address = Address(httpx.URL(url).host, info.peer_port, info.boot_id)
        home = await self._find_home(address, info)
        try:
            await home.link(url, address, info, self._joined)
        finally:
            self._linked.pop(url, None)

    def _joined(self, view: NodeView) -> None:
        self.problems.pop(view.url, None)
        self._first_link_at = self._first_link_at or asyncio.get_running_loop().time()
        self._linked[view.url] = view
        view.retired = view.url not in self._wanted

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
        if info.card:
            return info
        name = _model_name((await http.get(f"{url}/metrics")).text)
        return replace(info, card=ModelCard(names=(name,), source=name))


def _model_name(metrics: str) -> str:
    """A node of release 0.1 names its model nowhere else."""
    try:
        samples = (s for family in text_string_to_metric_families(metrics) for s in family.samples)
        return next(each.labels["model_name"] for each in samples if "model_name" in each.labels)
    except (StopIteration, ValueError):
        raise ProtocolError("it does not say which model it has") from None
