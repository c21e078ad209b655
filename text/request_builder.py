"""What a caller asks for, checked and turned into a request for an engine."""

import logging
import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import msgspec

from ..checkpoint.checkpoint import Checkpoint
from ..common.errors import RequestError, prompt_too_long
from ..images.processor import open_processor
from ..images.settings import ImageSettings
from ..protocol.generation import Request, Sampling
from ..protocol.images import Image
from .chat import Chat
from .checked import bad_field
from .images import Album
from .options import MAX_LISTED_TOKENS, Options, SamplingDefaults
from .reader import Reading
from .reply_form import ReplyForm, completion_grammar, plain_reading
from .tokenizer import Tokenizer

if TYPE_CHECKING:
    from ..images.reader import ImageReader, Pictures

log = logging.getLogger(__name__)

# Beams are ranked by the model's own logprobs, so these may take only values that change nothing.
_NO_EFFECT_ON_BEAMS: dict[str, tuple[object, ...]] = {
    "temperature": (0, 1),
    "top_k": (0, -1),
    "top_p": (1,),
    "min_p": (0,),
    "repetition_penalty": (1,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "logit_bias": ({},),
    "bad_words": ([],),
}


@dataclass(frozen=True)
class Job:
    request: Request
    reading: Reading


@dataclass(frozen=True)
class Prompt:
    text: str
    tokens: list[int]
    images: tuple[Image, ...] = ()


@dataclass(frozen=True)
class Extras:
    """What each dialect asks for in words of its own."""

    logprobs: int | None = None
    prompt_logprobs: int | None = None
    add_special_tokens: bool | None = None  # by default to a text, and not to a chat
    format_param: str = "structured_outputs"  # the field to blame for a bad schema


@dataclass(frozen=True)
class RequestBuilder:
    tokenizer: Tokenizer
    vocab_size: int
    eos_token_ids: frozenset[int]
    defaults: SamplingDefaults
    context_tokens: int
    adapter: str = ""  # the digest of the LoRA adapter that its requests are for
    adapter_name: str = ""  # or its name in --lora-dir
    max_output_tokens: int | None = None  # the server's limit on every reply
    seeds: random.Random = field(default_factory=random.SystemRandom)  # for requests with none
    image_reader: "ImageReader | None" = None  # if the model takes images
    pictures: "Pictures | None" = None  # one request's. Until then, an image raises `ImagesNeeded`

    @classmethod
    def of_model(
        cls, checkpoint: Checkpoint, tokenizer: Tokenizer, images: ImageSettings | None = None
    ) -> "RequestBuilder":
        defaults = SamplingDefaults.of_model(checkpoint.generation_config)
        if changed := msgspec.to_builtins(defaults):
            log.info("sampling defaults from generation_config.json: %s", changed)
        config = checkpoint.config
        named = checkpoint.eos_token_ids | {tokenizer.eos_token_id}
        eos = frozenset(i for i in named if i is not None and 0 <= i < config.vocab_size)
        context, limit = config.max_position_embeddings, checkpoint.max_output_tokens
        reader = _image_reader(checkpoint, tokenizer, images) if images else None
        return cls(
            tokenizer,
            config.vocab_size,
            eos,
            defaults,
            context,
            max_output_tokens=limit,
            image_reader=reader,
        )

    def completions(
        self, prompts: Sequence[str | list[int] | Prompt], options: Options, extras: Extras
    ) -> list[Job]:
        grammar = completion_grammar(self.tokenizer, options, extras.format_param)
        special = self.tokenizer.vocabulary.special_ids
        jobs, banned = [], self._spellings(options.bad_words)
        for prompt in prompts:
            if isinstance(prompt, str):
                prompt = self.encode(prompt, extras.add_special_tokens is not False, "prompt")
            prompt = prompt if isinstance(prompt, Prompt) else Prompt("", prompt)
            request = self._request(prompt, "prompt", options, extras, grammar, banned)
            starts_text = not grammar and special.issuperset(prompt.tokens)
            jobs.append(Job(request, plain_reading(self.tokenizer, options, starts_text)))
        return jobs

    def chat(self, chat: Chat, options: Options, extras: Extras) -> Job:
        prompt = self.prompt_of(chat, extras.add_special_tokens)
        form = ReplyForm.of_chat(self.tokenizer, chat, prompt.text, options, extras.format_param)
        banned = self._spellings(options.bad_words)
        request = self._request(prompt, chat.param, options, extras, form.grammar, banned)
        return Job(request, form.reading)

    def prompt_of(self, chat: Chat, add_special_tokens: bool | None = None) -> Prompt:
        album = Album(self.image_reader, self.pictures)
        text = self.tokenizer.template.render(chat, album)
        if not album.shown:
            return Prompt(text, self.encode(text, bool(add_special_tokens), chat.param))
        if add_special_tokens is None:  # as transformers' processors do: LLaVA's template has none
            add_special_tokens = not text.startswith(
                self.tokenizer.decode(self.encode("", True, ""))
            )
        return self._with_images(text, album, add_special_tokens, chat.param)

    def prompt_with(self, text: str, image_urls: list[str]) -> Prompt:
        album = Album(self.image_reader, self.pictures)
        return self._with_images(album.in_text(text, image_urls, "prompt"), album, True, "prompt")

    def _with_images(self, text: str, album: Album, special: bool, param: str) -> Prompt:
        if (rows := album.num_rows) >= self.context_tokens:
            raise self._hopeless(rows, param)
        encode = partial(self.encode, add_special_tokens=special, param=param)
        return Prompt(text, *album.encode(text, encode, param))

    def _hopeless(self, fewest_tokens: int, param: str) -> RequestError:
        error = prompt_too_long(fewest_tokens, self.context_tokens, param)
        message = error.message.replace(": ", ": at least ", 1)
        return RequestError(message, param=param, code=error.code)

    def encode(self, text: str, add_special_tokens: bool, param: str) -> list[int]:
        # Tokenising takes many times the text's size in memory, so a hopeless text is not tried.
        fewest_tokens = len(text) // self.tokenizer.longest_token_bytes
        if len(text) > 1_000_000 and fewest_tokens >= self.context_tokens:
            raise self._hopeless(fewest_tokens, param)
        return self.tokenizer.encode(text, add_special_tokens)

    def check_ids(self, tokens: Collection[int], param: str) -> None:
        if tokens and (min(tokens) < 0 or max(tokens) >= self.vocab_size):
            raise bad_field(param, f"token ids must be from 0 to {self.vocab_size - 1}")

    def _spellings(self, words: list[str]) -> list[list[int]]:
        """A word has other tokens after a space than at the start of a text."""
        texts = (space + word.lstrip() for word in words for space in ("", " "))
        spellings = sorted({tuple(self.tokenizer.encode(text, False)) for text in texts} - {()})
        if sum(map(len, spellings)) > 4 * MAX_LISTED_TOKENS:
            raise bad_field("bad_words", f"must come to at most {4 * MAX_LISTED_TOKENS} tokens")
        self.check_ids({token for tokens in spellings for token in tokens}, "bad_words")
        return list(map(list, spellings))

    def _request(
        self,
        given: Prompt,
        param: str,
        options: Options,
        extras: Extras,
        grammar: str | None,
        bad_words: list[list[int]],
    ) -> Request:
        if not (prompt := given.tokens):
            raise bad_field(param, "must hold at least one token")
        room = self.context_tokens - len(prompt)
        if room < 1:
            raise prompt_too_long(len(prompt), self.context_tokens, param)
        self.check_ids(prompt, param)
        self.check_ids(options.stop_token_ids, "stop_token_ids")
        self.check_ids(options.logit_bias, "logit_bias")
        _check_combination(options, grammar is not None)
        ends = frozenset(options.stop_token_ids) | (
            set() if options.ignore_eos else self.eos_token_ids
        )
        if grammar and not ends:
            raise bad_field("stop_token_ids", "structured output needs a token to end with")
        if options.min_tokens and len(ends) == self.vocab_size:
            raise bad_field("min_tokens", "cannot be met when every token stops")

        if options.use_beam_search and options.n + len(ends) > self.vocab_size:
            raise bad_field("n", "there are more beams than tokens that do not stop")

        room = min(room, self.max_output_tokens or room)
        max_tokens = room if options.max_tokens is None else min(options.max_tokens, room)
        # A model's defaults are advice on drawing at random, which beam search does not do.
        chosen = (SamplingDefaults() if options.use_beam_search else self.defaults).under(options)
        sampling = Sampling(
            max_tokens=max(max_tokens, 1),  # an engine always samples; the caller drops the token
            min_tokens=min(options.min_tokens, max_tokens),
            seed=self.seeds.getrandbits(64) if options.seed is None else options.seed % 2**64,
            n=options.n,
            temperature=chosen.temperature,
            top_k=1 if chosen.top_p == 0 else min(max(chosen.top_k, 0), self.vocab_size),
            top_p=chosen.top_p or 1.0,
            min_p=chosen.min_p,
            repetition_penalty=chosen.repetition_penalty,
            presence_penalty=chosen.presence_penalty,
            frequency_penalty=chosen.frequency_penalty,
            logit_bias=options.logit_bias,
            bad_words=bad_words,
            stop_token_ids=ends,
            logprobs=extras.logprobs,
            prompt_logprobs=extras.prompt_logprobs,
            grammar=grammar,
            beam_search=options.use_beam_search,
            length_penalty=options.length_penalty,
        )
        return Request(
            prompt=prompt,
            sampling=sampling,
            priority=options.priority,
            cache_salt=options.cache_salt,
            adapter=self.adapter,
            adapter_name=self.adapter_name,
            images=given.images,
        )


def _image_reader(
    checkpoint: Checkpoint, tokenizer: Tokenizer, settings: ImageSettings
) -> "ImageReader | None":
    if not (processor := open_processor(checkpoint)):
        return None
    from ..images.reader import ImageReader  # a model of text alone never loads Pillow

    return ImageReader(processor, tokenizer.vocabulary.name, settings)


def _check_combination(options: Options, has_grammar: bool) -> None:
    if options.max_tokens is not None and options.min_tokens > options.max_tokens:
        raise bad_field("min_tokens", "must not be more than max_tokens")
    if options.length_penalty != 1 and not options.use_beam_search:
        raise bad_field("length_penalty", "needs use_beam_search")
    for name, neutral in _NO_EFFECT_ON_BEAMS.items():
        if options.use_beam_search and getattr(options, name) not in (None, *neutral):
            raise bad_field(name, "cannot be used with beam search")
    for name in ("ignore_eos", "min_tokens", "use_beam_search"):
        if has_grammar and getattr(options, name):
            raise bad_field(
                name, "cannot be used with structured output, an enforced call or a thinking budget"
            )
