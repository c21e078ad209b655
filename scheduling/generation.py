"""From a request to its sequences, and from sampled tokens to its output."""

from collections.abc import Iterable

from msgspec.structs import replace

from ..common.errors import RequestError, prompt_too_long
from ..protocol.generation import FinishReason, Logprobs, Request, Token
from ..protocol.hashing import root_hash
from ..protocol.images import as_seen_by
from .beams import Beam, BeamSearch
from .scheduler import Scheduler
from .sequence import Sequence
from .step import Result, Sampled, Scored


class Generation:
    """The choices of one request. The first computes the prompt; the others fork from it."""

    def __init__(
        self,
        key: str,
        request: Request,
        outputs: dict[int, list[int]],
        scheduler: Scheduler,
        owners: dict[int, "Generation"],
    ) -> None:
        self.key, self.request = key, request
        self.resumed = any(outputs.values())
        self.sequences: dict[int, Sequence] = {}  # unfinished ones, by id
        self._scheduler, self._owners = scheduler, owners
        self._images = as_seen_by(scheduler.settings.tower, request.cache_salt, request.images)
        self._unforked = [self._new_sequence(choice, tokens) for choice, tokens in outputs.items()]
        self.leader = self._unforked.pop(0)
        self.failure: RequestError | None = None
        self._prompt_scores: list[Logprobs] | None = None  # until a token carries them off
        if request.sampling.prompt_logprobs is not None and not self.resumed:
            self.leader.scores_prompt, self._prompt_scores = request.sampling.prompt_logprobs, []

    def _new_sequence(self, choice: int, output: list[int]) -> Sequence:
        request, context = self.request, self._scheduler.settings.context_tokens
        sequence = Sequence(
            tokens=request.prompt + output,
            prompt_len=len(request.prompt),
            root=root_hash(request.cache_salt, request.adapter),
            adapter=request.adapter,
            adapter_name=request.adapter_name,
            images=self._images,
            priority=request.priority,
            sampling=request.sampling,
            choice=choice,
            max_len=min(len(request.prompt) + request.sampling.max_tokens, context),
            needs_history=request.sampling.follows_output or request.sampling.beam_search,
        )
        self.sequences[sequence.id], self._owners[sequence.id] = sequence, self
        return sequence

    def accept(self, results: list[Result]) -> list[Token]:
        """Take in its share of one step's results."""
        draws = []
        for result in results:
            if isinstance(result, Scored):
                assert self._prompt_scores is not None
                self._prompt_scores[result.start :] = result.logprobs
            elif result.failure:
                self.failure = RequestError(f"the grammar cannot be enforced: {result.failure}")
                self.cancel(None)
                return []
            else:
                draws.append(result)
        if not draws:
            return []
        self.leader.scores_prompt = None
        tokens = self._extend(draws)
        if tokens and self._prompt_scores is not None:
            tokens[0] = replace(tokens[0], prompt_logprobs=self._prompt_scores)
            self._prompt_scores = None
        return tokens

    def _extend(self, draws: list[Sampled]) -> list[Token]:
        # Drafts may have run on past a stop token.
        return [self._append(sampled) for sampled in draws if sampled.sequence in self.sequences]

    def _append(self, sampled: Sampled) -> Token:
        sequence = self.sequences[sampled.sequence]
        self._fork()
        position = len(sequence.tokens) - sequence.prompt_len
        sequence.tokens.append(sampled.token)
        if sampled.as_drafted is not None:
            self._scheduler.drafter.judge(sequence, sampled.as_drafted)
        reason: FinishReason | None = None
        if sampled.token in self.request.sampling.stop_token_ids:
            reason = "stop"
        elif len(sequence.tokens) >= sequence.max_len:
            reason = "length"
        if reason:
            self._end(sequence)
        return Token(sequence.choice, position, sampled.token, reason, sampled.logprobs)

    def cancel(self, choice: int | None) -> None:
        for sequence in list(self.sequences.values()):
            if choice in (None, sequence.choice):
                self._end(sequence)
        if self.leader.id not in self.sequences:
            self._fork()

    def _fork(self) -> None:
        while self._unforked:
            child = self._unforked.pop(0)
            if child.id in self.sequences:
                # It computes the last prompt token again, for logits to draw from.
                self._scheduler.fork(self.leader, child, child.prompt_len - 1)

    def _end(self, sequence: Sequence) -> None:
        self._scheduler.remove(sequence)
        del self.sequences[sequence.id], self._owners[sequence.id]


