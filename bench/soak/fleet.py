"""The processes of a soak, all on loopback, and the faults that they can be given."""

import asyncio
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx

from ..processes import free_port, samples


class Server:
    def __init__(self, name: str, command: list[str], logs: Path) -> None:
        self.name, self.port = name, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._command, self._logs = [*command, "--port", str(self.port)], logs
        self.start()

    def start(self) -> None:
        with (self._logs / f"{self.name}.log").open("a") as log:
            self.process = subprocess.Popen(self._command, stdout=log, stderr=log)

    async def restart(self, by: signal.Signals, down_s: float) -> None:
        self.process.send_signal(by)
        await asyncio.to_thread(self.process.wait)
        await asyncio.sleep(down_s)
        self.start()

    async def freeze(self, seconds: float) -> None:
        self.process.send_signal(signal.SIGSTOP)
        await asyncio.sleep(seconds)
        self.process.send_signal(signal.SIGCONT)

    async def metric(self, http: httpx.AsyncClient, name: str, **labels: str) -> float:
        return sum(samples((await http.get(f"{self.url}/metrics")).text, name, labels))


class Fleet:
    """Two routers, a prefill node, two decode nodes and Redis."""

    def __init__(self, model: str, node_flags: list[str], redis_server: str, logs: Path) -> None:
        redis_command = [redis_server, "--bind", "127.0.0.1", "--save", "", "--dir", str(logs)]
        self.redis = Server("redis", redis_command, logs)

        def start(name: str, command: str, *flags: str) -> Server:
            arguments = [command, model, f"--redis-url=redis://127.0.0.1:{self.redis.port}", *flags]
            return Server(name, [sys.executable, "-P", "-m", "batonkv.cli", *arguments], logs)

        roles = {"prefill": "prefill", "decode-1": "decode", "decode-2": "decode"}
        self.nodes = [start(name, role, *node_flags) for name, role in roles.items()]
        urls = [f"--node={node.url}" for node in self.nodes]
        self.routers = [
            start(f"router-{mode}", "router", f"--disaggregate={mode}", *urls)
            for mode in ("always", "auto")
        ]

    async def wait_whole(self, http: httpx.AsyncClient) -> None:
        """Until every router has every node. A process that has exited by itself is an error."""
        while True:
            for server in (*self.nodes, *self.routers):
                if server.process.poll() is not None:
                    raise RuntimeError(f"{server.name} exited with {server.process.returncode}")
            with suppress(httpx.HTTPError):
                views = [(await http.get(f"{r.url}/cluster")).json()["nodes"] for r in self.routers]
                if all(sum(not n["leaving"] for n in view) == len(self.nodes) for view in views):
                    return
            await asyncio.sleep(0.2)

    def close(self) -> None:
        for server in (self.redis, *self.nodes, *self.routers):
            server.process.kill()
            server.process.wait()
