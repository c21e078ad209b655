"""The kinds of rotary position embedding, and the ways that config.json has spelled them."""

from typing import Annotated, Any, get_args

import msgspec

Size = Annotated[int, msgspec.Meta(gt=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]


class NotTunedError(ValueError):
    """Maths that the tuned tier lacks, and that transformers' class for the family has."""


class PlainRope(
    msgspec.Struct, frozen=True, forbid_unknown_fields=True, tag_field="rope_type", tag="default"
):
    rope_theta: Positive


class LinearRope(PlainRope, frozen=True, tag="linear"):
    factor: Positive


class Llama3Rope(PlainRope, frozen=True, tag="llama3"):
    factor: Positive
    low_freq_factor: Positive
    high_freq_factor: Positive
    original_max_position_embeddings: Size


class YarnRope(PlainRope, frozen=True, tag="yarn"):
    """The defaults are the YaRN paper's, which checkpoints rely on."""

    factor: Positive
    original_max_position_embeddings: Size
    beta_fast: Positive = 32
    beta_slow: Positive = 1
    truncate: bool = True
    attention_factor: Positive | None = None
    attn_factor: Positive = 1  # multiplies the gain, unless `attention_factor` replaces that
    mscale: float | None = None
    mscale_all_dim: float | None = None


Rope = PlainRope | LinearRope | Llama3Rope | YarnRope
_TYPES = [kind.__struct_config__.tag for kind in get_args(Rope)]


def parse_rope(given: Any, theta: Any, trained_tokens: Any) -> Rope:
    """`theta` and `trained_tokens` stand in for what `given` leaves out."""
    if not isinstance(given, dict):
        raise ValueError("rope_parameters and rope_scaling must be JSON objects")
    fields = {key: value for key, value in given.items() if value is not None}
    kind = fields.setdefault("rope_type", fields.pop("type", "default"))
    if kind not in _TYPES:
        raise NotTunedError(f"rope_type {kind!r} is not tuned; tuned: {_TYPES}")
    if fields.pop("partial_rotary_factor", 1) != 1:
        raise ValueError("partial_rotary_factor is not supported")
    fields.pop("finetuned", None)  # a note on how a YaRN model was trained
    if kind in ("llama3", "yarn"):
        fields.setdefault("original_max_position_embeddings", trained_tokens)
    try:
        rope: Rope = msgspec.convert({"rope_theta": theta} | fields, Rope)
    except msgspec.ValidationError as error:
        raise ValueError(f"rope_type {kind!r}: {error}") from None
    return rope
