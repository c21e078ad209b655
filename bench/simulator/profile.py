"""What a step and a transfer cost on the simulated hardware."""

from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from ...common.errors import StartupError
from ...protocol.cluster import Rates
from ...scheduling.step import Step
from ..files import read_text

Rate = Annotated[float, Meta(ge=1, le=1e12)]
Seconds = Annotated[float, Meta(ge=0, le=60)]


class Profile(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    source: str | None = None  # where the figures came from
    prefill_tokens_per_s: Rate
    fetch_tokens_per_s: Rate
    decode_step_s: Annotated[float, Meta(ge=1e-6, le=60)]  # the shortest step
    decode_context_s: Seconds = 0.0  # for each token that a generating sequence attends to
    prefill_context_s: Seconds = 0.0  # for each pair of a prompt's token and one before it
    message_s: Annotated[float, Meta(ge=0, le=1)] = 0.0005  # from one process to another
    max_num_batched_tokens: Annotated[int, Meta(ge=1)] = 8192
    max_num_seqs: Annotated[int, Meta(ge=1)] = 256
    stream_gap_s: Seconds | None = 0.0  # as --stream-gap, whose default is None

    @property
    def rates(self) -> Rates:
        return Rates(self.prefill_tokens_per_s, self.fetch_tokens_per_s, self.decode_step_s)

    def step_s(self, step: Step) -> float:
        """Reading the weights or multiplying by them, whichever takes longer; then attention."""
        seconds = max(self.decode_step_s, step.num_tokens / self.prefill_tokens_per_s)
        for chunk in step.chunks:
            tokens = len(chunk.tokens)
            pair_s = self.decode_context_s if tokens == 1 else self.prefill_context_s
            seconds += pair_s * tokens * (chunk.start + tokens / 2)
        return seconds


DEFAULT_PROFILE = Profile(
    source="built in: round figures for one GPU a node, not measured",
    prefill_tokens_per_s=20_000,
    fetch_tokens_per_s=150_000,
    decode_step_s=0.025,
)


def read_profile(path: Path) -> Profile:
    try:
        profile = msgspec.json.decode(read_text(path), type=Profile, strict=False)
    except msgspec.DecodeError as error:
        raise StartupError(f"{path} is not a profile: {error}") from None
    source = f"{path.name}: {profile.source}" if profile.source else path.name
    return msgspec.structs.replace(profile, source=source)
