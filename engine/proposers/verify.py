"""Checking drafts: a token is drawn in each one's place, just as it would be without them."""

from itertools import count, islice

from msgspec.structs import replace

from ...scheduling.step import Chunk, Sampled, SampleRequest, Step

# The sampler remembers things by sequence. It must not take a draft's history for the real one.
_throwaway_ids = count(-1, -1)


def draws_after_drafts(chunk: Chunk) -> dict[int, SampleRequest]:
    """The draws that follow `chunk.draw`, if every draft before them turns out right."""
    draw = chunk.draw
    assert draw
    history = draw.history and draw.history + chunk.tokens[-chunk.drafts :]
    return {
        next(_throwaway_ids): replace(draw, position=draw.position + ahead, history=history)
        for ahead in range(1, chunk.drafts + 1)
    }


def up_to_first_wrong_draft(step: Step, drawn: list[Sampled]) -> list[Sampled]:
    kept, rows = [], iter(drawn)
    for chunk in step.chunks:
        if chunk.draw:
            drafts = iter(chunk.tokens[len(chunk.tokens) - chunk.drafts :])
            for sampled in list(islice(rows, chunk.drafts + 1)):
                sampled.sequence = chunk.sequence
                kept.append(sampled)
                if (draft := next(drafts, None)) is not None:
                    sampled.as_drafted = sampled.token == draft
                    if not sampled.as_drafted:
                        break
    return kept


def one_token_a_chunk(step: Step) -> Step:
    """The same rows, in the shape of a decode step, in which a GPU splits long contexts.

    Every row's KV is stored before any row attends, so a draft still sees the tokens before it.
    """
    chunks = [
        Chunk(chunk.sequence, chunk.start + offset, [token], chunk.blocks, places=chunk.places)
        for chunk in step.chunks
        for offset, token in enumerate(chunk.tokens)
    ]
    return replace(step, chunks=chunks)
