"""A stand-in for the model, whose KV is a tag for each slot. A wrong read cannot go unnoticed."""

from batonkv.protocol.generation import Logprobs
from batonkv.scheduling.step import PENDING, Sampled

TAG_VOCAB = 6  # few enough for outputs to meet stop tokens, and for prompts to share blocks
_START = 0


def next_token(state, seed, choice, position):
    return hash((state, seed, choice, position)) % TAG_VOCAB


def expected_output(request, choice, context_tokens):
    state, output, sampling = _START, [], request.sampling
    for token in request.prompt:
        state = hash((state, token))
    while len(output) < min(sampling.max_tokens, context_tokens - len(request.prompt)):
        output.append(next_token(state, sampling.seed, choice, len(output)))
        if output[-1] in sampling.stop_token_ids:
            break
        state = hash((state, output[-1]))
    return output


class TagModel:
    """A slot holds the state before its token and the state after it, so slots must chain."""

    def __init__(self, num_blocks, block_size):
        self.blocks = [[None] * block_size for _ in range(num_blocks)]
        self._size, self._last = block_size, {}

    def run(self, step):
        for source, target in step.copies:
            self.blocks[target] = list(self.blocks[source])
        results = []
        for chunk in step.chunks:
            states = [self._read(chunk)]
            for position, token in enumerate(chunk.tokens, chunk.start):
                token = self._last[chunk.sequence] if token == PENDING else token
                states.append(hash((states[-1], token)))
                block, offset = divmod(position, self._size)
                self.blocks[chunk.blocks[block]][offset] = states[-2], states[-1]
            if chunk.draw:
                results += self._draw(chunk, states[-1 - chunk.drafts :])
        self._last = {result.sequence: result.token for result in results}
        return results

    def _draw(self, chunk, states):
        """A token, and one more after each draft that it agrees with."""
        draw, drafts = chunk.draw, chunk.tokens[len(chunk.tokens) - chunk.drafts :]
        for i, state in enumerate(states):
            token = next_token(state, draw.sampling.seed, draw.choice, draw.position + i)
            as_drafted = token == drafts[i] if i < len(drafts) else None
            scores = None
            if draw.sampling.beam_search:
                top = [((token + rank) % TAG_VOCAB, -1.0 - rank) for rank in range(TAG_VOCAB)]
                scores = Logprobs(-1.0, top[: draw.sampling.logprobs])
            yield Sampled(chunk.sequence, token, scores, as_drafted=as_drafted)
            if not as_drafted:
                return

    def _read(self, chunk):
        state = _START
        slots = [slot for block in chunk.blocks for slot in self.blocks[block]][: chunk.start]
        for position, slot in enumerate(slots):
            assert slot and slot[0] == state, f"a step read a wrong slot at position {position}"
            state = slot[1]
        return state
