"""An event loop in virtual time, whose processes can freeze or die, and their network."""

import asyncio
import contextvars
from collections import deque
from types import SimpleNamespace

current = contextvars.ContextVar("process", default=None)
_SKIPPED = SimpleNamespace(_cancelled=True)


class SimProcess:
    def __init__(self, host):
        self.host, self.dead, self.frozen = host, False, False
        self.tasks, self.held = [], []
        self.context = contextvars.copy_context()
        self.context.run(current.set, self)

    def start(self, work):
        return asyncio.get_running_loop().create_task(work, context=self.context.copy())

    def thaw(self):
        self.frozen = False
        asyncio.get_running_loop()._ready.extend(self.held)
        self.held = []

    def die(self):
        self.dead = True
        self.thaw()
        while self.tasks:
            self.tasks.pop().cancel()


class _Ready(deque):
    """The loop's queue of callbacks. A frozen process's wait until it thaws."""

    def popleft(self):
        handle = super().popleft()
        process = handle._context.get(current)
        if process and process.frozen:
            process.held.append(handle)
            return _SKIPPED
        return handle


class VirtualLoop(asyncio.BaseEventLoop):
    def __init__(self):
        super().__init__()
        self.now, self.errors = 1.0, []
        self._ready, self._selector = _Ready(), self
        self.set_task_factory(self._new_task)
        self.set_exception_handler(lambda _, report: self.errors.append(report.get("exception")))

    def time(self):
        return self.now

    def select(self, timeout):
        assert timeout is not None, "everything waits, and no timer is set"
        self.now += timeout

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass

    def _new_task(self, loop, work, context=None, **options):
        task = asyncio.Task(work, loop=loop, context=context)
        if process := (context.get(current) if context else current.get()):
            process.tasks.append(task)
            task.process = process
            task.add_done_callback(self._check, context=contextvars.Context())
            if process.dead:
                task.cancel()
        return task

    def end_every_process(self):
        while tasks := asyncio.all_tasks(self):
            for task in tasks:
                if process := getattr(task, "process", None):
                    self.call_soon(process.die, context=contextvars.Context())
                task.cancel()
            self.run_until_complete(asyncio.sleep(0))

    def _check(self, task):
        if not task.cancelled() and task.exception():
            self.errors.append(task.exception())


class _End:
    """One end of a TCP connection: what asyncio calls the writer, and its transport."""

    def __init__(self, network, owner):
        self.network, self.owner, self.transport = network, owner, self
        self.reader, self.closed, self.peer = asyncio.StreamReader(), False, None
        self._queue, self._due = deque(), 0.0

    def get_extra_info(self, _):
        return self.peer.owner.host, 0

    def get_write_buffer_size(self):
        return 0

    def is_closing(self):
        return self.closed

    def write(self, data):
        loop = asyncio.get_running_loop()
        self._queue.append(data)
        self._due = max(self._due, loop.time() + self.network.latency())
        loop.call_at(self._due, self._deliver, context=contextvars.Context())

    def _deliver(self):
        if data := self._queue.popleft():
            if not self.peer.closed:
                self.peer.reader.feed_data(data)
        else:
            self.peer.close()

    def close(self):
        if not self.closed:
            self.closed = True
            self.network.ends.remove(self)
            self.reader.feed_eof()
            self.write(b"")


class Network:
    """Stands in for asyncio's `open_connection` and `start_server`."""

    def __init__(self, random):
        self.random, self.ends, self.slow = random, [], False
        self.late_writes = self.damaged_writes = 0.0  # their shares
        self.write_delay_s = 0.0
        self.vanished = set()  # hosts whose addresses answer no new connection
        self._servers = {}

    def latency(self):
        spike = self.slow and self.random.random() < 0.2
        return self.random.uniform(0, 2.0 if spike else 0.004)

    async def start_server(self, greet, **_):
        self._servers[current.get().host] = current.get(), greet
        return SimpleNamespace(close=lambda: None)

    async def open_connection(self, host, port, **_):
        await asyncio.sleep(10**6 if host in self.vanished else self.latency())
        process, greet = self._servers.get(host, (None, None))
        if process is None or process.dead:
            raise ConnectionRefusedError
        ours, theirs = _End(self, current.get()), _End(self, process)
        ours.peer, theirs.peer = theirs, ours
        self.ends += ours, theirs
        process.start(greet(theirs.reader, theirs))
        return ours.reader, ours

    def reset(self, process):
        for end in [end for end in self.ends if end.owner is process]:
            end.close()
