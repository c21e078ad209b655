"""A batch from start to end: list the lines, strike out those that have a result, send the rest."""

import asyncio
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path

from ...common.errors import StartupError
from ...common.sockets import allow_many_sockets
from .ledger import Ledger
from .lines import Line, read_lines
from .progress import Progress
from .results import Results, Tally
from .sender import Sender, Server, connect


def run_batch(
    source: Path, target: Path, server: Server, concurrency: int, retry_failed: bool
) -> Tally:
    allow_many_sockets()
    tally = Tally()
    try:
        if source.exists() and target.exists() and source.samefile(target):
            raise StartupError(f"{target} is the input file; name another for the results")
        with closing(Ledger()) as ledger, ExitStack() as files:
            for line in read_lines(source, ledger):
                ledger.add(line.id)
                tally.total += 1
            results = Results(target, files, tally)
            results.resume(ledger, retry_failed)
            with closing(Progress(tally)) as progress:
                if tally.done < tally.total:
                    left = (x for x in read_lines(source, ledger) if not ledger.is_done(x.id))
                    asyncio.run(_send(left, results, server, concurrency, progress))
                results.sync()
    except OSError as error:
        raise StartupError(f"cannot write {target}: {error.strerror or error}") from None
    except sqlite3.OperationalError as error:
        raise StartupError(f"cannot keep a list of the lines in TMPDIR: {error}") from None
    return tally


async def _send(
    lines: Iterator[Line], results: Results, server: Server, concurrency: int, progress: Progress
) -> None:
    async def work(sender: Sender) -> None:
        for line in lines:
            results.add(await sender.result_of(line))
            await asyncio.sleep(0)  # a bad line waits for nothing, and Ctrl-C must get its turn

    try:
        async with connect(server, progress.waiting) as sender, asyncio.TaskGroup() as tasks:
            following = tasks.create_task(progress.follow())
            await asyncio.wait([tasks.create_task(work(sender)) for _ in range(concurrency)])
            following.cancel()
    except ExceptionGroup as group:  # the workers fail alike
        raise group.exceptions[0] from None
