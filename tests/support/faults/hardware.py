"""What a simulated node has in place of a device and transports. All else is production code."""

import asyncio
import contextvars
from concurrent.futures import Future
from types import SimpleNamespace

from batonkv.kvtransfer.transport import Transport
from batonkv.protocol.transfer import Destination
from batonkv.scheduling.step import StepResult
from support.faults.world import current
from support.tags import TagModel


class TagRunner:
    def __init__(self, model: TagModel, random):
        self._model, self._random, self.busy_until = model, random, 0.0

    def launch(self, step):
        loop, future = asyncio.get_running_loop(), Future()
        seconds = self._random.uniform(0.01, 0.1) + 0.005 * step.num_tokens
        self.busy_until = max(self.busy_until, loop.time()) + seconds
        loop.call_at(
            self.busy_until, lambda: future.set_result(StepResult(self._model.run(step), seconds))
        )
        return future


class TagMemory:
    def __init__(self, model: TagModel, random):
        self.blocks, self._random = model.blocks, random

    async def copy(self, sources, targets):
        await asyncio.sleep(self._random.uniform(0, 0.05))
        for source, target in zip(sources, targets, strict=True):
            self.blocks[target] = list(self.blocks[source])


class TagTransport(Transport):
    """A write reads its blocks at one moment and lands at another, now and then much later."""

    fences = 0

    def __init__(self, name, memory, tickets, network):
        self.name, self.revocable = name, name == "tcp"
        self._memory, self._tickets, self._network = memory, tickets, network

    def expect(self, blocks):
        ticket = str(len(self._tickets)).encode()
        self._tickets[ticket] = SimpleNamespace(memory=self._memory, open=True)
        return Destination(self.name, ticket, blocks)

    async def forget(self, destination):
        self._tickets[destination.endpoint].open = not self.revocable

    async def fence(self):
        self.fences += 1
        for ticket in self._tickets.values():
            ticket.open &= ticket.memory is not self._memory

    async def write(self, blocks, destination, caller_host):
        random, ticket = self._network.random, self._tickets[destination.endpoint]
        late = random.random() < self._network.late_writes
        await asyncio.sleep(self._network.write_delay_s + random.uniform(0, 4 if late else 0.05))
        data = [list(self._memory.blocks[block]) for block in blocks]
        damaged = self.revocable and random.random() < self._network.damaged_writes

        def land():
            if ticket.open:
                for block, slots in zip(destination.blocks, data, strict=True):
                    ticket.memory.blocks[block] = slots[::-1] if damaged else slots

        # Bytes on their way land even if the holder dies now.
        flight_s = random.uniform(0, 0.05)
        asyncio.get_running_loop().call_later(flight_s, land, context=contextvars.Context())
        await asyncio.sleep(flight_s + 0.001)
        if damaged or not ticket.open:
            raise ConnectionResetError(f"{current.get().host} could not write")
