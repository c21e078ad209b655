"""Watching one run of a model's class, to learn how it attends and which parts it uses."""

from collections import defaultdict
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import eager_mask

from .classes import UnservableError, attend_with, is_experts
from .masks import window_of

_NAME = "batonkv_survey"
_TOKENS = 4
_HELD_KINDS = {"full_attention", "sliding_attention", "attention", "mlp", "moe"}
_HARMLESS_TENSORS = {"position_ids", "cache_position", "input_ids", "token_type_ids"}


@dataclass(frozen=True)
class AttentionCall:
    module: str
    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    scale: float
    window: int | None
    softcap: float | None


class Reading(NamedTuple):
    """A tensor as a module found it. Two that are equal had the same values."""

    tensor: int
    version: int  # it counts the changes in place
    shape: torch.Size


@dataclass
class Survey:
    """Modules go by their names, so that it holds for every instance of the class."""

    length: int  # the longest context that it answers for
    attention: list[AttentionCall] = field(default_factory=list)  # in the order of the calls
    used: set[str] = field(default_factory=set)
    rows_per_token: dict[str, float] = field(default_factory=dict)  # over all of a module's calls
    # Of modules that are called once, with one tensor.
    sole_input: dict[str, Reading] = field(default_factory=dict)
    takes_each_token: set[str] = field(default_factory=set)  # their rows are a step's, in order
    keywords: dict[str, dict[str, Any]] = field(default_factory=dict)  # of those that rotate
    experts_per_token: dict[str, int] = field(default_factory=dict)
    trunk: str = ""  # the part that turns tokens into hidden states
    trunk_output: Any = None  # the type of what that returns
    head: str = ""  # the product that gives the logits
    hidden_size: int = 0
    vocab_size: int = 0


@dataclass
class _Watching:
    survey: Survey
    names: dict[nn.Module, str]
    masks: list[tuple[Tensor, Callable[..., Tensor]]] = field(default_factory=list)
    windows: dict[int, int | None] = field(default_factory=dict)  # by a mask's place in that list


_watching = ContextVar[_Watching]("watching")


@torch.no_grad()  # in inference mode, tensors have no version
def survey_of(network: Any, length: int) -> Survey:
    text = network.config.get_text_config(decoder=True)
    if kinds := sorted(set(map(str, getattr(text, "layer_types", None) or ())) - _HELD_KINDS):
        raise UnservableError(f"its {kinds[0]} layers need more than keys, values and a window")
    survey, names = Survey(length), {module: name for name, module in network.named_modules()}

    given = defaultdict[str, list[Any]](list)

    def entered(module: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        given[names[module]] += [*arguments, *keywords]
        match given[names[module]]:
            case [Tensor() as x]:
                survey.sole_input[names[module]] = Reading(id(x), x._version, x.shape)
            case _:
                survey.sole_input.pop(names[module], None)
        if "position_embeddings" in keywords and len(arguments) <= 1:
            survey.keywords[names[module]] = keywords
        if is_experts(module) and len(arguments) == 3:  # rows, their experts, and the shares
            survey.experts_per_token[names[module]] = arguments[1].shape[-1]
        if isinstance(module, PreTrainedModel) and not survey.trunk:
            survey.trunk = names[module]

    def left(module: nn.Module, arguments: object, output: Any) -> None:
        if survey.trunk and names[module] == survey.trunk:
            survey.trunk_output, survey.hidden_size = type(output), output[0].shape[-1]

    hooks = [module.register_forward_pre_hook(entered, with_kwargs=True) for module in names]
    hooks += [module.register_forward_hook(left) for module in names]
    _watching.set(_Watching(survey, names))
    attend_with(network, _NAME)
    output = network(input_ids=torch.arange(_TOKENS)[None] + 3, use_cache=False)
    attend_with(network, "eager")
    for hook in hooks:
        hook.remove()
    if not survey.attention:
        raise UnservableError("it does not attend through transformers' attention interface")
    if not survey.trunk:
        raise UnservableError("it has no base model that returns hidden states")
    survey.head = names.get(network.get_output_embeddings(), "")
    survey.vocab_size, survey.used = output.logits.shape[-1], set(given)
    for name, inputs in given.items():
        rows = [x.shape[:-1].numel() for x in inputs if isinstance(x, Tensor)]
        survey.rows_per_token[name] = sum(rows) / _TOKENS
        if set(rows) == {_TOKENS} and ".experts." not in name:  # an expert has them only by chance
            survey.takes_each_token.add(name)
    return survey


def _mask(mask_function: Callable[..., Tensor], **arguments: Any) -> Tensor:
    mask: Tensor = eager_mask(mask_function=mask_function, **arguments)
    _watching.get().masks.append((mask, mask_function))
    return mask


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    watching, (_, heads, tokens, dim) = _watching.get(), query.shape
    if options.get("s_aux") is not None:
        raise UnservableError("its attention has sinks")
    for name, option in options.items():
        if isinstance(option, Tensor) and name not in _HARMLESS_TENSORS:
            raise UnservableError(f"its attention takes {name} besides queries, keys and values")
    if len(query) != 1 or tokens != _TOKENS or key.shape[2] != _TOKENS:
        raise UnservableError("it attends to something other than the prompt's own tokens")
    call = AttentionCall(
        watching.names[module],
        *(heads, key.shape[1], dim, value.shape[-1]),
        scale=float(options.get("scaling") or dim**-0.5),
        window=_window(attention_mask, watching),
        softcap=options.get("softcap"),
    )
    watching.survey.attention.append(call)
    return value.new_zeros(1, tokens, heads, call.value_dim), None


def _window(mask: Tensor | None, watching: _Watching) -> int | None:
    if mask is None:
        raise UnservableError("its attention is not causal, as in an encoder")
    # A view of all of it will do, as Gemma 4 takes for the layers that share KV.
    index = next((i for i, (made, _) in enumerate(watching.masks) if mask.is_set_to(made)), None)
    if index is None:
        raise UnservableError("it makes or changes its own attention mask")
    if index not in watching.windows:
        watching.windows[index] = window_of(watching.masks[index][1], watching.survey.length)
    return watching.windows[index]


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, _mask)
