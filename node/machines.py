"""How a node's machines find each other: each of the others calls the first, at its master port.

worker              leader
Join        ->
            <-      Admit, or Ending
Attach      ->      from each of its ranks, on a connection that becomes that rank's link
Drain       <->     SIGTERM on any machine drains the whole node
Ending      <->
"""

import asyncio
import logging
import socket

from ..checkpoint.parallelism import Parallelism
from ..common.errors import ProtocolError, StartupError
from ..protocol.connection import HANDSHAKE_TIMEOUT_S, Connection
from ..protocol.messages import Address, Message
from .settings import NodeSettings

log = logging.getLogger(__name__)

_DOOR = "ranks"  # in place of a boot id, which a caller cannot know yet
_RETRY_S = 0.2


class Join(Message, frozen=True, tag="Join"):
    machine: int
    flags: list[str]  # those that every machine must have alike


class Admit(Message, frozen=True, tag="Admit"):
    pass


class Attach(Message, frozen=True, tag="Attach"):
    rank: int


class Drain(Message, frozen=True, tag="Drain"):
    pass


class Ending(Message, frozen=True, tag="Ending"):
    problem: str = ""  # that keeps the node from starting. Without one, it has drained.


class Door:
    """The leader's master port. Each machine and each of their ranks comes in once."""

    def __init__(self, node: Parallelism, flags: list[str], settings: NodeSettings) -> None:
        self._flags, self._settings = flags, settings
        future = asyncio.get_running_loop().create_future
        self.machines: dict[int, asyncio.Future[Connection]] = {
            machine: future() for machine in range(1, node.machines)
        }
        self.ranks: dict[int, asyncio.Future[Connection]] = {
            rank: future() for rank in range(node.local_ranks, node.ranks)
        }

    async def open(self, listener: socket.socket) -> None:
        context = self._settings.tls.listening if self._settings.tls else None
        self._server = await asyncio.start_server(
            self._greet, sock=listener, limit=2**20, ssl=context
        )

    async def _greet(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = Connection(reader, writer)
        try:
            await connection.accept(_DOOR, self._settings.secret)
            async with asyncio.timeout(HANDSHAKE_TIMEOUT_S):
                first = await connection.receive(Join | Attach)
            if isinstance(first, Attach):
                _take(self.ranks, first.rank, "rank").set_result(connection)
            else:
                self._admit(first, connection)
        except OSError as error:
            if isinstance(error, ProtocolError):
                log.warning("refused a machine at %s: %s", connection.peer_host, error)
                connection.send(Ending(str(error)))
            connection.close()

    def _admit(self, join: Join, connection: Connection) -> None:
        if set(join.flags) != set(self._flags):
            theirs, ours = (
                " ".join(flag for flag in one if flag not in other) or "the default"
                for one, other in ((join.flags, self._flags), (self._flags, join.flags))
            )
            raise ProtocolError(
                f"--node-rank {join.machine} has {theirs!r} where --node-rank 0 has {ours!r}; "
                "run the same command on every machine"
            )
        _take(self.machines, join.machine, "--node-rank").set_result(connection)
        connection.send(Admit())
        log.info("machine %d has joined from %s", join.machine, connection.peer_host)


def _take(
    places: dict[int, asyncio.Future[Connection]], number: int, kind: str
) -> asyncio.Future[Connection]:
    if number not in places or places[number].done():
        raise ProtocolError(f"the node has its {kind} {number} already")
    return places[number]


async def call_leader(host: str, port: int, settings: NodeSettings, first: Message) -> Connection:
    """Without a limit: its pod may wait long for a machine, and has no name until then."""
    said = ""
    while True:
        try:
            leader = await Connection.open(
                Address(host, port, _DOOR), settings.secret, settings.tls
            )
        except (ProtocolError, UnicodeError) as error:
            raise StartupError(f"--master-addr {host} --master-port {port}: {error}") from None
        except OSError as error:
            if said != (said := str(error) or type(error).__name__):
                log.info("waiting for --node-rank 0 at %s port %d: %s", host, port, said)
            await asyncio.sleep(_RETRY_S)
        else:
            leader.send(first)
            return leader
