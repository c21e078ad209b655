"""OpenAI's /v1/embeddings, Cohere's and Jina's /v1/rerank, and vLLM's /score and /classify."""

import base64
import time
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct

from ...protocol.pooling import VECTOR_DTYPE
from ...text.chat import Chat, JsonObject, Message
from ...text.checked import bad_field
from ...text.options import Count, PositiveCount
from ...text.pooling import MAX_TEXTS, Input, PoolingBuilder, PoolingParams, Vectors
from ..api.dialect import Context, Endpoint, encode
from .exchange import PoolingReply

Texts = str | Annotated[list[str], Meta(min_length=1, max_length=MAX_TEXTS)]


class _Body(PoolingParams, kw_only=True):
    harmless: ClassVar[frozenset[str]] = frozenset({"user", "request_id", "cache_salt"})
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {
        "truncation_side": ("right",),
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
        "rank_fields": (["text"],),
        "stream": (False,),
    }

    model: str | None = None


class ClassifyRequest(_Body, kw_only=True):
    """Give an input or messages."""

    input: str | list[str | int | list[int]] | None = None
    messages: list[Message] | None = None
    add_generation_prompt: bool = False
    continue_final_message: bool = False
    chat_template_kwargs: JsonObject = msgspec.field(default_factory=dict)

    def inputs(self) -> list[Input]:
        if (self.input is None) == (self.messages is None):
            raise bad_field("input", "give either input or messages")
        if self.messages is not None:
            chat = Chat(
                messages=self.messages,
                add_generation_prompt=self.add_generation_prompt,
                continue_final_message=self.continue_final_message,
                template_arguments=self.chat_template_kwargs,
            )
            return [chat]
        given: Any = [self.input] if isinstance(self.input, str) else self.input
        if not given:
            raise bad_field("input", "must not be empty")
        if len(kinds := set(map(type, given))) > 1:
            raise bad_field("input", "give texts, token ids, or lists of token ids, and not a mix")
        if kinds != {int} and len(given) > MAX_TEXTS:
            raise bad_field("input", f"at most {MAX_TEXTS} are allowed in one request")
        return [given] if kinds == {int} else list(given)


class EmbeddingsRequest(ClassifyRequest, kw_only=True):
    """Give an input or messages."""

    encoding_format: Literal["float", "base64"] = "float"


class ScoreRequest(_Body, kw_only=True):
    """Give text_1 and text_2, or their newer names, queries and documents."""

    text_1: Texts | None = None
    text_2: Texts | None = None
    queries: Texts | None = None
    documents: Texts | None = None


class Document(Struct):
    text: str


class RerankRequest(_Body, kw_only=True):
    query: str
    documents: Annotated[list[str | Document], Meta(min_length=1, max_length=MAX_TEXTS)]
    top_n: Count = 0  # all
    return_documents: bool = True
    max_tokens_per_doc: PositiveCount | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = -1  # as Cohere and Jina do


class PoolingUsage(Struct):
    prompt_tokens: int
    total_tokens: int


class Embedding(Struct, tag_field="object", tag="embedding"):
    index: int
    embedding: list[float] | str


class Score(Struct, tag_field="object", tag="score"):
    index: int
    score: float


class Classification(Struct):
    index: int
    label: str
    probs: list[float]
    num_classes: int


class _List(Struct, kw_only=True, tag_field="object", tag="list"):
    id: str
    created: int
    model: str
    usage: PoolingUsage


class Embeddings(_List, kw_only=True):
    data: list[Embedding]


class Scores(_List, kw_only=True):
    data: list[Score]


class Classifications(_List, kw_only=True):
    data: list[Classification]


class Ranked(Struct, omit_defaults=True):
    index: int
    relevance_score: float
    document: Document | None = None


class Ranking(_List, kw_only=True):
    results: list[Ranked]


