"""What a caller may ask of a generation, under vLLM's names, with each field's range."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from ..common.errors import StartupError
from .chat import JsonObject

MAX_CHOICES = 128
MAX_STOP_STRINGS = 256
MAX_STOP_LENGTH = 1024
MAX_BAD_WORDS = 256
MAX_TOP_LOGPROBS = 20
MAX_LISTED_TOKENS = 1024  # each is touched for every choice in every step

Count = Annotated[int, Meta(ge=0)]
PositiveCount = Annotated[int, Meta(ge=1)]
Temperature = Annotated[float, Meta(ge=0, le=1000)]
Share = Annotated[float, Meta(ge=0, le=1)]
TopK = Annotated[int, Meta(ge=-1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
RepetitionPenalty = Annotated[float, Meta(ge=0.001, le=1000)]
Bias = Annotated[float, Meta(ge=-100, le=100)]
TopLogprobs = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]
StopString = Annotated[str, Meta(max_length=MAX_STOP_LENGTH)]
StopStringList = Annotated[list[StopString], Meta(max_length=MAX_STOP_STRINGS)]
BadWord = Annotated[str, Meta(max_length=256, pattern=r"\S")]
Priority = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
CacheSalt = Annotated[str, Meta(max_length=1024)]


class StructuredOutputs(Struct, kw_only=True, forbid_unknown_fields=True):
    """Give exactly one."""

    json: JsonObject | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None
    grammar: str | None = None


class Options(Struct, kw_only=True, forbid_unknown_fields=True):
    """Where a sampling field is None, the model's default applies."""

    max_tokens: Count | None = None  # None runs to the end of the context
    min_tokens: Count = 0
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    seed: int | None = None
    temperature: Temperature | None = None
    top_k: TopK | None = None
    top_p: Share | None = None
    min_p: Share | None = None
    repetition_penalty: RepetitionPenalty | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: Annotated[dict[int, Bias], Meta(max_length=MAX_LISTED_TOKENS)] = {}
    bad_words: Annotated[list[BadWord], Meta(max_length=MAX_BAD_WORDS)] = []
    stop: StopString | StopStringList = []
    stop_token_ids: Annotated[list[int], Meta(max_length=MAX_LISTED_TOKENS)] = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    structured_outputs: StructuredOutputs | None = None
    thinking_token_budget: Count | None = None
    use_beam_search: bool = False
    length_penalty: Annotated[float, Meta(ge=-10, le=10)] = 1.0
    priority: Priority = 0
    cache_salt: CacheSalt = ""

    @property
    def stop_strings(self) -> list[str]:
        return list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))


class SamplingDefaults(Struct, frozen=True, omit_defaults=True):
    temperature: Temperature = 1.0
    top_k: TopK = 0
    top_p: Share = 1.0
    min_p: Share = 0.0
    repetition_penalty: RepetitionPenalty = 1.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0

    @classmethod
    def of_model(cls, generation_config: dict[str, Any]) -> "SamplingDefaults":
        given = {key: value for key, value in generation_config.items() if value is not None}
        try:
            return msgspec.convert(given, cls)
        except msgspec.ValidationError as error:
            raise StartupError(f"generation_config.json: {error}") from None

    def under(self, options: Options) -> "SamplingDefaults":
        """These defaults, but for the fields that `options` sets."""
        asked = {name: getattr(options, name) for name in self.__struct_fields__}
        return msgspec.structs.replace(self, **{k: v for k, v in asked.items() if v is not None})
