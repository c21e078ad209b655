"""Processes that are forked from one that has done their imports, which take most of a start.

The parent has run nothing else, so a child has its own ids, sockets, threads and exit status.
"""

import functools
import gc
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time

# A child could not use a GPU that its parent has looked at.
_CAN_FORK = sys.platform == "linux" and os.environ.get("CUDA_VISIBLE_DEVICES") == ""


def start_python(code, arguments, env, log, imports=None):
    """`python -c`, with its output in `log`. `imports` is code that may run before `env` is set."""
    if imports and _CAN_FORK:
        return _Fork(imports, code, arguments, env, log)
    with open(log, "a") as output:
        command = [sys.executable, "-P", "-c", code, *arguments]
        return subprocess.Popen(command, env=env, stdout=output, stderr=output)


class _Fork:
    """What tests use of `subprocess.Popen`."""

    def __init__(self, imports, code, arguments, env, log):
        self._parent, self.returncode = _parent(imports), None
        self.pid = self._parent.ask([code, arguments, env, os.getcwd(), str(log)])
        self._polling = threading.Lock()

    def poll(self):
        with self._polling:
            if self.returncode is None:
                self.returncode = self._parent.ask(self.pid)
        return self.returncode

    def wait(self, timeout=float("inf")):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(str(self.pid), timeout)
            time.sleep(0.02)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:  # until it is waited for, no other process gets its id
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


class _Parent:
    def __init__(self, imports):
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", __file__, imports], stdin=theirs
            )
            self._link, self._lock = ours.makefile("rw"), threading.Lock()

    def ask(self, question):
        with self._lock:
            print(json.dumps(question), file=self._link, flush=True)
            return json.loads(self._link.readline())


_parent = functools.cache(_Parent)


def _fork_on_request():
    """Returns only in a child, with what it is to run."""
    for line in sys.stdin:
        if isinstance(asked := json.loads(line), int):
            ended, status = os.waitpid(asked, os.WNOHANG)
            answer = os.waitstatus_to_exitcode(status) if ended else None
        elif not (answer := os.fork()):
            return asked
        os.write(0, f"{json.dumps(answer)}\n".encode())
    os._exit(0)


def _become(code, arguments, env, folder, log):
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    sys.argv[1:] = arguments
    gc.enable()
    exec(code, {"__name__": "__main__"})


if __name__ == "__main__":
    gc.disable()
    exec(sys.argv[1], {})
    gc.freeze()
    assert threading.active_count() == 1, "a thread would not survive a fork"
    _become(*_fork_on_request())
