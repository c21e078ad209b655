"""How close the engine comes to a GPU's limits, at Llama 3.1 8B's shapes with random weights.

Run it as `python -m batonkv.bench.gpu`. Without a GPU it runs at toy sizes on the CPU's kernels,
which shows that it still works, and measures nothing of interest.
"""

import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from itertools import cycle
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from msgspec.structs import replace

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.config import ModelShape
from ..engine.engine import Engine, load_engine
from ..engine.execution.loop import StepLoop
from ..engine.settings import EngineSettings
from ..kernels.backend import Backend, SamplingBatch
from ..kernels.choice import choose_backend, tune_backend
from ..kernels.gpu.race import device_seconds
from ..kernels.scattered import scattered_batch
from ..kernels.selfcheck import KernelUses
from ..protocol.generation import Request, Sampling
from ..scheduling.generation import Generations
from ..scheduling.scheduler import Scheduler
from ..scheduling.step import Chunk, SampleRequest, Step, StepResult

_DTYPE, _BLOCK_SIZE, _REPEATS = torch.bfloat16, 16, 20
_LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "hidden_act": "silu",
}
_TOY = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}


@dataclass(frozen=True)
class Sizes:
    square: int = 8192  # the side of the matrices that measure the limits
    attending: int = 64
    context: int = 2048
    prefill: int = 4096
    batch: int = 256
    prompt: int = 256
    output: int = 128


@dataclass(frozen=True)
class Row:
    measure: str
    milliseconds: float
    share: float
    of: str
    goal: float | None = None


def main(
    json_path: Annotated[Path | None, typer.Option("--json", help="Also write JSON here.")] = None,
    kernels: Annotated[str, typer.Option(help="auto, triton or flash-attn.")] = "auto",
) -> None:
    on_gpu = torch.cuda.is_available()
    sizes = Sizes() if on_gpu else Sizes(128, 2, 40, 48, 4, 8, 12)
    engine = _load(_LLAMA_8B if on_gpu else _LLAMA_8B | _TOY, sizes, kernels)
    device = engine.pool.device
    matrix = torch.randn(sizes.square, sizes.square, dtype=_DTYPE, device=device)
    rate = 2 * sizes.square**3 / _seconds(lambda: matrix @ matrix, device)
    large = matrix.repeat(8, 1)  # far past any cache
    bandwidth = 2 * large.nbytes / _seconds(large.clone, device)

    ops = choose_backend(engine.kernels, device, 1)
    tune_backend(ops, KernelUses(engine.config), _DTYPE, _BLOCK_SIZE, ranks=1)
    rows = [
        *_attention_rows(ops, engine.config, sizes, bandwidth, rate),
        _sampling_row(ops, engine.config.vocab_size, bandwidth),
        _decode_row(engine, sizes, bandwidth),
        _prefill_row(engine, sizes.prefill, rate),
        _busy_row(engine, sizes, hold_device=lambda: [matrix @ matrix for _ in range(30)]),
    ]
    name = torch.cuda.get_device_name(device) if on_gpu else "No GPU: toy sizes on a CPU"
    print(
        f"{name}, {engine.kernels} kernels: {bandwidth / 1e9:.0f} GB/s, {rate / 1e12:.3g} TFLOP/s"
    )
    print("\n| Measure | ms | Reached | Goal |\n|---|---|---|---|")
    for row in rows:
        goal = "" if row.goal is None else f"{row.goal:.0%}"
        print(f"| {row.measure} | {row.milliseconds:.3f} | {row.share:.0%} of {row.of} | {goal} |")
    if json_path:
        about = {"device": name, "torch": torch.__version__, "kernels": engine.kernels}
        limits = {"bytes_per_s": bandwidth, "flop_per_s": rate}
        json_path.parent.mkdir(parents=True, exist_ok=True)
        json_path.write_text(
            json.dumps(about | limits | {"rows": [asdict(row) for row in rows]}, indent=2)
        )
    if engine.fell_back:
        raise SystemExit("A self-check failed, so these figures are of a fallback.")


