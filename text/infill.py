"""Prompts that ask for the text between a prefix and a suffix."""

from dataclasses import dataclass

from .checked import bad_field
from .vocabulary import Vocabulary

_SPELLINGS = (  # what stands before the prefix, between it and the suffix, and after that
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),
)
# A chat model's end-of-sequence token is not the one that ended the files it was trained on.
_FILE_ENDS = ("<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<|file_sep|>", "<|file_separator|>")


@dataclass(frozen=True)
class Infill:
    markers: tuple[str, str, str]
    ends: list[int]

    @classmethod
    def of(cls, vocabulary: Vocabulary) -> "Infill":
        known = vocabulary.markers
        for markers in _SPELLINGS:
            if all(marker in known for marker in markers):
                return cls(markers, [known[end] for end in markers + _FILE_ENDS if end in known])
        raise bad_field("suffix", "this model has no fill-in-the-middle tokens")

    def prompt(self, prefix: str, suffix: str) -> str:
        before, between, after = self.markers
        return f"{before}{prefix}{between}{suffix}{after}"