def _embed(body: EmbeddingsRequest, context: Context) -> PoolingReply:
    def written(vector: Vectors) -> Any:
        if body.encoding_format == "base64":
            return base64.b64encode(vector.astype(VECTOR_DTYPE).tobytes()).decode()
        return msgspec.Raw(encode(vector.tolist()))  # one at a time, to share the GIL

    def answer(vectors: Vectors, tokens: int) -> Embeddings:
        data = [Embedding(index, written(vector)) for index, vector in enumerate(vectors)]
        return Embeddings(data=data, **_about("embd", context, tokens))

    job = _builder(body, context).vectors(body.inputs(), "input")
    return PoolingReply(job, body.priority, answer)


def _classify(body: ClassifyRequest, context: Context) -> PoolingReply:
    builder = _builder(body, context)
    labels = builder.pooling.labels

    def answer(vectors: Vectors, tokens: int) -> Classifications:
        data = [
            Classification(index, labels[row.argmax()], row.tolist(), len(labels))
            for index, row in enumerate(vectors)
        ]
        return Classifications(data=data, **_about("classify", context, tokens))

    return PoolingReply(builder.vectors(body.inputs(), "input"), body.priority, answer)


def _score(body: ScoreRequest, context: Context) -> PoolingReply:
    def texts(name: str) -> list[str]:
        if (given := getattr(body, name)) is None:
            raise bad_field(name, "required")
        return [given] if isinstance(given, str) else list(given)

    def answer(scores: Vectors, tokens: int) -> Scores:
        data = [Score(*each) for each in enumerate(scores.tolist())]
        return Scores(data=data, **_about("score", context, tokens))

    is_newer = body.queries is not None or body.documents is not None
    if is_newer and (body.text_1 is not None or body.text_2 is not None):
        raise bad_field("queries", "give text_1 and text_2, or queries and documents")
    names = ("queries", "documents") if is_newer else ("text_1", "text_2")
    job = _builder(body, context).scores(texts(names[0]), texts(names[1]), names)
    return PoolingReply(job, body.priority, answer)


def _rerank(body: RerankRequest, context: Context) -> PoolingReply:
    texts = [each if isinstance(each, str) else each.text for each in body.documents]

    def answer(scores: Vectors, tokens: int) -> Ranking:
        best = (-scores).argsort(kind="stable")[: body.top_n or None].tolist()
        results = [
            Ranked(i, float(scores[i]), Document(texts[i]) if body.return_documents else None)
            for i in best
        ]
        return Ranking(results=results, **_about("rerank", context, tokens))

    builder, names = _builder(body, context), ("query", "documents")
    job = builder.scores([body.query], texts, names, body.max_tokens_per_doc)
    return PoolingReply(job, body.priority, answer)


def _builder(body: _Body, context: Context) -> PoolingBuilder:
    assert context.served and context.served.checkpoint.pooling
    return PoolingBuilder(context.served.checkpoint.pooling, context.builder, body)


def _about(kind: str, context: Context, tokens: int) -> JsonObject:
    return {
        "id": f"{kind}-{context.request_id}",
        "created": int(time.time()),
        "model": context.model,
        "usage": PoolingUsage(tokens, tokens),
    }


_SCORING = "score", "embed"  # an embedder scores by the cosine
ENDPOINTS = [
    Endpoint(path, summary, body, answer, prepare, tasks=tasks)
    for paths, summary, body, answer, prepare, tasks in (
        (["/v1/embeddings"], "Texts to vectors", EmbeddingsRequest, Embeddings, _embed, ("embed",)),
        (
            ["/v1/rerank", "/v2/rerank", "/rerank"],
            "Order documents",
            RerankRequest,
            Ranking,
            _rerank,
            _SCORING,
        ),
        (["/score", "/v1/score"], "Score pairs of texts", ScoreRequest, Scores, _score, _SCORING),
        (["/classify"], "Label texts", ClassifyRequest, Classifications, _classify, ("classify",)),
    )
    for path in paths
]
