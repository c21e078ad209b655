"""A running node. Its event loop alone touches the core; steps run on the engine's own thread."""

import asyncio
import logging
import socket
from functools import partial
from typing import TYPE_CHECKING, Any

from ..cluster.journal import Journal
from ..common.errors import ProtocolError
from ..common.sockets import local_host
from ..engine.engine import Engine
from ..engine.execution.lockstep import Lockstep
from ..engine.execution.loop import StepLoop
from ..kvtransfer.client import FetchClient
from ..kvtransfer.disk.keeper import DiskKeeper
from ..kvtransfer.server import FetchServer
from ..kvtransfer.settings import FetchSettings
from ..protocol.bundle import WantBundle
from ..protocol.cluster import FEATURES, LORA_DIR, NodeInfo, Rates
from ..protocol.connection import HANDSHAKE_TIMEOUT_S, Connection
from ..protocol.groups import pages_a_block
from ..protocol.images import IMAGES
from ..protocol.messages import Address, Generate, ToNode, Watch
from ..protocol.transfer import Settle, Want
from ..scheduling.pace import Pacer
from .adapters import AdapterLoader
from .core import NodeCore
from .images import ImageDesk
from .links import RouterLinks
from .replica import Replica
from .settings import NodeSettings
from .storage import Storage
from .teaching import teach

if TYPE_CHECKING:
    from ..cluster.redis_index import RedisPublisher

log = logging.getLogger(__name__)

_TICK_S = 0.25
_ASSUMED_LINK_BYTES_PER_S = 1e9
_MAX_PULL_BYTES = 128 * 2**20
_MAX_SAVE_BYTES = 32 * 2**20
_FAREWELL_S = 0.1
_FLUSH_S = 10.0  # for the last blocks to reach the disk
_LINGER_S = 1.0  # for peers to come for the KV of what a draining node has handed over


