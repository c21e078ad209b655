"""Runs a program in a network of its own, where one port of loopback leads to a test's server."""

import fcntl
import os
import socket
import struct
import subprocess
import sys
from contextlib import contextmanager

PORT = 8000
# With its own process ids too, so that whatever it starts ends with it.
_UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def can_isolate():
    try:
        return not subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode
    except OSError:
        return False


@contextmanager
def isolated(command, **options):
    """Yields the process, and the listening socket that it reaches at 127.0.0.1:`PORT`."""
    ours, theirs = socket.socketpair()
    inside = [*_UNSHARE, sys.executable, "-I", __file__, str(theirs.fileno()), *map(str, command)]
    with ours, subprocess.Popen(inside, pass_fds=[theirs.fileno()], **options) as process:
        theirs.close()
        try:
            _, (listener,), *_ = socket.recv_fds(ours, 1, 1)
            yield process, socket.socket(fileno=listener)
        finally:
            process.kill()


def _hand_over_listener(channel):
    with socket.socket() as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    with socket.socket(fileno=channel) as test, socket.create_server(("127.0.0.1", PORT)) as port:
        socket.send_fds(test, [b"."], [port.fileno()])


if __name__ == "__main__":
    _hand_over_listener(int(sys.argv[1]))
    os.execvp(sys.argv[2], sys.argv[2:])
