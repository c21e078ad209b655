"""The processes of a soak, all on loopback, and the faults that they can be given."""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path
from random import Random

import httpx

from ...protocol.connection import SECRET_VARIABLE, Connection
from ...protocol.messages import Address, Assign, Report, Watch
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
    """Three routers, a prefill node, two decode nodes, and a Redis for each of its two uses."""

    def __init__(self, model: str, node_flags: list[str], redis_server: str, logs: Path) -> None:
        redis_command = [redis_server, "--bind", "127.0.0.1", "--save", "", "--dir", str(logs)]
        self.redis = Server("redis", redis_command, logs)
        self._store = Server("response-store", redis_command, logs)

        def start(name: str, command: str, *flags: str) -> Server:
            arguments = [command, model, f"--redis-url=redis://127.0.0.1:{self.redis.port}", *flags]
            return Server(name, [sys.executable, "-P", "-m", "batonkv.cli", *arguments], logs)

        roles = {"prefill": "prefill", "decode-1": "decode", "decode-2": "decode"}
        self._disk = logs / "disk"
        disk = f"--disk-cache-dir={self._disk}"
        self.nodes = [start(name, role, disk, *node_flags) for name, role in roles.items()]
        flags = [f"--node={node.url}" for node in self.nodes]
        flags += [f"--response-store=redis://127.0.0.1:{self._store.port}", "--response-expiry=300"]
        self.routers = [
            start(f"router-{mode}", "router", f"--disaggregate={mode}", *flags)
            for mode in ("always", "auto")
        ]
        self.routers.append(start("router-mortal", "router", *flags))

    async def change_a_role(self, http: httpx.AsyncClient, random: Random) -> None:
        """As a router with `--rebalance` would, but whatever the load."""
        while True:
            nodes = (await http.get(f"{self.routers[0].url}/cluster")).json()["nodes"]
            if settled := [node for node in nodes if not node["settling"]]:
                break
            await asyncio.sleep(0.2)
        node = random.choice(settled)
        order = Assign("decode" if node["role"] == "prefill" else "prefill")
        address = Address("127.0.0.1", node["peer_port"], node["boot_id"])
        secret = os.environ.get(SECRET_VARIABLE, "").strip()
        with closing(await Connection.open(address, secret)) as link:
            link.send(Watch(holdings=False))
            link.send(order)
            while (await link.receive(Report)).load.role != order.role:
                pass

    def damage_the_disk(self, random: Random) -> None:
        """Cut each file short, or write noise over parts of it."""
        for path in self._disk.glob("*/v1-*"):
            size = path.stat().st_size
            with path.open("r+b") as file:
                if random.random() < 0.25:
                    file.truncate(size // 2)
                    continue
                for place in random.sample(range(size), min(size, 50)):
                    file.seek(place)
                    file.write(random.randbytes(8))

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
        for server in (self.redis, self._store, *self.nodes, *self.routers):
            server.process.kill()
            server.process.wait()