class BeamGeneration(Generation):
    """Each beam is a sequence that lives for one draw. Tokens come out only at the end."""

    def __init__(
        self, key: str, request: Request, scheduler: Scheduler, owners: dict[int, Generation]
    ) -> None:
        super().__init__(key, request, {0: []}, scheduler, owners)
        self._search = BeamSearch(request.sampling, self.leader.max_len - len(request.prompt))
        self.leader.sampling = self._search.draw_settings
        self._round = {self.leader.id: (self.leader, Beam())}

    def _extend(self, draws: list[Sampled]) -> list[Token]:
        for sampled in draws:
            assert sampled.logprobs
            beam = self._round[sampled.sequence][1]
            self._search.propose(beam, sampled.sequence, sampled.logprobs.top)
        if len(draws) == len(self.sequences):
            self._round = dict(map(self._branch, self._search.end_round()))
        # Also when the round goes on: a beam that kept its blocks could starve the ones it awaits.
        for sampled in draws:
            self._end(self.sequences[sampled.sequence])
        return [] if self.sequences else self._search.results()

    def _branch(self, beam: Beam) -> tuple[int, tuple[Sequence, Beam]]:
        parent = self._round[beam.source][0]
        child = self._new_sequence(0, [*parent.tokens[parent.prompt_len :], beam.token])
        child.sampling = self._search.draw_settings
        self._scheduler.fork(parent, child, len(parent.tokens))
        return child.id, (child, beam)


class Generations:
    """Every generation in one engine."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.active: dict[str, Generation] = {}
        self._scheduler = scheduler
        self._owners: dict[int, Generation] = {}

    @property
    def num_sequences(self) -> int:
        return len(self._owners)

    def owner(self, sequence: int) -> Generation | None:
        return self._owners.get(sequence)

    def start(
        self, key: str, request: Request, outputs: dict[int, list[int]] | None = None
    ) -> Generation:
        """Begin, or continue the choices in `outputs`. The caller schedules the result's leader."""
        outputs = outputs or {choice: [] for choice in range(request.sampling.n)}
        known = len(request.prompt) + max(map(len, outputs.values()))
        if known >= self._scheduler.settings.context_tokens:
            raise prompt_too_long(known, self._scheduler.settings.context_tokens)
        if problem := self._scheduler.images.problem(request.images):
            raise RequestError(problem)
        if request.sampling.beam_search:  # it has sent nothing, so it always starts afresh
            self.active[key] = BeamGeneration(key, request, self._scheduler, self._owners)
        else:
            self.active[key] = Generation(key, request, outputs, self._scheduler, self._owners)
        return self.active[key]

    def accept(self, results: Iterable[Result]) -> dict[Generation, list[Token]]:
        """Take in a step's tokens. Those of sequences that have since ended are dropped."""
        shares: dict[Generation, list[Result]] = {}
        for result in results:
            if generation := self._owners.get(result.sequence):
                shares.setdefault(generation, []).append(result)
        tokens: dict[Generation, list[Token]] = {}
        for generation, share in shares.items():
            if (new := generation.accept(share)) or generation.failure:
                tokens[generation] = new
            self._forget_if_done(generation)
        return tokens

    def cancel(self, key: str, choice: int | None = None) -> None:
        if generation := self.active.get(key):
            generation.cancel(choice)
            self._forget_if_done(generation)

    def _forget_if_done(self, generation: Generation) -> None:
        if not generation.sequences:
            del self.active[generation.key]