def _load(config: dict[str, Any], sizes: Sizes, kernels: str) -> Engine:
    blocks = 2 * sizes.batch * -(-(sizes.prompt + sizes.output) // _BLOCK_SIZE)
    settings = EngineSettings(
        kernels=kernels, load_format="dummy", num_blocks=blocks, max_num_seqs=sizes.batch
    )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        return load_engine(Checkpoint.open(Path(folder)), settings)


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    return device_seconds(work, device, _REPEATS)


def _attention_rows(
    ops: Backend[Any], config: ModelShape, sizes: Sizes, bandwidth: float, rate: float
) -> list[Row]:
    heads, kv_heads, dim = config.num_attention_heads, config.num_key_value_heads, config.head_dim

    def seconds(lengths: list[tuple[int, int]]) -> float:
        batch, blocks = scattered_batch(lengths, _BLOCK_SIZE, device=ops.device)
        shape = blocks, kv_heads, 4, 2, _BLOCK_SIZE, dim
        layers = cycle(torch.randn(shape, dtype=_DTYPE, device=ops.device).unbind(2))
        table = ops.pack(torch.randn(int(batch.token_ids.max()) + 1, heads * dim, dtype=_DTYPE))
        queries = ops.embed(table, batch.token_ids)
        return _seconds(lambda: ops.attention(queries, next(layers), batch, dim**-0.5), ops.device)

    decode = seconds([(sizes.context, 1)] * sizes.attending)
    prefill = seconds([(sizes.prefill, sizes.prefill)])
    turn, prefix = sizes.prefill // 64 or 2, 8 * sizes.prefill
    behind = seconds([(prefix + turn, turn)])
    read = sizes.attending * sizes.context * 2 * kv_heads * dim * _DTYPE.itemsize
    return [
        Row(
            f"Decode attention, {sizes.attending} sequences of {sizes.context} tokens",
            decode * 1e3,
            read / decode / bandwidth,
            "memory bandwidth",
            0.8,
        ),
        Row(
            f"Prefill attention, {sizes.prefill} tokens",
            prefill * 1e3,
            _attention_flops(config, sizes.prefill) / prefill / rate,
            "the multiply rate",
        ),
        Row(
            f"Attention, {turn} tokens behind {prefix}",
            behind * 1e3,
            4 * turn * prefix * heads * dim / behind / rate,
            "the multiply rate",
        ),
    ]


def _sampling_row(ops: Backend[Any], vocab: int, bandwidth: float) -> Row:
    logits, one = 3 * torch.randn(1, vocab, device=ops.device), torch.ones(1, device=ops.device)
    draws = SamplingBatch(one, 50 * one.int(), 0.9 * one, 0 * one, one.long(), True, True)
    seconds = _seconds(lambda: ops.sample(logits, draws), ops.device)
    share = logits.nbytes / seconds / bandwidth
    return Row("Sampling with top-k and top-p", seconds * 1e3, share, "memory bandwidth")


def _decode_row(engine: Engine, sizes: Sizes, bandwidth: float) -> Row:
    config, (seconds, _) = engine.config, _generate(engine, 1, sizes)
    weights = (
        config.num_hidden_layers * _layer_weights(config) + config.vocab_size * config.hidden_size
    )
    share = weights * _DTYPE.itemsize / seconds / bandwidth
    return Row("Decode step, one sequence", seconds * 1e3, share, "memory bandwidth", 0.7)


def _prefill_row(engine: Engine, tokens: int, rate: float) -> Row:
    config, blocks = engine.config, list(range(engine.limits.blocks_for(tokens)))
    prompt = random.Random(0).choices(range(config.vocab_size), k=tokens)
    draw = SampleRequest(Sampling(max_tokens=1, seed=0), choice=0, position=0)
    step = Step([Chunk(0, 0, prompt, blocks, draw)], num_tokens=tokens)
    seconds = statistics.median(engine.runner.launch(step).result().seconds for _ in range(7))
    layer = 2 * tokens * _layer_weights(config) + _attention_flops(config, tokens)
    share = config.num_hidden_layers * layer / seconds / rate
    return Row(f"Prefill, {tokens} tokens", seconds * 1e3, share, "the multiply rate", 0.6)


def _busy_row(engine: Engine, sizes: Sizes, hold_device: Callable[[], object]) -> Row:
    seconds, step = _generate(engine, sizes.batch, sizes)
    step = replace(step, chunks=[replace(c, tokens=[i]) for i, c in enumerate(step.chunks)])
    # Queued behind other work, a step never waits for the host, so its time is the device's alone.
    alone = []
    for _ in range(5):
        hold_device()
        alone.append(engine.runner.launch(step).result().seconds)
    share = statistics.median(alone) / seconds
    return Row(f"Device busy, {sizes.batch} sequences", seconds * 1e3, share, "the time", 0.95)


def _generate(engine: Engine, sequences: int, sizes: Sizes) -> tuple[float, Step]:
    """The mean wall time of a step in which every sequence decodes, and the middle such step."""
    scheduler, rng = Scheduler(engine.limits), random.Random(0)
    generations, full_steps = Generations(scheduler), []
    for index in range(sequences):
        prompt = rng.choices(range(engine.config.vocab_size), k=sizes.prompt)
        request = Request(prompt=prompt, sampling=Sampling(max_tokens=sizes.output, seed=index))
        scheduler.add(generations.start(str(index), request).leader)

    def complete(result: StepResult) -> None:
        step = scheduler.complete()
        generations.accept(result.sampled)
        if step.num_tokens == len(step.chunks) == sequences:
            full_steps.append((time.perf_counter(), step))

    loop = StepLoop(engine.runner, lambda: scheduler.plan(time.monotonic()), complete, overlap=True)
    while generations.active or loop.busy:
        loop.wait()
        loop.advance()
    seconds = (full_steps[-1][0] - full_steps[0][0]) / (len(full_steps) - 1)
    return seconds, full_steps[len(full_steps) // 2][1]


def _layer_weights(config: ModelShape) -> int:
    attention = 2 * (config.num_attention_heads + config.num_key_value_heads) * config.head_dim
    return config.hidden_size * (attention + 3 * config.intermediate_size)


def _attention_flops(config: ModelShape, tokens: int) -> int:
    """Of one layer: two products, over the half of all pairs that is causal."""
    return 2 * tokens**2 * config.num_attention_heads * config.head_dim


if __name__ == "__main__":
    typer.run(main)
