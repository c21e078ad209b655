"""Time the CPU kernels on a model's shapes, beside torch and beside the machine's limits.

python -m batonkv.bench.cpu_kernels HuggingFaceTB/SmolLM2-135M-Instruct
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal

import torch
import typer
from torch import Tensor

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.config import ModelConfig
from ..checkpoint.files import find_model
from ..common.machine import usable_cores
from ..engine.execution.memory import allocate_pool
from ..kernels.backend import FP8, Backend, Batch
from ..kernels.choice import choose_backend
from ..kernels.cpu.backend import CpuBackend
from ..kernels.cpu.library import Call
from ..kernels.cpu.memory import HugePages
from ..kernels.scattered import scattered_batch
from ..layers.loader import Target
from ..layers.weights import RandomWeights
from ..models.registry import blueprint_of

_BLOCK_SIZE = 16
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Case:
    """`part` of a step in which each of `sequences` computes the last `query` of `context`."""

    part: Literal["linear", "attention", "step"]
    sequences: int
    query: int
    context: int

    def batch(self) -> tuple[Batch, int]:
        return scattered_batch([(self.context, self.query)] * self.sequences, _BLOCK_SIZE)

    def work(self, c: ModelConfig) -> tuple[float, float]:
        """The 16- or 32-bit values that must be read, and the multiply-adds that must be done."""
        weights = c.num_hidden_layers * sum(n * k for n, k in _matrix_shapes(c))
        head = c.vocab_size * c.hidden_size
        per_head = 2 * c.num_hidden_layers * c.head_dim * self.sequences
        pairs = self.query * (self.context - (self.query - 1) / 2)
        linear = weights, weights * self.sequences * self.query
        attention = (
            per_head * c.num_key_value_heads * self.context,
            per_head * c.num_attention_heads * pairs,
        )
        step = linear[0] + attention[0] + head, linear[1] + attention[1] + head * self.sequences
        return {"linear": linear, "attention": attention, "step": step}[self.part]


CASES = [
    *(Case("linear", rows, 1, 1) for rows in (1, 2, 4, 8, 16, 32, 64, 512)),
    *(Case("attention", n, 1, context) for n, context in [(1, 2048), (8, 768), (32, 200)]),
    *(Case("attention", 1, query, context) for query, context in [(64, 768), (512, 2048)]),
    *(Case("step", n, 1, context) for n, context in [(1, 128), (8, 768), (32, 200)]),
    *(Case("step", 1, 512, context) for context in (512, 2048)),
]


def _matrix_shapes(c: ModelConfig) -> list[tuple[int, int]]:
    hidden, inner = c.hidden_size, c.intermediate_size
    q, kv = c.num_attention_heads * c.head_dim, c.num_key_value_heads * c.head_dim
    return [(q + 2 * kv, hidden), (hidden, q), (2 * inner, hidden), (hidden, inner)]


class Subject:
    """A backend with a model's worth of made-up weights and KV, so that caches cannot hold them."""

    def __init__(
        self,
        backend: Backend[Any],
        checkpoint: Checkpoint,
        dtype: torch.dtype,
        fp8_kv: bool = False,
    ) -> None:
        self._backend, self._config = backend, (config := checkpoint.family_config)
        self._model = blueprint_of(checkpoint, dummy=True).build(Target(backend, dtype, 2048))
        self._matrices = [
            (backend.pack(RandomWeights().take("matrix", *shape).to(dtype)), shape[1])
            for shape in _matrix_shapes(config) * config.num_hidden_layers
        ]
        shape = self._model.kv_shape(max(case.batch()[1] for case in CASES), _BLOCK_SIZE)
        self._pool = allocate_pool(shape, FP8 if fp8_kv else dtype, _CPU).copy_(
            torch.randn(shape[1:])
        )
        self._activations = torch.float32 if isinstance(backend, CpuBackend) else dtype

    def prepare(self, case: Case) -> Callable[[], Tensor]:
        ops, c, batch = self._backend, self._config, case.batch()[0]
        widths = {width for _, width in self._matrices}
        x = {n: torch.randn(len(batch.slots), n, dtype=self._activations) for n in widths}

        def linear(_: Batch) -> Tensor:
            for matrix, width in self._matrices:
                out = ops.linear(x[width], matrix)
            return out

        def attention(batch: Batch) -> Tensor:
            queries = x[c.num_attention_heads * c.head_dim]
            for kv in self._pool.unbind(2):
                out = ops.attention(queries, kv, batch, c.head_dim**-0.5)
            return out

        if case.part != "step":
            return partial(
                ops.capture(linear if case.part == "linear" else attention, batch), batch
            )
        forward = ops.capture(partial(self._model.forward, pool=self._pool), batch)
        return lambda: self._model.logits(forward(batch)[-case.sequences :])


