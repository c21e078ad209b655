"""What a caller asks of an embedder or a classifier: texts to tokens, and vectors to the answer."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from ..checkpoint.pooling import Activation, Pooling
from ..common.errors import RequestError
from ..protocol.pooling import Text
from .chat import Chat
from .checked import bad_field
from .framing import Frame
from .options import PositiveCount, Priority
from .request_builder import RequestBuilder

MAX_TEXTS = 2048  # in one request to a server
MAX_TOKENS = 2**21
_LONGEST_WORD = 100  # characters; WordPiece makes one token of anything longer

Vectors = NDArray[np.float32]
Input = str | list[int] | Chat


class PoolingParams(Struct, kw_only=True, forbid_unknown_fields=True):
    """Under vLLM's names. Where a field is None, the model's files decide."""

    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None  # -1: to the model's length
    dimensions: PositiveCount | None = None
    use_activation: bool | None = None
    normalize: bool | None = None  # the same, by its older name
    add_special_tokens: bool | None = None  # by default to a text, and not to a chat
    prompt_name: str | None = None
    priority: Priority = 0


@dataclass(frozen=True)
class PoolingJob:
    texts: list[Text]
    finish: Callable[[Vectors], Vectors]  # from a row for each text to the answer


@dataclass(frozen=True)
class PoolingBuilder:
    """For one request."""

    pooling: Pooling
    builder: RequestBuilder
    params: PoolingParams
    most_tokens: float = MAX_TOKENS

    def vectors(self, inputs: Sequence[Input], param: str) -> PoolingJob:
        """An embedding for each, or a classifier's value for each label."""
        prompt = self._prompt()
        texts = (self._single(each, prompt, f"{param}[{i}]") for i, each in enumerate(inputs))
        return PoolingJob(self._bounded(texts, param), self._activated)

    def scores(
        self,
        queries: Sequence[str],
        documents: Sequence[str],
        names: tuple[str, str],
        document_tokens: int | None = None,
    ) -> PoolingJob:
        """One query against every document, or each against its own."""
        if len(queries) not in (1, len(documents)):
            raise bad_field(names[0], f"give one text, or as many as {names[1]} has")
        if not self.pooling.labels:
            return self._cosines(queries, documents, names, document_tokens)
        prompt, encode_query = self._prompt(), cache(self._encode)
        frame = self._if_wanted(self.builder.tokenizer.pair_frame)

        def pair(index: int, document: str) -> Text:
            first = encode_query(prompt + queries[index % len(queries)], names[0])
            second = self._encode(document, param := f"{names[1]}[{index}]")[:document_tokens]
            return self._framed(frame, [first, second], param)

        texts = self._bounded((pair(*each) for each in enumerate(documents)), names[1])
        return PoolingJob(texts, lambda logits: self._activated(logits)[:, 0])

    def _cosines(
        self,
        queries: Sequence[str],
        documents: Sequence[str],
        names: tuple[str, str],
        document_tokens: int | None,
    ) -> PoolingJob:
        def texts() -> Iterable[Text]:
            for index, text in enumerate(queries):
                yield self._single(text, self._prompt("query"), f"{names[0]}[{index}]")
            prompt = self._prompt("document", "passage", "corpus")
            for index, text in enumerate(documents):
                yield self._single(text, prompt, f"{names[1]}[{index}]", document_tokens)

        def finish(vectors: Vectors) -> Vectors:
            units = _ACTIVATIONS["normalize"](self._activated(vectors))
            return np.asarray((units[: len(queries)] * units[len(queries) :]).sum(axis=1))

        return PoolingJob(self._bounded(texts(), names[1]), finish)

    def _prompt(self, *usual_names: str) -> str:
        prompts = self.pooling.prompts
        if (name := self.params.prompt_name) is None:
            return next(filter(None, map(prompts.get, usual_names)), self.pooling.default_prompt)
        if name not in prompts:
            raise bad_field("prompt_name", f"this model's are {', '.join(prompts) or 'none'}")
        return prompts[name]

    def _single(self, given: Input, prompt: str, param: str, keep: int | None = None) -> Text:
        tokenizer, framed = self.builder.tokenizer, self.params.add_special_tokens
        if isinstance(given, list):
            self.builder.check_ids(given, param)
            return self._framed(Frame(), [given], param)
        if isinstance(given, Chat):
            tokens = self._encode(tokenizer.template.render(given), given.param)
            return self._framed(tokenizer.frame if framed else Frame(), [tokens], given.param)
        frame = self._if_wanted(tokenizer.frame)
        text = self._framed(frame, [self._encode(prompt + given, param)[:keep]], param)
        if not prompt or self.pooling.pools_prompt:
            return text
        unpooled = len(frame.gaps[0]) + len(self._encode(prompt, param))
        return Text(text.tokens, unpooled=min(unpooled, len(text.tokens) - 1))

    def _if_wanted(self, frame: Frame) -> Frame:
        return frame.bare if self.params.add_special_tokens is False else frame

    def _encode(self, text: str, param: str) -> list[int]:
        """Tokenising takes many times a text's size in memory, so its hopeless end is not tried."""
        most = self.builder.context_tokens * _LONGEST_WORD
        if len(text) > most and self._cut_to is None:
            raise self._too_long(f"{len(text)} characters", param)
        text = text[:most].lower() if self.pooling.lower_case else text[:most]
        return self.builder.tokenizer.encode(text, add_special_tokens=False)

    def _framed(self, frame: Frame, parts: list[list[int]], param: str) -> Text:
        if (limit := self._cut_to) is not None:
            if limit < frame.size + len(parts):
                raise bad_field("truncate_prompt_tokens", "leaves no room for the text")
            parts = frame.cut(parts, limit)
        text = frame.around(parts)
        if not text.tokens:
            raise bad_field(param, "must not be empty")
        if len(text.tokens) > self.builder.context_tokens:
            raise self._too_long(f"{len(text.tokens)} tokens", param)
        return text

    @property
    def _cut_to(self) -> int | None:
        """None if long texts are refused."""
        asked, context = self.params.truncate_prompt_tokens, self.builder.context_tokens
        if asked is None:
            return context if self.pooling.truncates else None
        return context if asked < 0 else min(asked, context)

    def _too_long(self, size: str, param: str) -> RequestError:
        return RequestError(
            f"prompt is too long: {param} has {size}, but the model reads "
            f"{self.builder.context_tokens} tokens; truncate_prompt_tokens: -1 cuts it to that",
            param=param,
            code="context_length_exceeded",
        )

    def _bounded(self, texts: Iterable[Text], param: str) -> list[Text]:
        if (wanted := self.params.dimensions) and self.pooling.labels:
            raise bad_field("dimensions", "only an embedding has them")
        if wanted and wanted > self.pooling.width:
            raise bad_field("dimensions", f"this model has {self.pooling.width}")
        kept, tokens = [], 0
        for text in texts:
            if (tokens := tokens + len(text.tokens)) > self.most_tokens:
                raise bad_field(param, f"more than {self.most_tokens} tokens in one request")
            kept.append(text)
        return kept

    def _activated(self, vectors: Vectors) -> Vectors:
        if not np.isfinite(vectors).all():
            message = "the model's output is not finite; a wider --dtype may mend that"
            raise RequestError(message, code="not_finite", status=500)
        params, pooling = self.params, self.pooling
        if not pooling.labels:
            vectors = vectors[:, : params.dimensions or pooling.dimensions]
        switches = params.use_activation, params.normalize, pooling.activates
        is_on = next(switch for switch in switches if switch is not None)
        return _ACTIVATIONS[pooling.activation](vectors) if is_on else vectors


def _over_rows(divisor: Callable[..., Vectors], x: Vectors) -> Vectors:
    return np.asarray(x / np.maximum(divisor(x, axis=1, keepdims=True), 1e-12), np.float32)


_ACTIVATIONS: dict[Activation, Callable[[Vectors], Vectors]] = {
    "identity": lambda x: x,
    "normalize": partial(_over_rows, np.linalg.norm),
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "softmax": lambda x: _over_rows(np.sum, np.exp(x - x.max(axis=1, keepdims=True))),
    "tanh": np.tanh,
}
