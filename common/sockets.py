"""Opening a port, or saying why not."""

import ipaddress
import resource
import socket
from contextlib import suppress

from .errors import StartupError

LOOPBACK = "127.0.0.1"


def listen(host: str, port: int) -> socket.socket:
    """Port 0 takes any free one."""
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", None) or error).split(" (while")[0]
        raise StartupError(f"cannot listen on {host} port {port}: {reason}") from None
    # Connections inherit this. Without it, a small write can wait 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setblocking(False)
    return listener


def allow_many_sockets() -> None:
    """systemd and containerd start a process with room for 1,024, which idle clients can fill."""
    with suppress(ValueError, OSError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def bound_address(listener: socket.socket) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    return ipaddress.ip_address(listener.getsockname()[0])


def interface_of(host: str) -> str:
    """The name of the network interface that has this address."""
    if ipaddress.ip_address(host).is_loopback:
        return next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), "lo")
    import psutil

    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address.partition("%")[0] == host for each in addresses):
            return str(name)
    raise StartupError(f"no network interface has the address {host}")


def http_url(host: str, port: int, scheme: str = "http") -> str:
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def local_host(listener: socket.socket) -> str:
    """An address at which this machine reaches `listener`."""
    address = bound_address(listener)
    if address.is_unspecified:
        return LOOPBACK if address.version == 4 else "::1"
    return str(address)
