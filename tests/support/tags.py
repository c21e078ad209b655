"""A stand-in for the model, whose KV is a tag for each slot. A wrong read cannot go unnoticed."""

from itertools import product

from batonkv.protocol.generation import Logprobs
from batonkv.protocol.groups import EVERY_BLOCK, Group
from batonkv.scheduling.step import PENDING, Sampled

TAG_VOCAB = 6  # few enough for outputs to meet stop tokens, and for prompts to share blocks
_START = 0


GROUP_KINDS = ("window", "state"), ("window",), ("state",)  # beside the first, which is full


def random_groups(random, kinds):
    """Now and then with a further full group."""
    groups = [Group("full", 1, EVERY_BLOCK)] * (random.random() < 0.3)
    groups.append(Group("window", random.choice([1, 2]), reach=random.choice([1, 2, 5])))
    groups.append(Group("state", random.choice([1, 3]), reach=1))
    return tuple(group for group in groups if group.kind in ("full", *kinds))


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
    """A slot holds the state before its token and the state after it, so slots must chain.

    What the other cache groups hold says the same, with its place in the group.
    """

    def __init__(self, num_blocks, block_size, groups=()):
        self.blocks = [[None] * block_size for _ in range(num_blocks)]
        self._size, self._last, self._live = block_size, {}, {}
        self._paged = [group for group in groups if group.kind != "state"]

    def run(self, step):
        for source, target in step.copies:
            self.blocks[target] = list(self.blocks[source])
        results, stateful = [], [c.places for c in step.chunks if c.places and c.places.writes]
        writes = [slot for places in stateful for slot in places.writes]
        assert len(writes) == len(set(writes)), "two sequences write one live state: wrong"
        for places in stateful:
            assert places.read in places.writes or places.read not in writes, "a wrong slot"
        for chunk in step.chunks:
            states = self._read(chunk)
            for position, token in enumerate(chunk.tokens, chunk.start):
                token = self._last[chunk.sequence] if token == PENDING else token
                states.append(hash((states[-1], token)))
                block, offset = divmod(position, self._size)
                self.blocks[chunk.blocks[block]][offset] = states[-2], states[-1]
            if chunk.places:
                self._run_windows(chunk, states)
                self._run_state(chunk, states)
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
        """The state at each position up to the chunk's start."""
        states = [_START]
        slots = [slot for block in chunk.blocks for slot in self.blocks[block]][: chunk.start]
        for position, slot in enumerate(slots):
            assert slot and slot[0] == states[-1], f"a step read a wrong slot at {position=}"
            states.append(slot[1])
        return states

    def _run_windows(self, chunk, states):
        for group, (first, packed) in zip(self._paged, chunk.places.spans, strict=True):
            pages = memoryview(packed).cast("i")
            oldest = max(chunk.start - group.reach * self._size, 0)
            assert first * self._size <= oldest, "a wrong window: it has lost its oldest block"
            for position, column in product(range(oldest, chunk.end), range(group.pages)):
                block, offset = divmod(position, self._size)
                page = self.blocks[pages[(block - first) * group.pages + column]]
                tag = group.reach, column, states[position + 1]
                if position >= chunk.start:
                    page[offset] = tag
                assert page[offset] == tag, f"a step read a wrong window at {position=}"

    def _run_state(self, chunk, states):
        places = chunk.places
        if not places.writes:
            return
        before = states[chunk.start]
        if places.load:
            found = [self.blocks[page] for page in places.load]
            assert found == self._snapshot(before, places.load), "a step loaded a wrong snapshot"
        else:
            live = self._live.get(places.read) if places.read >= 0 else _START
            assert live == before, "a step read a wrong live state"
        self._live.update(zip(places.writes, states[-1 - chunk.drafts :], strict=True))
        saved = self._snapshot(states[-1 - chunk.drafts], places.save)
        for page, slots in zip(places.save, saved, strict=True):
            self.blocks[page] = slots

    def _snapshot(self, state, pages):
        return [[(state, part, at) for at in range(self._size)] for part in range(len(pages))]
