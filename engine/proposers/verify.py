"""Checking drafts: a token is drawn in each one's place, just as it would be without them."""

from collections.abc import Iterable
from itertools import count, islice

from msgspec.structs import replace

from ...scheduling.step import Chunk, Sampled, SampleRequest, Step

# The sampler remembers things by sequence. It must not take a draft's history for the real one.
_throwaway_ids = count(-1, -1)


def draws_after_drafts(chunk: Chunk) -> dict[int, SampleRequest]:
    """The draws that follow `chunk.draw`, if every draft before them turns out right."""
    draw = _guessing(chunk, chunk.tokens[-chunk.drafts :])
    return {
        next(_throwaway_ids): replace(draw, position=draw.position + ahead)
        for ahead in range(1, chunk.drafts + 1)
    }


def draws_for_guesses(guesses: Iterable[tuple[Chunk, list[int]]]) -> dict[int, SampleRequest]:
    """A drafter's draws, each of the token after the drafts that a chunk has so far."""
    draws = {}
    for chunk, so_far in guesses:
        draw = _guessing(chunk, so_far)
        sampling, position = replace(draw.sampling, logprobs=None), draw.position + len(so_far)
        draws[next(_throwaway_ids)] = replace(draw, sampling=sampling, position=position)
    return draws


def _guessing(chunk: Chunk, drafts: list[int]) -> SampleRequest:
    assert chunk.draw
    history = chunk.draw.history and chunk.draw.history + drafts
    return replace(chunk.draw, history=history, guessing_for=chunk.sequence)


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
                    # No grammar goes on past a stop token, and that is no failure.
                    if (
                        not sampled.as_drafted
                        or sampled.token in chunk.draw.sampling.stop_token_ids
                    ):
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
