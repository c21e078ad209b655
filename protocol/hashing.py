"""Names for KV blocks. A name covers the block's tokens and every token before them."""

import struct
from collections.abc import Sequence
from hashlib import sha256

from .images import Image

BlockHash = bytes


def root_hash(cache_salt: str = "", adapter: str = "") -> BlockHash:
    """The parent of a prompt's first block. Prompts with other salts or adapters share nothing."""
    tags = f"batonkv/1 adapter:{adapter} salt:" if adapter else "batonkv/1 salt:"
    return sha256(tags.encode() + cache_salt.encode(errors="surrogatepass")).digest()


def block_hash(parent: BlockHash, tokens: Sequence[int]) -> BlockHash:
    return sha256(parent + struct.pack(f"<{len(tokens)}I", *tokens)).digest()


def chain_hashes(
    parent: BlockHash,
    tokens: Sequence[int],
    block_size: int,
    images: Sequence[Image] = (),
    first: int = 0,
) -> list[BlockHash]:
    """The names of the full blocks of `tokens`, which follow the block named `parent`.

    `first` is their place in the prompt, which its `images` go by.
    """
    hashes = []
    begun = {(image.start - first) // block_size * block_size for image in images}
    for start in range(0, len(tokens) - block_size + 1, block_size):
        if start in begun:
            parent = _with_images(parent, images, first + start, block_size)
        parent = block_hash(parent, tokens[start : start + block_size])
        hashes.append(parent)
    return hashes


def prefix_names(
    parent: BlockHash,
    tokens: Sequence[int],
    block_size: int,
    images: Sequence[Image] = (),
    first: int = 0,
) -> list[BlockHash]:
    """A name for every block of `tokens`. A partly filled one's can never name a full block."""
    names = chain_hashes(parent, tokens, block_size, images, first)
    if rest := tokens[(full := len(names) * block_size) :]:
        parent = _with_images(names[-1] if names else parent, images, first + full, len(rest))
        names.append(block_hash(b"partial:" + parent, rest))
    return names


def _with_images(parent: BlockHash, images: Sequence[Image], start: int, count: int) -> BlockHash:
    """All images of one size have the same tokens, so each enters the block that it begins in."""
    for image in images:
        if start <= image.start < start + count:
            parent = sha256(b"image:%b%b%d" % (parent, image.digest, image.start)).digest()
    return parent
