"""One process under the launcher, or under a node's first rank."""

import asyncio
import os
import socket
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress


class Child:
    """The launcher keeps its port open, so that it comes back at the same address."""

    def __init__(
        self,
        name: str,
        arguments: list[str],
        environment: Mapping[str, str],
        listener: socket.socket,
        also: Sequence[socket.socket] = (),  # more for it to inherit
        log_fd: int | None = None,  # in place of our standard error
    ) -> None:
        self.name, self.listener, self._log_fd = name, listener, log_fd
        self._arguments, self._environment, self._also = arguments, environment, also
        self._process: asyncio.subprocess.Process | None = None

    async def run(self) -> tuple[int, str]:
        """Until it exits. Returns its status, and what kept it from starting, if anything."""
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                self._process = await asyncio.create_subprocess_exec(
                    # -P: a folder in the working directory must not shadow an installed package.
                    *(sys.executable, "-P", "-m", "batonkv.cli", self._arguments[0]),
                    *(f"--listen-fd={self.listener.fileno()}", f"--lifeline-fd={theirs.fileno()}"),
                    *self._arguments[1:],
                    env=self._environment,
                    stdin=asyncio.subprocess.DEVNULL,
                    stderr=self._log_fd,
                    pass_fds=[each.fileno() for each in (self.listener, theirs, *self._also)],
                    start_new_session=True,  # Ctrl-C reaches the launcher, which stops us in order
                )
            status = await self._process.wait()
            try:
                return status, ours.recv(65536, socket.MSG_DONTWAIT).decode(errors="replace")
            except OSError:
                return status, ""

    def signal(self, number: int) -> None:
        if self._process and self._process.returncode is None:
            with suppress(ProcessLookupError):
                # `send_signal` would reap one that has just exited, and asyncio would log that.
                os.kill(self._process.pid, number)

    async def wait(self) -> None:
        if self._process:
            await self._process.wait()
