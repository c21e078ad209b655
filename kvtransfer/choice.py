"""Which transports a node has."""

import logging
import os
import re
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
    host: str | None = None,
) -> list[Transport]:
    """The best first. TCP is always there, for peers without NIXL and for a full quarantine."""
    transports: list[Transport] = [LocalTransport(memory)]
    # Between host pools TCP is about as fast, has a checksum, and can be called off.
    if choice == "nixl" or (choice == "auto" and memory.pool.is_cuda and not tls):
        if tls:
            log.warning("--kv-transport nixl: KV that travels by NIXL is not encrypted")
        try:
            transports.append(_open_nixl(memory, boot_id))
        except StartupError as problem:
            if choice == "nixl":
                raise StartupError(f"--kv-transport nixl: {problem}") from None
            log.warning("KV will travel by TCP: %s", problem)
    return [*transports, TcpTransport(memory, listener, tls, host)]


def _open_nixl(memory: KvMemory, boot_id: str) -> Transport:
    if memory.pool.is_cuda:
        # RDMA fails on such memory, and between two GPUs UCX silently copies it through the host.
        if variable := _asks_for_expandable_segments():
            raise StartupError(f"NIXL cannot share a pool under expandable_segments in {variable}")
        # Else a dead peer's pool stays mapped here, and its replacement finds the GPU full.
        os.environ.setdefault("UCX_CUDA_IPC_CACHE", "n")
    try:
        from .nixl import NixlTransport

        return NixlTransport(memory, boot_id)
    except Exception as error:  # not installed, or one of NIXL's own errors
        raise StartupError(
            f"NIXL is not usable ({error}); it comes with the extra batonkv[nixl]"
        ) from None


def _asks_for_expandable_segments() -> str | None:
    """torch reads the first of these that is set, and an option's last value."""
    for variable in "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF":
        if (options := os.environ.get(variable)) is not None:
            values = re.findall(r"expandable_segments\s*:\s*(\w+)", options)
            return variable if values[-1:] == ["True"] else None
    return None
