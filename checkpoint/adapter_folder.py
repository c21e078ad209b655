"""`--lora-dir`: each folder in it is an adapter of that name. Names come from clients."""

import os
import time
from pathlib import Path

from ..common.errors import StartupError
from .adapter import CONFIG_FILE, WEIGHT_FILES, Adapter

_LONGEST_CAUSE = 500
_SETTLED_NS = 2 * 10**9  # a file that changes twice within a tick of its clock looks unchanged


class AdapterFolder:
    """It reads the disk for every question, and may be asked from any thread."""

    def __init__(self, root: Path) -> None:
        self._root = Path(os.path.realpath(os.path.expanduser(root)))
        if not (os.path.isdir(self._root) and os.access(self._root, os.R_OK | os.X_OK)):
            raise StartupError(f"--lora-dir {root} does not exist or is not a readable folder")
        self._digests: dict[str, tuple[object, str]] = {}  # with the state of their files

    def names(self) -> list[str]:
        try:
            return sorted(filter(self.place, os.listdir(self._root)))
        except OSError:
            return []

    def place(self, name: str) -> Path | None:
        """The adapter's folder, unless there is none, or it or one of its files leads outside."""
        if name.startswith(".") or not name.isprintable() or os.path.basename(name) != name:
            return None
        folder = Path(os.path.realpath(self._root / name))
        files = [folder / file for file in (CONFIG_FILE, *WEIGHT_FILES)]
        present = [Path(os.path.realpath(file)) for file in files if os.path.lexists(file)]
        # Reading anything but a plain file could wait for ever.
        plain = all(file.is_relative_to(self._root) and os.path.isfile(file) for file in present)
        inside = self._root in folder.parents
        return folder if inside and plain and os.path.isfile(files[0]) else None

    def digest(self, name: str) -> str | None:
        """Of the files as they are now. Raises `StartupError` if they are no usable adapter."""
        if not (folder := self.place(name)):
            self._digests.pop(name, None)
            return None
        now, state = time.time_ns(), _state(folder)
        known_state, digest = self._digests.get(name, (None, ""))
        if state != known_state:
            digest = Adapter.open(folder).digest
            if all(now - changed > _SETTLED_NS for *_, changed in state):
                self._digests[name] = state, digest
        return digest

    def explain(self, name: str, error: Exception) -> str:
        """For a client, who need not know where the folder is."""
        cause = str(error).replace(f"{self._root}{os.sep}", "") or type(error).__name__
        return f"model: the adapter {name!r} cannot be served: {cause[:_LONGEST_CAUSE]}"


def _state(folder: Path) -> list[tuple[int, int, int]]:
    state = []
    for file in CONFIG_FILE, *WEIGHT_FILES:
        try:
            status = os.stat(folder / file)
        except OSError:
            continue
        state.append((status.st_ino, status.st_size, status.st_ctime_ns))
    return state
