"""Loading adapters from `--lora-dir` on every rank, while steps go on."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence

from ..checkpoint.adapter import AdapterChangedError
from ..checkpoint.adapter_folder import AdapterFolder
from ..common.errors import StartupError
from ..protocol.messages import ADAPTER_CHANGED, Failure
from ..protocol.ranks import LoadAdapter
from ..scheduling.adapters import AdapterLoad
from .core import NodeCore

log = logging.getLogger(__name__)

LoadOnRank = Callable[[LoadAdapter], Awaitable[object]]


class AdapterLoader:
    def __init__(
        self,
        core: NodeCore,
        folder: AdapterFolder,
        ranks: Sequence[LoadOnRank],  # this process's first
        on_change: Callable[[], None],
    ) -> None:
        self._core, self._slots = core, core.scheduler.adapters
        self._folder, self._ranks, self._on_change = folder, ranks, on_change
        self._orders = asyncio.Queue[AdapterLoad]()  # at most one for each slot

    def take_orders(self) -> None:
        """Call it after each plan."""
        for order in self._slots.take_orders():
            self._orders.put_nowait(order)

    async def run(self) -> None:
        while True:
            order = await self._orders.get()
            started, failure = time.monotonic(), await self._load(order)
            if failure:
                log.warning("%s", failure.message)
                self._core.adapter_failed(order.digest, failure)
            else:
                self._slots.loaded(order.digest, time.monotonic() - started)
            self._on_change()

    async def _load(self, order: AdapterLoad) -> Failure | None:
        """Only what is wrong with the very bytes that the request meant is wrong on every node."""
        try:
            if not (place := await asyncio.to_thread(self._folder.place, order.name)):
                raise AdapterChangedError("this node's --lora-dir lacks it")
            call = LoadAdapter(order.slot, str(place), order.digest)
            await self._ranks[0](call)  # alone, so that its own error is the one to be seen
            others = (rank(call) for rank in self._ranks[1:])
            for result in await asyncio.gather(*others, return_exceptions=True):
                if isinstance(result, Exception):
                    raise result
        except Exception as error:  # whatever a file has led to, the other requests go on
            problem = self._folder.explain(order.name, error)
            if isinstance(error, StartupError) and not isinstance(error, AdapterChangedError):
                return Failure("invalid", problem, "model", "invalid_adapter")
            return Failure("unable", problem, code=ADAPTER_CHANGED)
        return None
