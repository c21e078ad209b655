"""The arguments and results of `LLM`, under vLLM's names."""

from dataclasses import dataclass, fields
from os import PathLike
from typing import Any

from ..common.errors import RequestError, StartupError
from ..text.checked import check_values, convert
from ..text.logprobs import Logprob, PromptLogprobs, by_token, of_prompt
from ..text.options import Count, Options, Penalty, TopLogprobs
from ..text.reader import Delta
from ..text.request_builder import Job
from ..text.vocabulary import Vocabulary
from .settings import EngineSettings

_DTYPE_NAMES = {"half": "float16", "float": "float32"}
_MAY_BE_ZERO = ("speculative_tokens", "node_index")


def engine_settings(given: dict[str, Any]) -> EngineSettings:
    """`LLM`'s keyword arguments, checked as the command line checks its flags."""
    given = dict(given)
    given.pop("max_cpu_loras", None)  # an evicted adapter is read again from its file
    if unknown := given.keys() - {field.name for field in fields(EngineSettings)}:
        raise StartupError(f"{min(unknown)}: LLM has no such argument")
    if "dtype" in given:
        name = str(given["dtype"]).removeprefix("torch.")
        given["dtype"] = _DTYPE_NAMES.get(name, name)
    if given.get("kv_cache_dtype") == "fp8_e4m3":
        given["kv_cache_dtype"] = "fp8"
    if isinstance(config := given.get("speculative_config"), dict):
        paths = {key: str(value) for key, value in config.items() if isinstance(value, PathLike)}
        given["speculative_config"] = config | paths
    try:
        settings = convert(given, EngineSettings)
    except RequestError as error:
        raise StartupError(error.message) from None
    for name, value in given.items():
        if type(value) in (int, float) and not (value > 0 or (value == 0 and name in _MAY_BE_ZERO)):
            raise StartupError(f"{name}: {value} is too small")
    if settings.gpu_memory_utilization > 1:
        raise StartupError("gpu_memory_utilization: must be at most 1")
    return settings


def as_batch(given: Any, single: Any, element: type) -> list[Any]:
    """`given` is one item if it is a `single` or a list of `element`, and a batch otherwise."""
    if isinstance(given, single):
        return [given]
    items = list(given)
    return [items] if items and isinstance(items[0], element) else items


def text_or_ids(prompt: object) -> str | list[int]:
    if isinstance(prompt, dict):
        prompt = prompt.get("prompt_token_ids", prompt.get("prompt"))
    check_values(prompt, "prompt")
    return prompt if isinstance(prompt, str) else convert(prompt, list[int], "prompt")


class SamplingParams(Options, kw_only=True):
    """Checked when it is used. Where a sampling field is None, the model's default applies."""

    max_tokens: Count | None = 16
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logprobs: TopLogprobs | None = None
    prompt_logprobs: TopLogprobs | None = None


@dataclass(frozen=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None
    stop_reason: str | None


@dataclass(frozen=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: PromptLogprobs | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    finished: bool = True


def request_output(
    key: str, prompt: str | None, job: Job, choices: list[Delta], cached: int, prompt_only: bool
) -> RequestOutput:
    vocabulary, prompt_ids = job.reading.vocabulary, job.request.prompt
    prompt_logprobs: PromptLogprobs | None = None
    for choice in choices:
        if (scores := choice.tokens[0].prompt_logprobs) is not None:
            prompt_logprobs = list(of_prompt(prompt_ids, scores, vocabulary))
    if prompt_only:  # the engine sampled one token regardless
        choices = [Delta(choice.choice, (), finish="length") for choice in choices]
    outputs = [_completion(choice, vocabulary) for choice in choices]
    return RequestOutput(key, prompt, prompt_ids, prompt_logprobs, outputs, cached)


def _completion(choice: Delta, vocabulary: Vocabulary) -> CompletionOutput:
    scored = [(token.id, token.logprobs) for token in choice.tokens if token.logprobs]
    return CompletionOutput(
        index=choice.choice,
        text=choice.text,
        token_ids=[token.id for token in choice.tokens],
        cumulative_logprob=sum(scores.chosen for _, scores in scored) if scored else None,
        logprobs=[by_token(*pair, vocabulary) for pair in scored] or None,
        finish_reason=choice.finish,
        stop_reason=choice.stop,
    )
