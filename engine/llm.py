"""A whole engine in the caller's process, for batches."""

import random
import time
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from os import PathLike
from typing import Any, TypeVar

import msgspec
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from ..checkpoint.opening import ModelSettings
from ..checkpoint.parallelism import Parallelism
from ..checkpoint.pooling import wrong_task
from ..common.errors import RequestError, StartupError
from ..images.settings import ImageSettings
from ..scheduling.generation import Generations
from ..scheduling.scheduler import Scheduler
from ..scheduling.step import StepResult
from ..text.chat import Chat, JsonObject, Message, Tool
from ..text.checked import bad_field, check_values, convert
from ..text.pooling import PoolingParams as PoolingParams
from ..text.reader import ChoiceReader, Delta, join_choices
from ..text.request_builder import Extras, Job, RequestBuilder
from ..text.tokenizer import Tokenizer
from .execution.loop import StepLoop
from .local_ranks import LocalRanks
from .offline import (
    RequestOutput,
    SamplingParams,
    as_batch,
    engine_settings,
    request_output,
    text_or_ids,
)
from .offline_adapters import LoraChoice, OfflineAdapters
from .offline_adapters import LoRARequest as LoRARequest
from .offline_images import OfflineImages, reading_images, with_its_images, with_urls
from .offline_pooling import OfflinePooling, PoolingMethods
from .opening import open_for_engine

Prompt = str | list[int] | JsonObject  # text, token ids, or {"prompt" or "prompt_token_ids": …}
Params = SamplingParams | Sequence[SamplingParams] | None
_Group = TypeVar("_Group", ModelSettings, ImageSettings)


@dataclass
class _Task:
    job: Job
    prompt: str | None
    params: SamplingParams
    readers: list[ChoiceReader] = field(default_factory=list)
    deltas: list[Delta] = field(default_factory=list)
    cached_tokens: int = 0


