"""The stand-in for a model, with a drafter whose KV is tags too."""

from msgspec.structs import replace

from support.tags import TAG_VOCAB, TagModel, next_token


class DraftedTagModel(TagModel):
    """A row of the drafter's holds the served model's state after that token."""

    def __init__(self, num_blocks, limits):
        super().__init__(num_blocks, limits.block_size, limits.groups)
        self._is_head, self._rows = limits.drafter == "head", {}

    def run(self, step):
        for source, target in step.copies:
            self.blocks[target] = list(self.blocks[source])
        chunks = {chunk.sequence: self._with_drafts(chunk) for chunk in step.chunks}
        results = super().run(replace(step, chunks=list(chunks.values()), copies=[]))
        pairs = [(own, chunks[own.sequence]) for own in step.drafter]
        assert {c.sequence for c in step.chunks if c.drafts} <= {own.sequence for own, _ in pairs}
        states = [self._read(replace(chunk, start=chunk.end))[1:] for _, chunk in pairs]
        for (own, chunk), after in zip(pairs, states, strict=True):
            reads = len(own.tokens) + max(chunk.drafts - 1, 0)
            new = after[chunk.start :] if self._is_head else after[own.start :][:reads]
            self._rows |= {self._slot(own, at): state for at, state in enumerate(new, own.start)}
        for (own, chunk), after in zip(pairs, states, strict=True):
            self._check(own, chunk, after)
        return results

    def _with_drafts(self, chunk):
        """Three in four are right."""
        if not chunk.drafts:
            return chunk
        draw, tokens, state = chunk.draw, chunk.tokens[:1], self._read(chunk)[-1]
        for position in range(draw.position, draw.position + chunk.drafts):
            state = hash((state, tokens[-1]))
            right = next_token(state, draw.sampling.seed, draw.choice, position)
            tokens.append((right + (state % 4 == 0)) % TAG_VOCAB)
        return replace(chunk, tokens=tokens)

    def _check(self, own, chunk, after):
        """A head may lack rows, but never the one that its drafts start from."""
        rows = [self._rows.get(self._slot(own, at)) for at in range(own.start)]
        kept = [state for state in after[: chunk.start] if state in rows]
        assert rows == (kept if self._is_head else after[: own.start]), "a wrong row was read"
        if chunk.drafts and self._is_head:
            assert rows[-1] == after[chunk.start - 1], "drafts start from a wrong row"
        elif chunk.drafts:
            assert own.end == chunk.start + 1, "drafts start from a wrong token"

    def _slot(self, own, at):
        return own.blocks[at // self._size], at % self._size
