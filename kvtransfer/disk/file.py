"""One rank's share of the disk tier: a file of units, and an index that says what they are.

Nothing is synced. A record holds its unit's checksum, so what a crash leaves is right or a miss.
"""

import errno
import os
import struct
from dataclasses import dataclass
from pathlib import Path

from xxhash import xxh3_64_intdigest as checksum

from ...common.errors import StartupError
from ...protocol.ranks import Label
from .folder import paths_of

_FACTS = struct.Struct("<32sQQQ")  # name, depth, time of saving, the unit's checksum
_RECORD = struct.Struct(f"<{_FACTS.size}sQ")  # and their own checksum


@dataclass(frozen=True)
class Layout:
    folder: Path
    fingerprint: str
    rank: int
    ranks: int
    units: int
    unit_bytes: int

    @property
    def seed(self) -> int:
        """Of the records' checksums, so that those of any other model or split are void."""
        return checksum(f"{self.fingerprint}/{self.rank}/{self.ranks}/{self.unit_bytes}".encode())

    def records(self) -> dict[int, tuple[Label, int]]:
        """The label and checksum of each unit that has a sound record."""
        try:
            with paths_of(self.folder, self.rank)[0].open("rb") as index:
                data = index.read(self.units * _RECORD.size)
        except OSError:
            return {}
        found, seed, whole = {}, self.seed, len(data) - len(data) % _RECORD.size
        for unit, (facts, seal) in enumerate(_RECORD.iter_unpack(data[:whole])):
            if checksum(facts, seed) == seal:
                name, depth, saved_at, unit_checksum = _FACTS.unpack(facts)
                found[unit] = Label(name, depth, saved_at), unit_checksum
        return found


class DiskFile:
    """Its calls block. Reads are checked against memory, so a write that the disk lost is seen."""

    def __init__(self, layout: Layout) -> None:
        self._unit_bytes, self._seed = layout.unit_bytes, layout.seed
        self._checksums = {unit: value for unit, (_, value) in layout.records().items()}
        index, blocks = paths_of(layout.folder, layout.rank)
        self._index = _open(index, layout.units * _RECORD.size)
        self._blocks = _open(blocks, layout.units * layout.unit_bytes)

    def write(self, unit: int, data: memoryview) -> None:
        self._checksums[unit] = checksum(data)
        _write(self._blocks, data, unit * self._unit_bytes)

    def label(self, units: list[int], labels: list[Label]) -> None:
        """Only now will a later process find them."""
        for unit, label in zip(units, labels, strict=True):
            facts = _FACTS.pack(label.name, label.depth, label.saved_at, self._checksums[unit])
            record = _RECORD.pack(facts, checksum(facts, self._seed))
            _write(self._index, memoryview(record), unit * _RECORD.size)

    def read(self, units: list[int]) -> memoryview:
        size = self._unit_bytes
        data = memoryview(bytearray(len(units) * size))
        for place, unit in enumerate(units):
            piece = data[place * size : (place + 1) * size]
            os.preadv(self._blocks, [piece], unit * size)
            if checksum(piece) != self._checksums.get(unit):
                raise OSError(errno.EIO, "a block in the disk cache is damaged")
        return data


def _open(path: Path, most_bytes: int) -> int:
    try:
        file = os.open(path, os.O_RDWR)
        if os.fstat(file).st_size > most_bytes:
            os.ftruncate(file, most_bytes)
    except OSError as error:
        raise StartupError(f"--disk-cache-dir: {path}: {error.strerror}") from None
    return file


def _write(file: int, data: memoryview, offset: int) -> None:
    while data:  # as a disk fills, one write is cut short, and the next says why
        count = os.pwrite(file, data, offset)
        data, offset = data[count:], offset + count
