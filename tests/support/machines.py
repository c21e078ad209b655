"""A node whose machines are processes here, each with a loopback address of its own."""

from contextlib import ExitStack, contextmanager, suppress

import psutil

from support.devices import ON_GPU
from support.fleet import eventually, free_port, node


def machine(role, model, rank, count, master_port, *flags, **options):
    host = f"127.0.0.{rank + 1}"
    place = f"--nnodes={count}", f"--node-rank={rank}", f"--master-port={master_port}"
    gpu = [f"--device=cuda:{rank}"] * (ON_GPU and count > 1)  # or all would take the first
    process = node(role, model, *flags, *place, *gpu, f"--host={host}", **options)
    process.url = f"http://{host}:{process.port}"
    return process


@contextmanager
def machines(role, model, count, *flags, **options):
    """The leader and then its workers, which start first. None is ready yet."""
    port = free_port()
    with ExitStack() as stack:
        yield [
            stack.enter_context(machine(role, model, rank, count, port, *flags, **options))
            for rank in reversed(range(count))
        ][::-1]


def processes_of(group):
    return [p for each in group for p in (psutil.Process(each.process.pid), *each.children())]


def assert_all_end(processes):
    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    try:
        eventually(lambda: not any(map(is_alive, processes)))
    finally:
        for process in filter(is_alive, processes):
            process.kill()