def best_seconds(run: Callable[[], object], budget_s: float) -> float:
    times: list[float] = []
    while not times or sum(times) < budget_s:
        started = time.perf_counter()
        run()
        times.append(time.perf_counter() - started)
    return min(times)


def measure_limits(backend: CpuBackend, threads: int, budget_s: float) -> tuple[float, float]:
    """Bytes read from memory a second, and multiply-adds a second."""
    mebibytes, items, products = 1024, 16 * threads, 10**7
    memory = HugePages().zeros([mebibytes << 18], torch.float32).fill_(1)
    sums = torch.empty(max(mebibytes, items))
    read = partial(backend.library.run_once, Call("read_memory", mebibytes, (sums, memory)))
    multiply = partial(
        backend.library.run_once, Call("multiply_registers", items, (sums, products))
    )
    return (
        memory.nbytes / best_seconds(read, budget_s),
        items * products / best_seconds(multiply, budget_s),
    )


def main(
    model: Annotated[str, typer.Argument(help="A hub name or a folder; only its shapes are used.")],
    kernels: Annotated[str, typer.Option(help="cpu, or an instruction set: cpu-avx2.")] = "cpu",
    dtype: Literal["bfloat16", "float16", "float32"] = "bfloat16",
    threads: Annotated[int, typer.Option(min=1)] = usable_cores(),
    seconds: Annotated[float, typer.Option(help="How long to repeat each case.")] = 1.0,
    against_torch: Annotated[bool, typer.Option(help="Also time the reference.")] = True,
) -> None:
    checkpoint = Checkpoint.open(find_model(model, weights=False))
    config = checkpoint.family_config
    weights: torch.dtype = getattr(torch, dtype)
    backend = choose_backend(kernels, _CPU, threads)
    if not isinstance(backend, CpuBackend):
        raise typer.BadParameter("these are not the C++ kernels", param_hint="--kernels")

    def time_cases(backend: Backend[Any], dtype: torch.dtype) -> list[float]:
        subject = Subject(backend, checkpoint, dtype)
        return [best_seconds(subject.prepare(case), seconds) for case in CASES]

    bandwidth, rate = measure_limits(backend, threads, seconds)
    print(f"{backend.name}, {dtype}, {threads} threads: ", end="")
    print(f"{bandwidth / 1e9:.1f} GB/s, {2 * rate / 1e9:.0f} GFLOP/s", flush=True)
    ours = time_cases(backend, weights)
    # Which dtype torch is faster in depends on the processor and the case, so it gets the better.
    theirs = [
        time_cases(choose_backend("reference", _CPU, threads), each)
        for each in ({weights, torch.float32} if against_torch else ())
    ]
    print("\n| Part | Sequences | New tokens | Context | ms | Bandwidth | Multiply rate | Torch |")
    print("|---" * 8 + "|")
    for case, took, *torch_took in zip(CASES, ours, *theirs, strict=True):
        values, products = case.work(config)
        shares = values * weights.itemsize / bandwidth / took, products / rate / took
        print(
            f"| {case.part} | {case.sequences} | {case.query} | {case.context} | {took * 1e3:.1f} "
            f"| {shares[0]:.0%} | {shares[1]:.0%} |",
            f"{min(torch_took) / took:.1f}x |" if torch_took else "|",
        )


if __name__ == "__main__":
    typer.run(main)
