"""A node's own folder in a cache directory that several may share."""

import errno
import fcntl
import logging
import os
import time
from itertools import count
from pathlib import Path

from ...common.errors import StartupError

log = logging.getLogger(__name__)

_FULL_OR_DAMAGED = errno.ENOSPC, errno.EDQUOT, errno.EIO
_POLL_S = 0.2


def claim_folder(directory: Path, ranks: int, wait_s: float = 0.0) -> Path | None:
    """One that no running node has. It is ours until this process exits."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        numbered = (directory / str(number) for number in count())
        folder = _inherit(directory, wait_s) or next(filter(_claim, numbered))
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


def _inherit(directory: Path, wait_s: float) -> Path | None:
    """One that has blocks. A rollout starts a node while the one that it replaces is leaving."""
    indexes = sorted(directory.glob("[0-9]*/v1-rank0.index"), key=os.path.getmtime, reverse=True)
    warm = [index.parent for index in indexes if index.stat().st_size]
    for tries in range(int(wait_s / _POLL_S) if warm else 0):
        if folder := next(filter(_claim, warm), None):
            return folder
        if not tries:
            log.info("waiting up to %g s for a node to leave its folder in %s", wait_s, directory)
        time.sleep(_POLL_S)
    return next(filter(_claim, warm), None)


def _claim(folder: Path) -> bool:
    folder.mkdir(0o700, exist_ok=True)
    lock = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(lock)
        return False
    return True
