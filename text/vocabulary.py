"""The bytes that each token stands for."""

import functools
import json
import re
from collections.abc import Iterable
from typing import Any

import tokenizers

from ..common.errors import StartupError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_SENTENCEPIECE_STEPS = {"Replace", "ByteFallback", "Fuse", "Strip", "Metaspace"}


class Vocabulary:
    """Text is the bytes of its tokens joined, so a stream needs no look back to be exact."""

    def __init__(self, tokenizer: tokenizers.Tokenizer, *, exact: bool = True) -> None:
        """A model that writes no text needs no `exact` one, and may split words as BERT does."""
        steps = _decoder_steps(tokenizer)
        kinds = {step["type"] for step in steps}
        byte_level = kinds == {"ByteLevel"}
        by_words = not byte_level and not (kinds and kinds <= _SENTENCEPIECE_STEPS)
        if by_words and exact:
            raise StartupError(
                f"the tokenizer's decoder ({', '.join(sorted(kinds)) or 'none'}) is not supported; "
                "byte-level and SentencePiece tokenizers are"
            )
        added = tokenizer.get_added_tokens_decoder()
        byte_of_char = _byte_level_alphabet()

        def piece(token: int, name: str) -> bytes:
            if byte_level:
                literal = token in added
                return name.encode() if literal else name.translate(byte_of_char).encode("latin-1")
            if by_words:
                return f" {name}".removeprefix(" ##").encode()
            if "ByteFallback" in kinds and (byte := _BYTE_TOKEN.fullmatch(name)):
                return bytes.fromhex(byte[1])
            return name.replace("▁", " ").encode()

        ids: dict[str, int] = tokenizer.get_vocab()
        self.pieces = [b""] * (max(ids.values()) + 1)
        for name, token in ids.items():
            self.pieces[token] = piece(token, name)
        self.special_ids = frozenset(token for token, entry in added.items() if entry.special)
        # Tokens such as <tool_call> mark structure even where they are not declared special.
        self.markers: dict[str, int] = {
            entry.content: token
            for token, entry in added.items()
            if entry.special or entry.content[0] + entry.content[-1] in ("<>", "[]")
        }
        # SentencePiece puts a space before a text when it encodes, and takes it off again.
        self.pads_text = by_words or any(
            step.get("start") or step.get("prepend_scheme", "never") != "never" for step in steps
        )

    def piece(self, token: int) -> bytes:
        """A model's vocabulary may be padded past its tokenizer's; those tokens are empty."""
        return self.pieces[token] if token < len(self.pieces) else b""

    def split(self, text: str) -> list[str]:
        """Its markers, and the texts between them."""
        return list(filter(None, self._any_marker.split(text)))

    def tokens_in(self, texts: Iterable[str]) -> set[int]:
        """Those of the markers that the texts hold."""
        return {self.markers[each] for text in texts for each in self._any_marker.findall(text)}

    @functools.cached_property
    def _any_marker(self) -> re.Pattern[str]:
        longest_first = sorted(self.markers, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def name(self, token: int) -> str:
        """A token as logprobs show it. Parts of a character keep distinct names."""
        piece = self.piece(token)
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def _decoder_steps(tokenizer: tokenizers.Tokenizer) -> list[dict[str, Any]]:
    if tokenizer.decoder is None:
        return []
    decoder = json.loads(tokenizer.decoder.__getstate__())
    return list(decoder.get("decoders", [decoder]))


def _byte_level_alphabet() -> dict[int, int]:
    """Byte-level BPE writes a visible byte as itself, and the others as U+0100 onwards."""
    invisible = [*range(33), *range(127, 161), 173]
    return {256 + offset: byte for offset, byte in enumerate(invisible)}
