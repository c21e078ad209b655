"""Whether a model gives vectors rather than text, and how. sentence-transformers' files say."""

import glob
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from ..common.errors import RequestError, StartupError
from .families import Keys, architectures
from .files import read_json
from .general import transformers_config
from .rope import Size

T = TypeVar("T")
Runner = Literal["auto", "generate", "pooling"]
Convert = Literal["auto", "none", "embed", "classify"]
Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
Activation = Literal["identity", "sigmoid", "softmax", "tanh", "relu", "gelu", "normalize"]

MODULES_FILE = "modules.json"
CLASSIFIER = "ForSequenceClassification"
# Their positions begin after the padding token's id.
COUNTS_FROM_PADDING = "roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet"

_NO_TEXT_HEAD = re.compile(rf"((?<!LMHead)Model|ForMaskedLM|ForPreTraining|{CLASSIFIER})$")
_MODE_SWITCHES: dict[str, Mode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_VLLM_MODES: dict[str, Mode] = {"CLS": "cls", "MEAN": "mean", "LAST": "lasttoken"}
_ACTIVATIONS: dict[str, Activation] = {
    "Identity": "identity",
    "Sigmoid": "sigmoid",
    "Tanh": "tanh",
    "ReLU": "relu",
    "GELU": "gelu",
}
_PROBLEMS: dict[str, Activation] = {
    "regression": "identity",
    "multi_label_classification": "sigmoid",
}


class Dense(Struct, frozen=True):
    path: str  # of its folder, in the model's
    in_features: Size
    out_features: Size
    activation: Activation
    bias: bool = True
    use_residual: bool = False

    def __post_init__(self) -> None:
        if self.use_residual:
            raise ValueError("use_residual is not supported")


class Pooling(Struct, frozen=True, kw_only=True):
    """From a text's hidden states to its vector."""

    modes: tuple[Mode, ...]  # their results are joined
    dense: tuple[Dense, ...] = ()
    labels: tuple[str, ...] = ()  # of a classifier, whose vector is its head's logits
    width: int
    # What a request may change comes last, and is the router's work.
    activation: Activation
    activates: bool = True
    dimensions: int | None = None
    usual_tokens: int  # the length that it was trained for
    most_tokens: int  # that it has positions for
    truncates: bool = False
    lower_case: bool = False
    prompts: dict[str, str] = {}
    default_prompt: str = ""
    pools_prompt: bool = True

    @property
    def tasks(self) -> tuple[str, ...]:
        if not self.labels:
            return ("embed",)
        return ("score", "classify") if len(self.labels) == 1 else ("classify",)


class _PoolerConfig(Struct, forbid_unknown_fields=True):
    """--pooler-config. vLLM's releases have several names for two of these."""

    pooling_type: Literal["CLS", "MEAN", "LAST"] | None = None
    seq_pooling_type: Literal["CLS", "MEAN", "LAST"] | None = None
    use_activation: bool | None = None
    normalize: bool | None = None
    activation: bool | None = None
    softmax: bool | None = None
    dimensions: Size | None = None
    truncate: bool = False


class _Module(Struct):
    type: str
    path: Annotated[str, Meta(pattern=r"\A(\w[\w.-]*)?\Z")] = ""


class _PoolingModule(Struct):
    pooling_mode: Mode | tuple[Mode, ...] = ()
    include_prompt: bool = True


class _Inputs(Struct):
    max_seq_length: Size | None = None
    do_lower_case: bool = False
    modality_config: dict[str, Any] = {}


class _Usage(Struct):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    activation_fn: str | None = None
    truncate_dim: Size | None = None


class _Head(Struct):
    id2label: dict[int, str] = {}
    num_labels: Annotated[int, Meta(ge=1, le=2**20)] = 2
    problem_type: str | None = None
    sbert_ce_default_activation_function: str | None = None
    sentence_transformers: _Usage = msgspec.field(default_factory=_Usage)


def is_pooling(folder: Path, raw: Keys, runner: Runner, convert: Convert) -> bool:
    converted = convert in ("embed", "classify")
    if runner == "generate" and converted:
        raise StartupError(f"--runner generate cannot go with --convert {convert}")
    if runner != "auto":
        return runner == "pooling"
    headless = _NO_TEXT_HEAD.search(architectures(raw)[0]) and not raw.get("auto_map")
    return bool(converted or headless or (folder / MODULES_FILE).exists())


def read_pooling(
    fetch: Callable[..., Path], raw: Keys, positions: int, convert: Convert, overrides: Keys
) -> Pooling:
    """`fetch` downloads what matches its patterns, and returns the model's folder."""
    folder = fetch("*_config.json", "config_sentence_transformers.json")
    asked = _typed(overrides, _PoolerConfig, "--pooler-config")
    inputs = _read(next(folder.glob("sentence_*_config.json"), folder / "none"), _Inputs)
    usage = _read(folder / "config_sentence_transformers.json", _Usage)
    if "message" in inputs.modality_config:
        raise StartupError(f"{folder}: texts that go through a chat template are not supported")
    name = architectures(raw)[0]
    if name.endswith(CLASSIFIER) and convert != "embed":
        fields = _classifier(_typed(raw, _Head, folder / "config.json"), usage)
    elif convert == "classify":
        raise StartupError(f"--convert classify needs a class named …{CLASSIFIER}, not {name}")
    else:
        fields = _embedder(fetch, folder, raw)
    if kind := asked.seq_pooling_type or asked.pooling_type:
        if "labels" in fields:
            raise StartupError("--pooler-config: a classifier's head decides what it pools")
        fields["modes"] = (_VLLM_MODES[kind],)
    switches = asked.use_activation, asked.normalize, asked.activation, asked.softmax
    if given := [switch for switch in switches if switch is not None]:
        fields["activates"] = given[0]
    if raw.get("model_type") in COUNTS_FROM_PADDING:
        positions -= padding_id(raw) + 1
    prompts = {name: text or "" for name, text in usage.prompts.items()}
    hidden = raw.get("hidden_size") or getattr(transformers_config(raw), "hidden_size", 0)
    dense, pooled = fields.get("dense"), hidden * len(fields["modes"])
    return Pooling(
        **fields,
        width=dense[-1].out_features if dense else pooled or len(fields.get("labels", ())),
        dimensions=asked.dimensions or usage.truncate_dim,
        usual_tokens=min(inputs.max_seq_length or _tokenizer_limit(folder) or positions, positions),
        most_tokens=positions,
        truncates=asked.truncate,
        lower_case=inputs.do_lower_case,
        prompts=prompts,
        default_prompt=prompts.get(usage.default_prompt_name or "", ""),
    )


def wrong_task(model: str, pooling: Pooling | None, task: str) -> RequestError:
    able = " and ".join(pooling.tasks) if pooling else "generate"
    hint = "; --runner pooling makes it an embedder" * (task == "embed" and not pooling)
    message = f"model: {model} cannot {task}, only {able}{hint}"
    return RequestError(message, param="model", code="wrong_task")


def padding_id(raw: Keys) -> int:
    return padding if isinstance(padding := raw.get("pad_token_id"), int) else 1


def _classifier(head: _Head, usage: _Usage) -> Keys:
    labels = [label for _, label in sorted(head.id2label.items())]
    labels = labels or [f"LABEL_{index}" for index in range(head.num_labels)]
    usual: Activation = "sigmoid" if len(labels) == 1 else "softmax"
    activation = _PROBLEMS.get(head.problem_type or "", usual)
    stated = usage.activation_fn or head.sentence_transformers.activation_fn
    if len(labels) == 1 and (stated := stated or head.sbert_ce_default_activation_function):
        activation = _activation(stated)
    return {"modes": (), "labels": tuple(labels), "activation": activation}


def _embedder(fetch: Callable[..., Path], folder: Path, raw: Keys) -> Keys:
    if not (path := folder / MODULES_FILE).exists():
        name = architectures(raw)[0]
        decodes = "num_key_value_heads" in raw or name.endswith(("ForCausalLM", "LMHeadModel"))
        return {"modes": ("lasttoken" if decodes else "mean",), "activation": "normalize"}
    try:
        modules = _typed(json.loads(path.read_bytes()), list[_Module], path)
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {error}") from None
    kinds = " ".join(module.type.rpartition(".")[2] for module in modules)
    if not re.fullmatch("Transformer Pooling( Dense)*( Normalize)?", kinds) or modules[0].path:
        raise StartupError(
            f"{path} lists {kinds or 'nothing'}; what is served is a Transformer in the top "
            "folder, Pooling, any Dense modules, and perhaps Normalize"
        )
    fetch(*(f"{glob.escape(module.path)}/config.json" for module in modules[1:]))
    keys = read_json(path := folder / modules[1].path / "config.json")
    pooling = _typed(keys, _PoolingModule, path)
    modes = pooling.pooling_mode or tuple(m for key, m in _MODE_SWITCHES.items() if keys.get(key))
    return {
        "modes": (modes,) if isinstance(modes, str) else modes or ("mean",),
        "dense": tuple(_dense(folder, m.path) for m in modules if m.type.endswith("Dense")),
        "activation": "normalize",
        "activates": kinds.endswith("Normalize"),
        "pools_prompt": pooling.include_prompt,
    }


def _dense(folder: Path, name: str) -> Dense:
    keys = read_json(path := folder / name / "config.json")
    activation = _activation(str(keys.get("activation_function", "Tanh")))
    return _typed(keys | {"path": name, "activation": activation}, Dense, path)


def _activation(class_name: str) -> Activation:
    if activation := _ACTIVATIONS.get(class_name.rpartition(".")[2]):
        return activation
    raise StartupError(f"the activation {class_name} is not one of {', '.join(_ACTIVATIONS)}")


def _tokenizer_limit(folder: Path) -> int | None:
    path = folder / "tokenizer_config.json"
    limit = read_json(path).get("model_max_length") if path.exists() else None
    return limit if isinstance(limit, int) and limit > 0 else None


def _read(path: Path, kind: type[T]) -> T:
    return _typed(read_json(path) if path.exists() else {}, kind, path)


def _typed(value: object, kind: type[T], origin: object) -> T:
    try:
        return msgspec.convert(value, kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise StartupError(f"{origin}: {error}") from None
