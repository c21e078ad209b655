"""`LLM`'s methods for embedders, rerankers and classifiers, with results under vLLM's names."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np
from rich.console import Console
from rich.progress import track

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.pooling import Pooling, wrong_task
from ..common.errors import StartupError
from ..protocol.pooling import in_batches
from ..text.checked import bad_field, check_values, convert
from ..text.pooling import PoolingBuilder, PoolingJob, PoolingParams
from ..text.request_builder import RequestBuilder
from .offline import as_batch, text_or_ids
from .pooling import PoolingEngine, load_pooling_engine
from .settings import EngineSettings

T = TypeVar("T")
Texts = str | Sequence[str]


@dataclass(frozen=True)
class EmbeddingOutput:
    embedding: list[float]


@dataclass(frozen=True)
class ClassificationOutput:
    probs: list[float]
    label: str


@dataclass(frozen=True)
class ScoringOutput:
    score: float


@dataclass(frozen=True)
class PoolingRequestOutput(Generic[T]):
    request_id: str
    prompt_token_ids: list[int]
    outputs: T
    finished: bool = True


class OfflinePooling:
    def __init__(
        self, checkpoint: Checkpoint, settings: EngineSettings, builder: RequestBuilder
    ) -> None:
        assert checkpoint.pooling
        if settings.enable_lora:
            raise StartupError("enable_lora: a pooling model takes no adapters")
        self.pooling: Pooling = checkpoint.pooling
        self.engine: PoolingEngine = load_pooling_engine(checkpoint, settings)
        self._builder = replace(builder, context_tokens=self.engine.context_tokens)

    def builder(self, params: PoolingParams | None, truncate: int | None) -> PoolingBuilder:
        if not isinstance(params := params or PoolingParams(), PoolingParams):
            raise bad_field("pooling_params", f"must be PoolingParams, not {type(params).__name__}")
        given = msgspec.structs.asdict(params)
        given |= {} if truncate is None else {"truncate_prompt_tokens": truncate}
        return PoolingBuilder(self.pooling, self._builder, convert(given, PoolingParams), math.inf)

    def run(self, job: PoolingJob, show_progress: bool) -> list[tuple[list[int], Any]]:
        """The tokens of each of the last texts, with its answer."""
        if not job.texts:
            return []
        # Neighbours of one length share a step on the general tier too.
        order = sorted(range(len(job.texts)), key=lambda index: len(job.texts[index].tokens))
        room, console = self.engine.room, Console(stderr=True)
        batches = list(in_batches((job.texts[i] for i in order), room.tokens, room.texts))
        steps = track(batches, "Texts", console=console, disable=not show_progress)
        vectors = np.concatenate([self.engine.run(batch) for batch in steps])
        answers = job.finish(vectors[np.argsort(order)]).tolist()
        texts = job.texts[len(job.texts) - len(answers) :]
        return [(text.tokens, answer) for text, answer in zip(texts, answers, strict=True)]


class PoolingMethods:
    """Each gives one result for each input, in order. Bad input raises before any work."""

    _pooling: OfflinePooling | None = None

    def embed(
        self,
        prompts: Any,
        *,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """`prompts` are texts or token ids, as for `generate`."""
        model = self._able_to("embed")
        builder = model.builder(pooling_params, truncate_prompt_tokens)
        results = model.run(builder.vectors(_prompts(prompts), "prompt"), use_tqdm)
        return _numbered([(tokens, EmbeddingOutput(vector)) for tokens, vector in results])

    def classify(
        self,
        prompts: Any,
        *,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
    ) -> list[PoolingRequestOutput[ClassificationOutput]]:
        model = self._able_to("classify")
        builder, labels = (
            model.builder(pooling_params, truncate_prompt_tokens),
            model.pooling.labels,
        )
        results = model.run(builder.vectors(_prompts(prompts), "prompt"), use_tqdm)
        return _numbered(
            [(ids, ClassificationOutput(row, labels[row.index(max(row))])) for ids, row in results]
        )

    def score(
        self,
        queries: Texts,
        documents: Texts,
        *,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """One query against every document, or each against its own."""
        model = self._able_to("score", "embed")
        builder = model.builder(pooling_params, truncate_prompt_tokens)
        both = _texts(queries, "queries"), _texts(documents, "documents")
        results = model.run(builder.scores(*both, ("queries", "documents")), use_tqdm)
        return _numbered([(tokens, ScoringOutput(score)) for tokens, score in results])

    def _able_to(self, *tasks: str) -> OfflinePooling:
        if self._pooling and set(tasks) & set(self._pooling.pooling.tasks):
            return self._pooling
        raise wrong_task("this model", self._pooling.pooling if self._pooling else None, tasks[0])


def _prompts(given: Any) -> list[str | list[int]]:
    return [text_or_ids(prompt) for prompt in as_batch(given, str | dict, int)]


def _texts(given: Texts, param: str) -> list[str]:
    texts = check_values([given] if isinstance(given, str) else list(given), param)
    return convert(texts, list[str], param)


def _numbered(results: list[tuple[list[int], T]]) -> list[PoolingRequestOutput[T]]:
    return [PoolingRequestOutput(str(index), *result) for index, result in enumerate(results)]
