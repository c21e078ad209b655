"""The special tokens that a tokenizer puts around a text, or around a pair of them."""

from dataclasses import dataclass
from itertools import groupby

import tokenizers

from ..protocol.pooling import Text


@dataclass(frozen=True)
class Frame:
    """With it, a query is tokenised once for all its documents, and any length can be cut to."""

    gaps: tuple[list[int], ...] = ([], [])  # before the first text, and after each
    second_offset: int | None = None  # from the first text's end to the second type of token

    @classmethod
    def of(cls, tokenizer: tokenizers.Tokenizer, text: str, pair: str | None = None) -> "Frame":
        encoding = tokenizer.encode(text, pair)
        gaps: list[list[int]] = [[]]
        first_end = 0
        for owner, run in groupby(enumerate(encoding.sequence_ids), key=lambda each: each[1]):
            places = [place for place, _ in run]
            if owner is None:
                gaps[-1] = [encoding.ids[place] for place in places]
            else:
                gaps.append([])
                first_end = first_end or places[-1] + 1
        types = encoding.type_ids
        has_types = pair is not None and 1 in types
        return cls(tuple(gaps), types.index(1) - first_end if has_types else None)

    @property
    def size(self) -> int:
        return sum(map(len, self.gaps))

    @property
    def bare(self) -> "Frame":
        """Without its special tokens."""
        return Frame(tuple([] for _ in self.gaps), None if self.second_offset is None else 0)

    def cut(self, parts: list[list[int]], limit: int) -> list[list[int]]:
        """Of a pair, the longer loses its end first, as in the tokenizers library."""
        room = limit - self.size
        if len(parts) == 1:
            return [parts[0][:room]]
        first, second = parts
        shorter = min(len(first), len(second), room // 2)
        kept = shorter if len(first) <= len(second) else room - shorter
        return [first[:kept], second[: room - kept]]

    def around(self, parts: list[list[int]]) -> Text:
        tokens = list(self.gaps[0])
        for part, gap in zip(parts, self.gaps[1:], strict=True):
            tokens += part + gap
        if self.second_offset is None:
            return Text(tokens)
        return Text(tokens, second=len(self.gaps[0]) + len(parts[0]) + self.second_offset)
