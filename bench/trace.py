"""Requests over time, as lengths and block ids: read from Mooncake's format, or generated."""

import random
from collections import OrderedDict
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from ..common.errors import StartupError
from .files import read_text

# The format does not state its block size. Mooncake's own comes first.
_BLOCK_SIZES = 512, *(2**power for power in range(14))
_MAX_TOKENS = 2**24


class Arrival(Struct, frozen=True):
    at_s: float  # since the first
    prompt_tokens: int
    output_tokens: int
    blocks: list[int]  # an id for each, from 1; equal ids mean an equal prefix


@dataclass(frozen=True)
class Trace:
    name: str
    block_size: int
    arrivals: list[Arrival]  # in order of time

    def faster(self, speed: float) -> "Trace":
        arrivals = [msgspec.structs.replace(a, at_s=a.at_s / speed) for a in self.arrivals]
        return Trace(self.name, self.block_size, arrivals)

    def first(self, requests: int | None) -> "Trace":
        return Trace(self.name, self.block_size, self.arrivals[:requests])

    def pooled_reuse(self, cache_tokens: int) -> float:
        """The share of prompt tokens that one LRU cache of full prompt blocks would find."""
        cache: OrderedDict[int, None] = OrderedDict()
        found = 0
        for arrival in self.arrivals:
            blocks = arrival.blocks[: arrival.prompt_tokens // self.block_size]
            found += next((i for i, block in enumerate(blocks) if block not in cache), len(blocks))
            for block in reversed(blocks):
                cache[block] = None
                cache.move_to_end(block)
            while len(cache) > cache_tokens // self.block_size:
                cache.popitem(last=False)
        return found * self.block_size / sum(a.prompt_tokens for a in self.arrivals)


class _Line(Struct):
    timestamp: Annotated[float, Meta(ge=0, le=1e16)]  # in milliseconds
    input_length: Annotated[int, Meta(ge=1, le=_MAX_TOKENS)]
    output_length: Annotated[int, Meta(ge=0, le=_MAX_TOKENS)]
    hash_ids: list[int | str]

    def fits(self, block_size: int, *, exactly: bool) -> bool:
        """Some writers leave out the id of a last block that is not full."""
        full, rest = divmod(self.input_length, block_size)
        return len(self.hash_ids) == full + (rest > 0) or (
            not exactly and len(self.hash_ids) == full
        )


def read_trace(path: Path, block_size: int | None = None) -> Trace:
    lines: dict[int, _Line] = {}
    decoder = msgspec.json.Decoder(_Line, strict=False)
    for number, text in enumerate(read_text(path).split("\n"), 1):
        try:
            if text := text.strip().lstrip("\ufeff"):  # joined files have a mark each
                lines[number] = decoder.decode(text)
        except msgspec.DecodeError as error:
            raise StartupError(
                f"{path}, line {number}: {error}. Each line of a trace is a JSON object with "
                "timestamp, input_length, output_length and hash_ids"
            ) from None
    if not lines:
        raise StartupError(f"{path} holds no requests")
    size = _block_size(path, lines, (block_size,) if block_size else _BLOCK_SIZES)

    ordered = sorted(lines.items(), key=lambda item: item[1].timestamp)
    ids: dict[tuple[int, str], int] = {}
    arrivals = []
    for number, line in ordered:
        blocks, names = [0], [*map(str, line.hash_ids), f"the rest of line {number}"]
        for name in names[: -(-line.input_length // size)]:
            blocks.append(ids.setdefault((blocks[-1], name), len(ids) + 1))
        at_s = (line.timestamp - ordered[0][1].timestamp) / 1000
        arrivals.append(Arrival(at_s, line.input_length, max(line.output_length, 1), blocks[1:]))
    return Trace(path.name, size, arrivals)


def _block_size(path: Path, lines: dict[int, _Line], sizes: tuple[int, ...]) -> int:
    for exactly in (True, False):
        for size in sizes:
            if all(line.fits(size, exactly=exactly) for line in lines.values()):
                return size
    size = max(sizes, key=lambda s: sum(line.fits(s, exactly=False) for line in lines.values()))
    number, line = next(item for item in lines.items() if not item[1].fits(size, exactly=False))
    raise StartupError(
        f"{path}, line {number}: {len(line.hash_ids)} hash_ids do not cover {line.input_length} "
        f"tokens in blocks of {size}. If the trace has another block size, give --block-size"
    )


@dataclass(frozen=True)
class Chats:
    """Conversations that start at random. Each length and pause varies about its mean."""

    requests: int = 2000
    rate: float = 4.0  # requests a second
    prefixes: int = 4
    prefix_tokens: int = 2048
    prompt_tokens: int = 3000  # new in each turn
    output_tokens: int = 300
    turns: float = 3.0
    think_s: float = 30.0
    seed: int = 0


def generate_trace(chats: Chats, block_size: int) -> Trace:
    draw, ids = random.Random(chats.seed), count(1)

    def around(mean: int) -> int:
        return max(round(draw.gammavariate(2, mean / 2)), 1)

    systems = [
        [next(ids) for _ in range(chats.prefix_tokens // block_size)] for _ in range(chats.prefixes)
    ]
    arrivals: list[Arrival] = []
    start_s = 0.0
    # Twice as many as needed, so that the ones kept do not thin out towards the end.
    while len(arrivals) < 2 * chats.requests:
        at_s, tokens, blocks = start_s, chats.prefix_tokens, draw.choice(systems)
        while True:
            tokens, output = tokens + around(chats.prompt_tokens), around(chats.output_tokens)
            blocks = blocks + [next(ids) for _ in range(-(-tokens // block_size) - len(blocks))]
            arrivals.append(Arrival(at_s, tokens, output, blocks))
            if draw.random() < 1 / chats.turns:
                break
            blocks, tokens = blocks[: tokens // block_size], tokens + output
            at_s += chats.think_s * draw.uniform(0.5, 1.5)
        start_s += draw.expovariate(chats.rate / chats.turns)
    arrivals.sort(key=lambda arrival: arrival.at_s)
    return Trace(f"generated chats (seed {chats.seed})", block_size, arrivals[: chats.requests])
