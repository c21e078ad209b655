"""The node's end of its connections to routers."""

import asyncio
from collections.abc import Callable

from ..cluster.journal import Journal
from ..protocol.cluster import Load
from ..protocol.connection import Connection
from ..protocol.messages import (
    Assign,
    Cancel,
    Failure,
    ImageFile,
    ImageWanted,
    Output,
    Report,
    ToNode,
    Watch,
)
from .core import NodeCore
from .pooling_core import PoolingCore

_TOO_LARGE = Failure("invalid", "the reply is too large; ask for fewer logprobs or beams")


class _Link:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.journal: Journal | None = None
        self.outputs: list[Output] = []
        self.received = 0
        self.reported: tuple[Load, int] | None = None

    def report(self, load: Load, heartbeat: bool) -> None:
        if self.journal:  # first, so that the index is right by the time a reply ends
            self.connection.send(self.journal.take())
        if heartbeat or self.outputs or self.reported != (load, self.received):
            self._send(load, self.outputs)
            self.outputs, self.reported = [], (load, self.received)

    def _send(self, load: Load, outputs: list[Output]) -> None:
        """A prompt's logprobs or a beam search's result come all at once, and can be huge."""
        if self.connection.send_if_it_fits(Report(load, self.received, outputs)):
            return
        if len(outputs) == 1:
            self._send(load, [Output(outputs[0].key, failure=_TOO_LARGE)])
        else:
            for output in outputs:
                self._send(load, [output])


class RouterLinks:
    def __init__(self, core: NodeCore | PoolingCore, handle: Callable[[ToNode], None]) -> None:
        self._core, self._handle = core, handle
        self.on_image: Callable[[ImageFile], None] = lambda sent: None
        self._links: list[_Link] = []
        self._owners: dict[str, _Link] = {}  # until the router cancels the key, as it always does

    async def serve(self, connection: Connection, watch: Watch) -> None:
        self._links.append(link := _Link(connection))
        try:
            self._watch(link, watch.holdings)
            link.report(self._core.load(), heartbeat=True)
            while True:
                match message := await connection.receive(ToNode | Watch | Assign | ImageFile):
                    case Watch(holdings):
                        self._watch(link, holdings)
                    case Assign(role):
                        self._core.duty.assign(role, asyncio.get_running_loop().time())
                        self.report()
                    case Cancel(key, choice) if self._owners.get(key) is link:
                        if choice is None:
                            del self._owners[key]
                        self._handle(message)
                    case ImageFile(key) if self._owners.get(key) is link:
                        self.on_image(message)
                    case Cancel() | ImageFile():
                        pass
                    case _ if message.key not in self._owners:
                        self._owners[message.key] = link
                        link.received += 1
                        self._handle(message)
        finally:
            self._links.remove(link)
            self._watch(link, False)
            for key in [key for key, owner in self._owners.items() if owner is link]:
                del self._owners[key]
                self._handle(Cancel(key))

    def ask(self, wanted: ImageWanted) -> None:
        if link := self._owners.get(wanted.key):
            link.connection.send(wanted)

    def report(self, *, heartbeat: bool = False) -> None:
        for output in self._core.take_outputs():
            if link := self._owners.get(output.key):
                link.outputs.append(output)
        load = self._core.load()
        for link in self._links:
            link.report(load, heartbeat)

    def _watch(self, link: _Link, holdings: bool) -> None:
        if link.journal is not None:
            link.journal.close()
        store = self._core.store
        link.journal = Journal(store) if holdings and store is not None else None