class LLM(PoolingMethods):
    """`settings` are the model's and the engine's flags, with underscores. Not thread-safe."""

    def __init__(
        self,
        model: str | PathLike[str],
        *,
        chat_template: str | None = None,
        seed: int | None = None,
        tensor_parallel_size: int = 1,
        **settings: Any,
    ) -> None:
        source, limits = _take(settings, ModelSettings), _take(settings, ImageSettings)
        wanted, self._ranks = engine_settings(settings), LocalRanks(tensor_parallel_size)
        weakref.finalize(self, self._ranks.close)
        self._seeds = random.Random(seed)  # for the prompts that bring none
        checkpoint = open_for_engine(str(model), source, wanted, Parallelism(tensor_parallel_size))
        tokenizer = Tokenizer.load(
            checkpoint.tokenizer_folder,
            chat_template,
            trust_remote_code=source.trust_remote_code,
            generates=not checkpoint.pooling,
        )
        builder = RequestBuilder.of_model(checkpoint, tokenizer, limits)
        if checkpoint.pooling:
            self._pooling = OfflinePooling(checkpoint, wanted, builder)
            self._builder, self.tier = builder, self._pooling.engine.tier
            return
        engine = self._ranks.load(checkpoint, source, wanted)
        if not engine.vision:
            builder = replace(builder, image_reader=None)
        self._builder = replace(builder, context_tokens=engine.limits.context_tokens)
        self.tier = engine.tier
        self._scheduler = Scheduler(engine.limits)
        self._generations = Generations(self._scheduler)
        self._images = OfflineImages(engine.vision, self._scheduler, self._generations)
        self._adapters = OfflineAdapters(
            engine.lora, self._scheduler.adapters, self._ranks.load_adapter, source.download_dir
        )
        self._steps = StepLoop(
            self._ranks.executor(engine),
            lambda: self._scheduler.plan(time.monotonic()),
            self._complete,
            overlap=engine.overlap,
        )
        self._tasks: list[_Task] = []  # of the batch in progress; a generation's key is its index

    def close(self) -> None:
        """End the other ranks' processes now, rather than when it is collected."""
        self._ranks.close()

    def get_default_sampling_params(self) -> SamplingParams:
        """With the values of the model's generation_config.json filled in."""
        return SamplingParams(**msgspec.structs.asdict(self._builder.defaults))

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoraChoice = None,
    ) -> list[RequestOutput]:
        """One result for each prompt, in order. Bad input raises `RequestError` before any work."""
        given = as_batch(prompts, str | dict, int)
        tasks = []
        for each, params in zip(given, self._for_each(sampling_params, len(given)), strict=True):
            prompt = text_or_ids(each)
            encoded = with_its_images(self._builder, prompt, each)
            (job,) = self._builder.completions([encoded], params, _extras(params))
            tasks.append(_Task(job, prompt if isinstance(prompt, str) else None, params))
        return self._run(tasks, lora_request, use_tqdm)

    def chat(
        self,
        messages: Sequence[JsonObject] | Sequence[Sequence[JsonObject]],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoraChoice = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[JsonObject] | None = None,
        chat_template_kwargs: JsonObject | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation or several. Thoughts and tool calls stay in the text."""
        conversations = as_batch(messages, dict, dict)
        functions = [tool.function for tool in convert(tools or [], list[Tool], "tools")]
        tasks = []
        for turns, params in zip(
            conversations, self._for_each(sampling_params, len(conversations)), strict=True
        ):
            check_values(turns := with_urls(turns), "messages")
            chat = Chat(
                messages=convert(turns, list[Message], "messages"),
                tools=functions,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                template_arguments=chat_template_kwargs or {},
            )
            job = reading_images(self._builder, RequestBuilder.chat, chat, params, _extras(params))
            job = Job(job.request, job.reading.as_text())
            tasks.append(_Task(job, self._builder.tokenizer.decode(job.request.prompt), params))
        return self._run(tasks, lora_request, use_tqdm)

    def _for_each(self, params: Params, count: int) -> list[SamplingParams]:
        if self._pooling:
            raise wrong_task("this model", self._pooling.pooling, "generate")
        if not isinstance(params, Sequence):
            params = [_checked(params or self.get_default_sampling_params())] * count
        elif len(params) == count:
            params = list(map(_checked, params))
        else:
            raise bad_field("sampling_params", f"{len(params)} were given for {count} prompts")
        seeds = [self._seeds.getrandbits(64) if one.seed is None else one.seed for one in params]
        return [msgspec.structs.replace(p, seed=s) for p, s in zip(params, seeds, strict=True)]

    def _run(
        self, tasks: list[_Task], lora: LoraChoice, show_progress: bool
    ) -> list[RequestOutput]:
        jobs = self._adapters.apply([task.job for task in tasks], lora)
        self._tasks = tasks = [
            replace(task, job=job) for task, job in zip(tasks, jobs, strict=True)
        ]
        # One adapter's prompts go together, so that it is loaded once.
        order = [(task.params.priority, task.job.request.adapter) for task in tasks]
        queue = deque(sorted(range(len(tasks)), key=order.__getitem__))
        active, scheduler = self._generations.active, self._scheduler
        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        try:
            with Progress(*columns, console=Console(stderr=True), disable=not show_progress) as bar:
                line = bar.add_task("Prompts", total=len(tasks))
                while queue or active:
                    # A few at a time, since planning a step reads the scheduler's whole queue.
                    while queue and len(scheduler.waiting) < scheduler.settings.max_num_seqs:
                        self._start(queue.popleft())
                    self._images.compute_one()
                    self._adapters.load_ordered()
                    self._steps.wait()
                    self._steps.advance()
                    bar.update(line, completed=len(tasks) - len(queue) - len(active))
        finally:  # after Ctrl-C too, the next batch finds the engine empty
            for key in list(active):
                self._generations.cancel(key)
            while self._steps.busy:
                self._steps.wait()
                self._steps.advance()
            self._tasks = []
        return [
            request_output(
                str(index),
                task.prompt,
                task.job,
                join_choices(task.deltas),
                task.cached_tokens,
                prompt_only=task.params.max_tokens == 0,
            )
            for index, task in enumerate(tasks)
        ]

    def _start(self, index: int) -> None:
        task = self._tasks[index]
        task.readers = [ChoiceReader(task.job.reading, choice) for choice in range(task.params.n)]
        self._scheduler.add(self._generations.start(str(index), task.job.request).leader)

    def _complete(self, result: StepResult) -> None:
        self._scheduler.complete(result.seconds, result.draft_seconds)
        for generation, tokens in self._generations.accept(result.sampled).items():
            if generation.failure:
                raise generation.failure
            task = self._tasks[int(generation.key)]
            task.cached_tokens = generation.leader.cached_tokens
            for token in tokens:
                reader = task.readers[token.choice]
                if not reader.finished:
                    task.deltas.append(reader.read(token))
                    if reader.finished:
                        self._generations.cancel(generation.key, token.choice)


def _take(keywords: dict[str, Any], kind: type[_Group]) -> _Group:
    given = {f.name: keywords.pop(f.name) for f in fields(kind) if f.name in keywords}
    paths = {name: str(value) for name, value in given.items() if isinstance(value, PathLike)}
    try:
        return convert(given | paths, kind)
    except RequestError as error:
        raise StartupError(error.message) from None


def _checked(params: object) -> SamplingParams:
    if not isinstance(params, SamplingParams):
        raise bad_field("sampling_params", f"must be SamplingParams, not {type(params).__name__}")
    given = msgspec.to_builtins(params, enc_hook=_plain)
    chosen = {name: value for name, value in given.items() if value is not None}
    check_values(chosen)
    return convert(chosen | {"max_tokens": given["max_tokens"]}, SamplingParams)


def _plain(value: object) -> object:
    """NumPy's and torch's numbers and arrays as Python's."""
    if not hasattr(value, "tolist"):
        raise bad_field("sampling_params", f"cannot hold a {type(value).__name__}")
    return value.tolist()


def _extras(params: SamplingParams) -> Extras:
    return Extras(logprobs=params.logprobs, prompt_logprobs=params.prompt_logprobs)
