"""An image in a prompt: what names it, and which of the prompt's tokens stand for it."""

from collections.abc import Iterable
from hashlib import sha256

from msgspec import Struct
from msgspec.structs import replace

IMAGES = "images"  # the feature of a node that has a vision tower


class Image(Struct, frozen=True, omit_defaults=True):
    digest: bytes
    # From and to, in the prompt. The tower's rows take these tokens' places, in order.
    runs: tuple[tuple[int, int], ...]
    grid: tuple[int, int] | None = None  # rows and columns, if rotary positions follow them
    file: bytes = b""  # in no order: a node asks for it, if it has to compute the image

    @property
    def start(self) -> int:
        return self.runs[0][0]

    @property
    def end(self) -> int:
        return self.runs[-1][1]

    @property
    def num_rows(self) -> int:
        return sum(end - start for start, end in self.runs)


def without_files(images: Iterable[Image]) -> tuple[Image, ...]:
    return tuple(replace(image, file=b"") for image in images)


def as_seen_by(tower: str, cache_salt: str, images: Iterable[Image]) -> tuple[Image, ...]:
    """With the digests that name their rows and their KV.

    A fingerprint does not cover the tower, and a salt must hide that an image has been seen.
    """
    scope = f"{tower} salt:{cache_salt}".encode(errors="surrogatepass")
    return tuple(Image(sha256(i.digest + scope).digest(), i.runs, i.grid) for i in images)
