"""Whether two processes serve the same thing."""

from hashlib import sha256
from pathlib import Path

import msgspec

from ..protocol.cluster import Fingerprint
from .checkpoint import Checkpoint
from .config import DType
from .general import GeneralConfig
from .quantization import Rounding

_ROUNDING_VERSION = 1  # a release that rounds to other values must not share KV with this one


def fingerprint(
    checkpoint: Checkpoint,
    weights_digest: str,
    dtype: DType,
    block_size: int,
    kv_layout: str,
    rounding: Rounding | None = None,
) -> Fingerprint:
    return Fingerprint(
        config=config_digest(checkpoint),
        tokenizer=tokenizer_digest(checkpoint.tokenizer_folder),
        weights=weights_digest[:16] + _weights_note(checkpoint, rounding),
        dtype=dtype,
        block_size=block_size,
        kv_layout=kv_layout,
    )


def _weights_note(checkpoint: Checkpoint, rounding: Rounding | None) -> str:
    """The same tensors have other values under another format's config."""
    stored = checkpoint.quantization
    read = f" {stored.method} {stored.digest[:8]}" if stored else ""
    return read + (f" as {rounding} v{_ROUNDING_VERSION}" if rounding else "")


def config_digest(checkpoint: Checkpoint) -> str:
    if isinstance(checkpoint.config, GeneralConfig):
        return checkpoint.config.digest[:16]
    return sha256(msgspec.json.encode(checkpoint.config)).hexdigest()[:16]


def tokenizer_digest(folder: Path) -> str:
    """Blind to white space and byte-order marks, which an editor or git may have changed."""
    digest = sha256()
    for name in ("tokenizer.json", "tokenizer.model", "vocab.json"):
        if (path := folder / name).exists():
            digest.update(
                path.read_bytes().removeprefix(b"\xef\xbb\xbf").translate(None, b" \t\r\n")
            )
            break
    return digest.hexdigest()[:16]