class Node:
    def __init__(
        self,
        engine: Engine,
        storage: Storage,
        settings: NodeSettings,
        peer_listener: socket.socket,
        publisher: "RedisPublisher | None" = None,
        replica: Replica | None = None,
        lockstep: Lockstep | None = None,  # with the other replicas
        pacer: Pacer | None = None,
    ) -> None:
        self.engine, self.settings, self.publisher = engine, settings, publisher
        self.replica = replica or Replica(engine, {})
        self._loop, self._peer_listener = asyncio.get_running_loop(), peer_listener
        boot_id, fingerprint = settings.boot_id, engine.fingerprint.digest()
        address = Address(local_host(peer_listener), peer_listener.getsockname()[1], boot_id)
        self.block_bytes, self.transports = storage.block_bytes, storage.transports
        self._memory = storage.memory

        identity: dict[str, Any] = {"boot_id": boot_id, "fingerprint": fingerprint}
        self.client = FetchClient(
            self.transports,
            **identity,
            secret=settings.secret,
            tls=settings.tls,
            on_change=self._wake,
        )
        self.core = NodeCore(
            address,
            engine.limits,
            FetchSettings(max_pull_blocks=max(_MAX_PULL_BYTES // self.block_bytes, 1)),
            self.client,
            self._assumed_rates(),
            vocab_size=engine.config.vocab_size,
            max_queued=settings.max_queued,
            tier_blocks=storage.tier_blocks,
            disk_blocks=storage.disk_blocks,
            adapters=engine.adapters.values(),
            pacer=pacer,
        )
        self.client.receiver = self.core.receiver
        self.server = FetchServer(
            self.core.holder, self.core.store, self.transports, **identity, on_change=self._wake
        )
        self._blocks_a_save = max(_MAX_SAVE_BYTES // self.block_bytes, 1)
        self.disk: DiskKeeper | None = None
        if (disk := self.core.store.disk).num_blocks:
            disk.restore(storage.on_disk)
            log.info("%s has %d blocks from before", settings.disk_folder, disk.num_cached)
            self.disk = DiskKeeper(disk, self._memory, self._blocks_a_save)
            self.server.on_failed_write = self.disk.suspect
        self.adapters: AdapterLoader | None = None
        if (folder := settings.adapter_folder) and engine.lora:
            ranks = self.replica.adapter_loaders
            self.adapters = AdapterLoader(self.core, folder, ranks, self._wake)
        self.info = NodeInfo(
            boot_id=boot_id,
            role=settings.role,
            peer_port=address.port,
            fingerprint=engine.fingerprint,
            num_blocks=engine.limits.num_blocks,
            context_tokens=engine.limits.context_tokens,
            max_num_seqs=engine.limits.max_num_seqs,
            max_queued=settings.max_queued,
            kernels=engine.kernels,
            tier=engine.tier,
            adapters=engine.adapters,
            transports=[transport.name for transport in self.transports],
            features=[
                *FEATURES,
                *[LORA_DIR] * bool(self.adapters),
                *[IMAGES] * bool(engine.vision),
            ],
            tower=engine.limits.tower,
            groups=engine.limits.groups,
            tls=settings.tls is not None,
            card=settings.card,
            replicas=engine.node.data,
            replica=self.replica.index,
        )

        self._links = RouterLinks(self.core, self._handle)
        self._images: ImageDesk | None = None
        if engine.vision:
            self._images = ImageDesk(self.core, engine.vision, self._links.ask, self._wake)
            self._links.on_image = self._images.take
        alone = partial(
            StepLoop, self.replica.executor, overlap=engine.overlap, stages=engine.limits.stages
        )
        loop = lockstep.join if lockstep else alone
        self._steps = loop(
            lambda: self.core.plan(self._loop.time()),
            lambda result: self.core.complete(
                result.sampled, result.seconds, self._loop.time(), result.draft_seconds
            ),
            lambda: self._loop.call_soon_threadsafe(self._step_done),
        )
        self._progress_at = self._loop.time()
        self._woken, self._pool_changed = asyncio.Event(), asyncio.Event()

    async def run(self, *others: "Node") -> None:
        """Serve until cancelled, with the other replicas at the same port.

        Raises if a step fails or hangs: the process must then exit.
        """
        nodes = {each.info.boot_id: each for each in (self, *others)}
        context = self.settings.tls.listening if self.settings.tls else None
        server = await asyncio.start_server(
            partial(self._greet, nodes), sock=self._peer_listener, limit=2**20, ssl=context
        )
        try:
            async with asyncio.TaskGroup() as tasks:
                for node in nodes.values():
                    node._start(tasks)
        finally:
            server.close()

    async def drain(self) -> None:
        """Take no more work, and return once routers have moved the rest or it has finished."""
        self.core.leaving = True
        self._wake()
        deadline = self._loop.time() + self.settings.grace_s
        # Even an idle node waits for its word to go out, or its exit would look like a death.
        quiet_at = self._loop.time() + _FAREWELL_S
        while (now := self._loop.time()) < deadline:
            if not self.core.idle:
                quiet_at = now + _LINGER_S
            elif now >= quiet_at:
                if self.disk:
                    await self.disk.flush(min(_FLUSH_S, deadline - now))
                return
            await asyncio.sleep(0.02)
        log.warning("the grace period is over, with work left")

    def _start(self, tasks: asyncio.TaskGroup) -> None:
        tasks.create_task(self._run_steps())
        tasks.create_task(self._keep_time())
        if self.core.store.tier.num_blocks:
            tasks.create_task(self._save_to_tier())
        if self.disk:
            tasks.create_task(self.disk.run())
        if self.adapters:
            tasks.create_task(self.adapters.run())
        if self.publisher:
            journal, fingerprint = Journal(self.core.store), self.info.fingerprint.digest()
            tasks.create_task(self.publisher.run(journal, fingerprint, self.info.boot_id))

    def _handle(self, message: ToNode) -> None:
        self.core.handle(message, self._loop.time())
        if isinstance(message, Generate) and (grammar := message.request.sampling.grammar):
            self._compile(message.key, grammar)
        self._wake()

    def _compile(self, key: str, grammar: str) -> None:
        if key in self.core.decode.compiling:  # else it was refused
            ready = partial(self._loop.call_soon_threadsafe, self._grammar_is_ready, key)
            self.replica.prepare_grammar(grammar, ready)

    def _grammar_is_ready(self, key: str) -> None:
        self.core.decode.grammar_is_ready(key, self._loop.time())
        self._wake()

    def _wake(self) -> None:
        self._woken.set()

    def _step_done(self) -> None:
        self._progress_at = self._loop.time()
        self._wake()

    async def _run_steps(self) -> None:
        while True:
            await self._woken.wait()
            self._woken.clear()
            if not self._steps.busy:
                self._progress_at = self._loop.time()
            self._steps.advance()
            if self.adapters:
                self.adapters.take_orders()
            if self._images:
                self._images.update()
            self._links.report()
            self._pool_changed.set()
            if self.disk:
                self.disk.wake()
            if self.publisher:
                self.publisher.notify()

    async def _keep_time(self) -> None:
        stalled_s = 0.0
        while True:
            before = self._progress_at
            await asyncio.sleep(_TICK_S)
            # Counted in ticks, so that time spent suspended is not taken for a hung step.
            stalled_s = (
                stalled_s + _TICK_S if self._steps.busy and before == self._progress_at else 0
            )
            if stalled_s > self.settings.step_timeout_s:
                raise TimeoutError(f"a step has run for over {self.settings.step_timeout_s:g} s")
            self.core.tick(self._loop.time())
            self._links.report(heartbeat=True)
            self._wake()

    async def _save_to_tier(self) -> None:
        tier = self.core.store.tier
        while True:
            await self._pool_changed.wait()
            self._pool_changed.clear()
            while saves := tier.begin_saves(self._blocks_a_save):
                await self._memory.copy([s.source for s in saves], [s.target for s in saves])
                tier.end_saves(saves)

    async def _greet(
        self, nodes: dict[str, "Node"], reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        connection = Connection(reader, writer)
        try:
            meant = nodes[await connection.accept(self.info.boot_id, self.settings.secret, nodes)]
            async with asyncio.timeout(HANDSHAKE_TIMEOUT_S):
                first = await connection.receive(Watch | Want | Settle | WantBundle)
            match first:
                case Watch():
                    await meant._links.serve(connection, first)
                case Want():
                    await meant.server.serve(connection, first)
                case Settle():
                    await meant.server.settle(connection, first)
                case WantBundle():
                    await teach(connection, self.settings.pack, self.settings.secret)
        except ProtocolError as error:
            log.warning("closed a connection from %s: %s", connection.peer_host, error)
        except OSError:
            pass  # hanging up is how every peer says that it has finished
        finally:
            connection.close()

    def _assumed_rates(self) -> Rates:
        tokens_per_s, step_s = self.engine.warm_rates
        limits = self.engine.limits
        token_bytes = self.block_bytes * pages_a_block(limits.groups) / limits.block_size
        return Rates(tokens_per_s, _ASSUMED_LINK_BYTES_PER_S / token_bytes, step_s)
