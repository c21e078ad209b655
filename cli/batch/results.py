"""A batch's output, which is also all that a later run knows of this one."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import msgspec
from msgspec import Raw, Struct

from ...common.errors import StartupError
from .ledger import Ledger
from .lines import ID_PREFIX, Problem

_START = f'{{"id":"{ID_PREFIX}'.encode()


class Response(Struct):
    status_code: int
    request_id: str
    body: Raw


class Result(Struct):
    id: str
    custom_id: str | None
    response: Response | None
    error: Problem | None

    @property
    def failed(self) -> bool:
        return self.response is None or self.response.status_code != 200


@dataclass
class Tally:
    total: int = 0
    done: int = 0
    failed: int = 0  # of those that are done

    def count(self, result: Result) -> None:
        self.done += 1
        self.failed += result.failed


class Results:
    """Its files stay open and locked until `files` closes."""

    def __init__(self, path: Path, files: ExitStack, tally: Tally) -> None:
        self._path, self._files, self._tally = path, files, tally
        if path.exists() and not path.is_file():
            raise StartupError(f"{path} must be a regular file, since a later run reads it")
        self._file = self._open(path)

    def resume(self, ledger: Ledger, retry_failed: bool) -> None:
        """Mark in the ledger what is done. A file that is refused is not changed."""
        end, drops = 0, False

        def is_dropped(result: Result) -> bool:
            return result.failed and (retry_failed or ledger.is_done(result.id) is None)

        for result, _, end in self._read():  # noqa: B007
            if is_dropped(result):
                drops = True
            elif (done := ledger.is_done(result.id)) is None:
                raise StartupError(
                    f"{self._path} has a result for {result.custom_id!r:.200}, which the input "
                    "lacks or has changed: it belongs to another batch. Name a new output file"
                )
            elif not done:
                ledger.finish(result.id)
                self._tally.count(result)
        if drops:
            self._replace(line for result, line, _ in self._read() if not is_dropped(result))
        else:
            self._file.truncate(end)

    def add(self, result: Result) -> None:
        self._file.write(msgspec.json.encode(result) + b"\n")
        self._file.flush()
        self._tally.count(result)

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def _open(self, path: Path) -> BinaryIO:
        file = self._files.enter_context(path.open("a+b"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(f"another run is writing {self._path}") from None
        return file

    def _read(self) -> Iterator[tuple[Result, bytes, int]]:
        """Each whole line, with the offset of its end. A kill may have torn the last one."""
        self._file.seek(0)
        number = 0
        while start := self._file.readline(len(_START)):
            number += 1
            if not start.strip():
                continue
            try:
                if not _START.startswith(start.rstrip(b"\0")):  # a power cut can leave zeros
                    raise ValueError
                if not (line := start + self._file.readline()).endswith(b"\n"):
                    return
                yield msgspec.json.decode(line, type=Result), line, self._file.tell()
            except ValueError:
                raise StartupError(
                    f"line {number} of {self._path} is not a result of `batonkv batch`. "
                    "Name a new output file, or remove that line"
                ) from None

    def _replace(self, lines: Iterator[bytes]) -> None:
        """A kill leaves the old file or the new one."""
        path = self._path.resolve()
        new = self._open(draft := path.with_name(f".{path.name}.new"))
        new.truncate(0)
        shutil.copymode(path, draft)
        new.writelines(lines)
        new.flush()
        self._file = new
        self.sync()
        draft.replace(path)
