"""A model's proof: prompts in chunks through the paged cache, against the class's plain forward."""

import inspect
import random
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers import Conv1D, DynamicCache

from ...kernels.backend import Batch
from .classes import UnservableError, is_experts
from .model import GeneralModel
from .survey import Survey

_BLOCK_SIZE = 16
# Each step's chunks, as (prompt, tokens). The second prompt ends at the last position there is.
_STEPS = [(0, 19), (1, 7)], [(1, 1), (0, 18)], [(0, 1), (1, 3)], [(0, 1), (1, 1)]
_LENGTHS = 39, 12
_BLOCKS = [3, 0, 2], [1]
_LOWEST_LOGPROB = -200  # some classes forbid tokens with a huge negative logit


class Trial:
    def __init__(self, survey: Survey) -> None:
        if survey.length < max(_LENGTHS):
            raise UnservableError(f"a context of {survey.length} tokens is too short to prove it")
        rng = random.Random(0)
        self._prompts = [rng.choices(range(survey.vocab_size), k=n) for n in _LENGTHS]
        self._offsets = 0, survey.length - _LENGTHS[1]

    @torch.inference_mode()
    def plain(self, network: Any) -> Tensor:
        """In float32 on the host, one prompt at a time. The first finds its own positions."""
        near, far = (torch.tensor([prompt]) for prompt in self._prompts)
        positions = torch.arange(far.shape[1])[None] + self._offsets[1]
        calls = {"input_ids": near}, {"input_ids": far, "position_ids": positions}
        small = {name: weight.float() for name, weight in _small_weights(network).items()}
        with _WidenedProducts():
            outputs = [
                torch.func.functional_call(network, small, (), call | {"use_cache": False})
                for call in calls
            ]
        return torch.cat([output.logits[0] for output in outputs])

    @torch.inference_mode()
    def paged(self, model: GeneralModel, **extra: Any) -> Tensor:
        device = model.backend.device
        pool = torch.zeros(model.kv_shape(4, _BLOCK_SIZE), dtype=model.dtype, device=device)
        rows: tuple[list[Tensor], list[Tensor]] = [], []
        for chunks in _STEPS:
            batch = self._batch([(i, len(rows[i]), count) for i, count in chunks], device)
            logits = model.logits(model.forward(batch, pool, **extra)).cpu()
            for (prompt, _), own in zip(chunks, logits.split([n for _, n in chunks]), strict=True):
                rows[prompt].extend(own)
        return torch.stack(rows[0] + rows[1])

    def _batch(self, chunks: list[tuple[int, int, int]], device: torch.device) -> Batch:
        """`chunks` are (prompt, first token, tokens)."""
        tokens = [(i, at) for i, start, count in chunks for at in range(start, start + count)]
        contexts, counts = [start + count for _, start, count in chunks], [c[2] for c in chunks]
        columns = {
            "token_ids": [self._prompts[i][at] for i, at in tokens],
            "positions": [self._offsets[i] + at for i, at in tokens],
            "slots": [_slot(_BLOCKS[i], at) for i, at in tokens],
            "query_starts": list(accumulate(counts, initial=0)),
            "context_lens": contexts,
            "table_starts": [i * len(_BLOCKS[0]) for i, _, _ in chunks],
            "block_table": [*_BLOCKS[0], *_BLOCKS[1]],
        }
        tensors: dict[str, Any] = {
            name: torch.tensor(values, dtype=torch.int32, device=device)
            for name, values in columns.items()
        }
        return Batch(**tensors, max_query_len=max(counts), max_context_len=max(contexts))


def _slot(blocks: list[int], position: int) -> int:
    return blocks[position // _BLOCK_SIZE] * _BLOCK_SIZE + position % _BLOCK_SIZE


def row_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """How far each token's logits are off, as a part of their spread. NaN counts as infinite."""
    rows = torch.stack([actual, expected]).float().log_softmax(-1).clamp(min=_LOWEST_LOGPROB)
    rows -= rows.mean(-1, keepdim=True)
    errors: Tensor = (rows[0] - rows[1]).norm(dim=-1) / rows[1].norm(dim=-1)
    return errors.nan_to_num(torch.inf)


def typical_error(errors: Tensor) -> Tensor:
    """The median token's, in the worse prompt: the one at far positions is the shorter."""
    return torch.stack([prompt.median() for prompt in errors.split(_LENGTHS)]).max()


def long_past(trunk: nn.Module, length: int) -> dict[str, Any]:
    """Arguments that give a trunk an empty cache which claims to hold `length` tokens."""

    class LongPast(DynamicCache):
        def get_seq_length(self, *_: Any, **__: Any) -> int:
            return length

        def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> Any:  # type: ignore[override]
            return keys, values

    names = inspect.signature(trunk.forward).parameters
    return {"cache" if "cache" in names else "past_key_values": LongPast()}


def _small_weights(network: nn.Module) -> dict[str, Tensor]:
    """Those that are not widened as they are used."""
    large = {
        id(weight)
        for module in network.modules()
        if isinstance(module, nn.Embedding | nn.Linear | Conv1D) or is_experts(module)
        for weight in module.parameters(recurse=False)
        if weight.ndim > 1
    }
    return {name: weight for name, weight in network.named_parameters() if id(weight) not in large}


class _WidenedProducts(TorchFunctionMode):
    """Computes in float32 with no float32 copy of the whole model."""

    _PRODUCTS = functional.linear, torch.addmm, torch.bmm, torch.matmul, Tensor.matmul

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in self._PRODUCTS:
            args = [each.float() if isinstance(each, Tensor) else each for each in args]
        result = func(*args, **kwargs or {})
        return result.float() if func is functional.embedding else result
