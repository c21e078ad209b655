"""Telling a copy of a checkpoint from a fine-tune of it, without torch and in a moment."""

from hashlib import sha256
from pathlib import Path

import msgspec

from ..common.errors import StartupError
from .files import weight_files

_SAMPLE_BYTES = 4096
_LONGEST_HEADER = 10**8  # as in safetensors


class _Stored(msgspec.Struct):
    data_offsets: tuple[int, int] = 0, 0  # the header's metadata has none


def sample_weights(folder: Path) -> str:
    """A digest of the middle of every tensor. Empty unless the folder has all its safetensors."""
    digest = sha256()
    try:
        for path in weight_files(folder):
            if path.suffix != ".safetensors":
                return ""
            with path.open("rb", buffering=0) as file:
                header = file.read(min(int.from_bytes(file.read(8), "little"), _LONGEST_HEADER))
                digest.update(header)
                for stored in msgspec.json.decode(header, type=dict[str, _Stored]).values():
                    start, end = stored.data_offsets
                    size = min(max(end - start, 0), _SAMPLE_BYTES)
                    file.seek(8 + len(header) + (start + end - size) // 2)
                    digest.update(file.read(size))
    except (StartupError, OSError, ValueError, OverflowError):
        return ""
    return digest.hexdigest()[:32]
