"""A node's own folder in a cache directory that several may share."""

import errno
import fcntl
import logging
import os
from itertools import count
from pathlib import Path

from ...common.errors import StartupError

log = logging.getLogger(__name__)

_FULL_OR_DAMAGED = errno.ENOSPC, errno.EDQUOT, errno.EIO


def claim_folder(directory: Path, ranks: int) -> Path | None:
    """The first that no running node has. It is ours until this process exits."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        folder = next(filter(_claim, (directory / str(number) for number in count())))
        paths = [path for rank in range(ranks) for path in paths_of(folder, rank)]
        for path in paths:
            path.touch(0o600)  # KV gives its prompt away
        for path in set(folder.glob("v1-rank*")) - set(paths):  # of a node with more ranks
            path.unlink()
    except OSError as error:
        problem = f"--disk-cache-dir: {error.filename or directory}: {error.strerror}"
        if error.errno not in _FULL_OR_DAMAGED:
            raise StartupError(problem) from None
        log.warning("going on with no disk cache: %s", problem)
        return None
    return folder


def paths_of(folder: Path, rank: int) -> tuple[Path, Path]:
    return folder / f"v1-rank{rank}.index", folder / f"v1-rank{rank}.blocks"


def _claim(folder: Path) -> bool:
    folder.mkdir(0o700, exist_ok=True)
    lock = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(lock)
        return False
    return True
