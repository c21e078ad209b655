"""Which transports a node has."""

import logging
import socket

from ..common.errors import StartupError
from ..common.tls import Tls
from .memory import KvMemory
from .settings import TransportChoice
from .tcp import TcpTransport
from .transport import LocalTransport, Transport

log = logging.getLogger(__name__)


def open_transports(
    choice: TransportChoice,
    memory: KvMemory,
    listener: socket.socket,
    boot_id: str,
    tls: Tls | None = None,
) -> list[Transport]:
    """The best first. TCP is always there, for peers without NIXL and for a full quarantine."""
    transports: list[Transport] = [LocalTransport(memory)]
    # Between host pools TCP is about as fast, has a checksum, and can be called off.
    if choice == "nixl" or (choice == "auto" and memory.pool.is_cuda and not tls):
        if tls:
            log.warning("--kv-transport nixl: KV that travels by NIXL is not encrypted")
        try:
            from .nixl import NixlTransport

            transports.append(NixlTransport(memory, boot_id))
        except Exception as error:  # not installed, or one of NIXL's own errors
            problem = f"NIXL is not usable ({error}); it comes with the extra batonkv[nixl]"
            if choice == "nixl":
                raise StartupError(f"--kv-transport nixl: {problem}") from None
            log.warning("KV will travel by TCP: %s", problem)
    return [*transports, TcpTransport(memory, listener, tls)]
