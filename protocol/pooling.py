"""One text as an embedder or a classifier sees it: tokens in, a vector out."""

from collections.abc import Iterable, Iterator

from msgspec import Struct

FEATURE = "pooling"  # listed by the nodes that run such a model, which do nothing else
VECTOR_DTYPE = "<f4"  # numpy's name for how vectors travel


class Text(Struct, frozen=True, array_like=True):
    tokens: list[int]
    second: int = 0  # in a pair, where the tokens of the second type begin
    unpooled: int = 0  # leading tokens that are read, but left out of the vector


def in_batches(texts: Iterable[Text], most_tokens: int, most_texts: int) -> Iterator[list[Text]]:
    """In order. A text is never split, so one that is longer than `most_tokens` goes alone."""
    batch, tokens = list[Text](), 0
    for text in texts:
        if batch and (tokens + len(text.tokens) > most_tokens or len(batch) == most_texts):
            yield batch
            batch, tokens = [], 0
        batch.append(text)
        tokens += len(text.tokens)
    if batch:
        yield batch


def count_tokens(texts: Iterable[Text]) -> int:
    return sum(len(text.tokens) for text in texts)
