"""`LLM`'s other ranks: child processes that run its steps, and end when it lets go of them."""

import gc
import os
import socket
import subprocess
import sys
import traceback
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection

import msgspec
import torch.distributed as distributed

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.opening import ModelSettings, pinned
from ..checkpoint.parallelism import Parallelism
from ..common.errors import StartupError
from ..common.sockets import LOOPBACK, listen
from ..protocol.ranks import LoadAdapter
from ..scheduling.step import StepResult
from .engine import Engine, load_engine
from .execution.changes import StepReader
from .execution.executor import Executor, RankExecutor
from .execution.ranks import join_ranks, rank_settings
from .opening import open_for_engine
from .settings import EngineSettings


class _Start(msgspec.Struct):
    folder: str
    source: ModelSettings
    settings: EngineSettings
    rank: int
    size: int
    port: int


class _Run(msgspec.Struct, tag="Run"):
    changes: bytes


class LocalRanks:
    """A child answers each message but a step, with what went wrong or with nothing."""

    def __init__(self, size: int) -> None:
        if type(size) is not int or size < 1:
            raise StartupError(f"tensor_parallel_size: {size!r} is not a positive whole number")
        self._size, self._joined = size, False
        self._children: list[tuple[subprocess.Popen[bytes], Connection]] = []
        # On a thread, so that Ctrl-C cannot leave an answer to be taken for the next one's.
        self._listener = ThreadPoolExecutor(1, "ranks")

    def load(self, checkpoint: Checkpoint, source: ModelSettings, wanted: EngineSettings) -> Engine:
        """The first rank's engine."""
        if self._size == 1:
            return load_engine(checkpoint, wanted)
        gc.collect()  # an `LLM` that is no longer in use then closes
        if distributed.is_initialized():
            raise StartupError(
                "tensor_parallel_size: this process is in a torch.distributed group already; "
                "close() the LLM that has it"
            )
        try:
            with listen(LOOPBACK, 0) as rendezvous:
                size, port = self._size, rendezvous.getsockname()[1]
                folder, source = str(checkpoint.folder), pinned(source, checkpoint)
                for rank in range(1, size):
                    self._start(_Start(folder, source, wanted, rank, size, port))
                self._hear()  # the rendezvous would wait for minutes for one that has died
                settings, self._joined = rank_settings(wanted, 0, node := Parallelism(size)), True
                shard = join_ranks(settings, 0, node, (LOOPBACK, port), rendezvous)
            try:
                engine = load_engine(checkpoint, settings, shard=shard)
            except RuntimeError:  # a collective has failed, and the rank that left may know why
                if any(link.poll(1) for _, link in self._children):
                    self._hear(only_ready=True)
                raise
            self._hear()
        except BaseException:
            self.close()
            raise
        return engine

    def executor(self, engine: Engine) -> Executor:
        if self._size == 1:
            return engine.runner
        return RankExecutor(engine.runner, [lambda changes: self._send(_Run(changes))])

    def load_adapter(self, call: LoadAdapter) -> None:
        if self._children:
            self._send(call)
            self._listener.submit(self._hear).result()

    def close(self) -> None:
        for process, _ in self._children:
            process.kill()
        if self._joined and distributed.is_initialized():
            distributed.destroy_process_group()
        for process, link in self._children:
            process.wait()
            link.close()
        self._children, self._joined = [], False

    def _start(self, start: _Start) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C ends a batch, and not the engine
            )
        self._children.append((process, link := Connection(ours.detach())))
        link.send_bytes(msgspec.msgpack.encode(start))

    def _send(self, message: _Run | LoadAdapter) -> None:
        if not self._children:
            raise RuntimeError("this LLM has been closed")
        data = msgspec.msgpack.encode(message)
        for _, link in self._children:
            link.send_bytes(data)

    def _hear(self, only_ready: bool = False) -> None:
        problems = []
        for rank, (_, link) in enumerate(self._children, 1):
            try:
                problem = link.recv_bytes().decode() if not only_ready or link.poll() else ""
            except (EOFError, OSError):
                problem = "it has exited"
            problems += [f"rank {rank}: {problem}"] * bool(problem)
        if problems:
            raise StartupError(problems[0])


def _follow(link: Connection) -> None:
    def answer(problem: object = "") -> None:
        link.send_bytes(str(problem).encode(errors="replace"))

    start = msgspec.msgpack.decode(link.recv_bytes(), type=_Start)
    node, steps = Parallelism(start.size), StepReader(samples=False)
    try:
        checkpoint = open_for_engine(start.folder, start.source, start.settings, node)
        answer()
        settings = rank_settings(start.settings, start.rank, node)
        shard = join_ranks(settings, start.rank, node, (LOOPBACK, start.port), None)
        engine = load_engine(checkpoint, settings, shard=shard)
    except StartupError as error:
        return answer(error)
    answer()
    decoder = msgspec.msgpack.Decoder(_Run | LoadAdapter)
    while True:
        if isinstance(message := decoder.decode(link.recv_bytes()), _Run):
            engine.runner.launch(steps.read(message.changes)).add_done_callback(_exit_if_failed)
        elif engine.lora:
            failure = engine.lora.load(message).exception()
            answer(repr(failure) if failure else "")


def _exit_if_failed(step: Future[StepResult]) -> None:
    """The first rank then fails in its next collective, rather than waiting in it."""
    if error := step.exception():
        traceback.print_exception(error)
        os._exit(1)


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        _follow(Connection(int(sys.argv[1])))
    os._exit(0)  # a step may still be in a collective
