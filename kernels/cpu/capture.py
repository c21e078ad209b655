"""Recording a forward's kernel calls once, to replay them as one native call.

While recording, no kernel runs, and activations are placeholders without memory. Afterwards each
gets a buffer, which it shares with those that are not needed at the same time.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, ClassVar

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode

from ..backend import Batch, Forward
from .library import Argument, Call, Library
from .memory import HugePages

# Besides kernels, a forward may ask about a tensor's form, and take views of it.
_QUESTIONS = {"__get__", "__len__", "dim", "is_contiguous", "numel", "size", "stride"}
_VIEWS = {"__getitem__", "flatten", "narrow", "reshape", "select", "unbind", "unflatten", "view"}
_GATING = {"linear", "add_low_rank"}  # the last argument of each is an activation, or 0


class NotReplayableError(Exception):
    """The forward does something that a replay would leave out."""


class Recording(TorchFunctionMode):
    """Collects this thread's kernel calls, and refuses any torch operation that computes."""

    current: ClassVar[ContextVar["Recording | None"]] = ContextVar("recording", default=None)

    def __init__(self, tokens: int) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self._tokens = tokens

    def record(self, forward: Forward, batch: Batch) -> Tensor:
        reset = self.current.set(self)
        try:
            with self:
                return forward(batch)
        finally:
            self.current.reset(reset)

    def add(self, kernel: str, rows: int, width: int, arguments: Sequence[Argument]) -> Tensor:
        if rows % self._tokens:
            raise NotReplayableError(f"{kernel} gets {rows} rows for {self._tokens} tokens")
        out = torch.empty(rows, width, dtype=torch.float32, device="meta")
        self.calls.append(Call(kernel, rows, (out, *arguments)))
        return out

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        if name in _QUESTIONS or (name == "empty" and kwargs.get("device") == "meta"):
            return function(*args, **kwargs)
        if name in _VIEWS:
            result = function(*args, **kwargs)
            view = result if isinstance(result, Tensor) else result[0]
            if view.untyped_storage() is args[0].untyped_storage():  # else it made a copy
                return result
        raise NotReplayableError(f"the forward calls torch's {name}")


class Replay:
    def __init__(
        self, library: Library, memory: HugePages, forward: Forward, largest: Batch
    ) -> None:
        self._library, self._largest = library, _tensors(largest)
        tokens = len(largest.token_ids)
        recording = Recording(tokens)
        result = recording.record(forward, largest)
        if not result.is_meta or len(result) != tokens:
            raise NotReplayableError("the forward does not return a kernel's row for each token")
        calls = _fuse_gates(recording.calls, result, library.panel_width)
        # Keeping the calls keeps alive the tensors whose addresses are in the program.
        self._calls, self._result = _give_buffers(calls, result, memory)
        self._program = b"".join(library.encode(call, tokens) for call in self._calls)

    def __call__(self, batch: Batch) -> Tensor:
        for given, whole in zip(_tensors(batch), self._largest, strict=True):
            if given.data_ptr() != whole.data_ptr() or given.numel() > whole.numel():
                raise ValueError("a batch must be leading slices of the one that was captured")
        tokens = batch.token_ids.numel()
        self._library.run(self._program, tokens, batch.context_lens.numel())
        return self._result[:tokens]


def _tensors(batch: Batch) -> list[Tensor]:
    return [value for value in vars(batch).values() if isinstance(value, Tensor)]


def _activations(arguments: Sequence[Argument]) -> Iterator[UntypedStorage]:
    """The placeholders among `arguments`. Views of one share its storage."""
    return (a.untyped_storage() for a in arguments if isinstance(a, Tensor) and a.is_meta)


def _fuse_gates(calls: list[Call], result: Tensor, panel_width: int) -> list[Call]:
    """Let a product apply a `gated_activation` that is the only reader of its output."""
    uses = Counter(_activations([result, *(a for call in calls for a in call.arguments)]))
    fused: list[Call] = []
    for call in calls:
        if call.kernel == "gated_activation" and fused and fused[-1].kernel in _GATING:
            out, x, width, activation = call.arguments
            product, *operands, gate = fused[-1].arguments
            assert isinstance(x, Tensor) and isinstance(width, int)
            private = x is product and uses[x.untyped_storage()] == 2
            if private and not gate and width % panel_width == 0:
                fused[-1] = Call(fused[-1].kernel, call.rows, (out, *operands, activation))
                continue
        fused.append(call)
    return fused


def _give_buffers(
    calls: list[Call], result: Tensor, memory: HugePages
) -> tuple[list[Call], Tensor]:
    """The calls and the result, with memory in place of every placeholder."""
    last_use = {a: index for index, call in enumerate(calls) for a in _activations(call.arguments)}
    last_use[result.untyped_storage()] = len(calls)
    buffers: dict[UntypedStorage, Tensor] = {}
    spare: dict[int, list[Tensor]] = defaultdict(list)
    for index, call in enumerate(calls):
        for out in _activations(call.arguments[:1]):  # unless it is the caller's own
            size = out.nbytes() // torch.float32.itemsize
            buffers[out] = spare[size].pop() if spare[size] else memory.zeros([size], torch.float32)
        for activation in dict.fromkeys(_activations(call.arguments)):
            if last_use[activation] == index:
                spare[len(buffers[activation])].append(buffers[activation])

    def placed(tensor: Tensor) -> Tensor:
        if not tensor.is_meta:
            return tensor
        buffer = buffers[tensor.untyped_storage()]
        if tensor.numel() != len(buffer):
            raise NotReplayableError("the forward takes a slice of an activation")
        return buffer.view(tensor.shape)

    return [
        call._replace(arguments=[placed(a) if isinstance(a, Tensor) else a for a in call.arguments])
        for call in calls
    ], placed(result)
