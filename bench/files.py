"""Users' files, in whichever encoding their editor or shell chose."""

import gzip
import json
import zlib
from pathlib import Path

from ..common.errors import StartupError

_GZIP_MAGIC = b"\x1f\x8b"


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        if data.startswith(_GZIP_MAGIC):
            data = gzip.decompress(data)
        # Only labels can hold other than ASCII, so a legacy code page loses nothing that counts.
        text = data.decode(json.detect_encoding(data), errors="replace")
    except (OSError, EOFError, zlib.error) as error:
        raise StartupError(
            f"cannot read {path}: {getattr(error, 'strerror', None) or error}"
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
