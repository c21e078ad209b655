"""Compiles the kernels for a GPU that need not be there, and prints what each one uses, as JSON.

It is a program because Triton decides once, on import, whether it compiles or interprets.
Usage: compile_kernels.py CAPABILITY CASE...
A case is DTYPE:HEADS:KV_HEADS:DIM, with `:fp8` after it for such KV; or DTYPE:FORM, for weights;
or DTYPE:delta or DTYPE:mamba, for a recurrent layer;
or DTYPE:latent:LINEAGE:HEADS, with `:fp8` after it for such a cache.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

from batonkv.checkpoint.hybrid import Recurrence
from batonkv.kernels import gpu
from batonkv.kernels.backend import FP8, Batch, Experts, SamplingBatch
from batonkv.kernels.gpu import scaled
from batonkv.kernels.gpu.backend import Chip
from batonkv.kernels.gpu.flash import FlashAttention, FlashBackend
from batonkv.kernels.gpu.flash_paged import PagedAttention
from batonkv.kernels.hybrid_choice import hybrid_kernels, trial_layer
from batonkv.kernels.latent import Norm, Rotary
from batonkv.kernels.latent_choice import latent_kernels
from batonkv.kernels.mixture import Clamp, Routing
from batonkv.kernels.reference import PlainMatrix
from batonkv.kernels.scattered import scattered_batch

sys.path.append(str(Path(__file__).parents[1]))
from support.forms import FORMS

CHIPS = {80: Chip(108, 163 * 1024), 89: Chip(58, 99 * 1024), 90: Chip(132, 227 * 1024)}
RECURRENCES = {
    "delta": Recurrence(True, 16, 32, 128, 128, 4),
    "mamba": Recurrence(False, 8, 128, 128, 64, 4),
}
# The latent; a head's plain key and its value; the indexer's heads.
LATENTS = {
    "deepseek": (512, 128, 128, 64),
    "glm": (512, 192, 256, 32),
    "mistral": (256, 64, 128, 0),
}
LAYERS, BLOCK_SIZE, INNER, VOCAB = 32, 16, 14336, 128256


class AbsentGpu:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def compile_instead_of_launching(capability):
    """Return a dictionary that collects the compiled kernels."""
    triton.runtime.driver.set_active(AbsentGpu(capability))
    compiled, run = {}, triton.JITFunction.run

    def warm_up(self, *args, warmup, **kwargs):
        kernel = run(self, *args, warmup=True, **kwargs)
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = warm_up
    return compiled


def launch_attention(
    backend, dtype, kv_dtype, heads, kv_heads, dim, sequences, query, context, window=None
):
    def ints(count):  # at an address whose alignment changes from step to step
        return torch.zeros(sequences + count, dtype=torch.int32)[sequences:]

    tokens = sequences - 1 + query
    per_token = ints(tokens), ints(tokens), ints(tokens)
    per_sequence = ints(sequences + 1), ints(sequences), ints(sequences)
    batch = Batch(*per_token, *per_sequence, ints(context), query, context, context)
    kv = torch.empty(2, kv_heads, LAYERS, 2, BLOCK_SIZE, dim, dtype=kv_dtype)[:, :, query % LAYERS]
    qkv = torch.empty(tokens, (heads + 2 * kv_heads) * dim, dtype=dtype)
    queries = backend.rotate_and_store(qkv, torch.empty(context, dim), kv, batch)
    backend.attention(queries, kv, batch, dim**-0.5, window)
    backend.paged_attention(queries, kv, batch, dim**-0.5, window)
    if dim == 256:  # as in the families that cap their scores
        backend.attention(queries, kv, batch, dim**-0.5, window, softcap=float(context))


def launch_others(backend, dtype, rows):
    x = torch.empty(rows, 4096, dtype=dtype)
    backend.rms_norm(x, torch.empty(4096), 1e-5)
    backend.rms_norm(x, torch.empty(4096), 1e-5, add=x)
    for activation in ("silu", "gelu_tanh"):
        backend.gated_activation(torch.empty(rows, 2 * INNER, dtype=dtype), activation)
    backend.norm_heads(x, torch.empty(24, 128), 1e-6)
    # Qwen3-30B-A3B's experts, with few tokens for each and with many.
    gate_up, down = (
        PlainMatrix(torch.empty(1, dtype=dtype).expand(128, *shape), None)  # packing would fill it
        for shape in [(1536, 2048), (2048, 768)]
    )
    for tokens in rows, 1000 + rows:
        hidden, scores = (torch.empty(tokens, width, dtype=dtype) for width in (2048, 128))
        backend.mix_experts(hidden, scores, Experts(gate_up, down, 8, True, "silu"))
    floats, ints, keys = (
        torch.empty(2 * rows, dtype=t)[rows:] for t in (torch.float32, torch.int32, torch.int64)
    )
    backend.copy_blocks(torch.empty(2, 8, LAYERS, 2, BLOCK_SIZE, 128, dtype=dtype), ints, ints)
    draws = SamplingBatch(floats, ints, floats, floats, keys, rows > 1, rows > 2)
    backend.sample(torch.empty(rows, VOCAB), draws)


def launch_quantized(backend, dtype, form, rows):
    weight = form.random(256, 4096, dtype, torch.Generator())
    matrix, x = (
        backend.pack(weight, torch.empty(256, dtype=dtype)),
        torch.empty(rows, 4096, dtype=dtype),
    )
    backend.embed(matrix, torch.empty(2 * rows, dtype=torch.int32)[rows:])
    backend.linear(x, matrix)
    if form.element == "fp8":
        scaled.linear(x, weight, None)


def launch_quantized_experts(backend, dtype, form, rows):
    gate_up, down = (
        backend.pack_experts([form.random(*shape, dtype, torch.Generator())] * 8)
        for shape in [(512, 512), (512, 256)]
    )
    hidden, scores = (torch.empty(rows, width, dtype=dtype) for width in (512, 8))
    backend.mix_experts(hidden, scores, Experts(gate_up, down, 2, True, "silu"))


def launch_lineages(backend, dtype, rows):
    """gpt-oss's sinks and gate, GLM's rotary and router, and Gemma 4's largest heads."""
    batch, _ = scattered_batch([(70 + rows, 1 + rows), (9, 1)])
    for heads, kv_heads, dim, turned in (64, 8, 64, 64), (96, 8, 128, 64), (32, 4, 512, 512):
        kv, sinks = torch.empty(2, kv_heads, 2, BLOCK_SIZE, dim, dtype=dtype), torch.empty(heads)
        for own in kv, kv[:, :0]:
            qkv = torch.empty(rows + 2, (heads + 2 * own.shape[1]) * dim, dtype=dtype)
            queries = backend.rotate_and_store(qkv, torch.empty(99, turned), own, batch)
        backend.attention(queries, kv, batch, 0.1, 128, sinks=sinks if dim == 64 else None)
    x, scores = (torch.empty(rows, width, dtype=dtype) for width in (256, 160))
    matrices = [backend.pack_experts(torch.empty(160, n, 256, dtype=dtype)) for n in (512, 256)]
    routing = Routing(True, torch.empty(160), 8, 4, torch.empty(160))
    biases = torch.empty(160, 512), torch.empty(160, 256)
    experts = Experts(*matrices, 8, True, "silu", routing, Clamp(7.0, 1.702), biases)
    backend.mix_experts(x, scores, experts)


def launch_recurrence(backend, dtype, r, sequences, query):
    ops, rows = hybrid_kernels(backend), sequences * query
    layer = trial_layer(r, torch.empty, backend.device)
    batch, _ = scattered_batch([(query, query)] * sequences)
    unaligned = torch.zeros(sequences + rows, dtype=torch.int32)
    batch = replace(batch, state_reads=unaligned[rows:], state_writes=unaligned[sequences:])
    states, tails = (torch.empty(2, r.heads, *shape) for shape in r.cache().shapes)
    x = torch.empty(rows, r.heads * (sum(r.widths) + r.widths[2]), dtype=dtype)
    scanned = ops.scan(ops.convolve(x, layer, tails, batch), x, layer, states, batch)
    ops.gated_norm(scanned, x, layer)


def launch_latent(backend, dtype, kv_dtype, lineage, heads, lengths):
    (rank, plain, value, index_heads), ops = LATENTS[lineage], latent_kernels(backend)
    batch, _ = scattered_batch(lengths)
    matrices = ops.pack(*(torch.empty(heads, dim, rank, dtype=dtype) for dim in (plain, value)))

    def rows(width):
        return torch.empty(len(batch.slots), width, dtype=dtype)

    def stored(norm, dim, start):
        cache = torch.empty(len(batch.block_table) + 3, 2, BLOCK_SIZE, dim, dtype=kv_dtype)[:, 1]
        ops.store(rows(dim), norm, Rotary(torch.empty(1, 64), True, dim, start), cache, batch)
        return cache

    latents, chosen = stored(Norm(rank, 1e-6), rank + 64, rank), None
    turning = Rotary(torch.empty(1, 64), True, plain + 64, plain, torch.empty(1))
    queries = ops.turn(rows(heads * turning.dim), turning, batch)
    if index_heads:
        keys = stored(Norm(128, 1e-6, torch.empty(2, 128)), 128, 0)
        chosen = ops.choose(rows(index_heads * 128), rows(index_heads), keys, batch, 32)
    ops.attend(queries, matrices, latents, batch, 0.1, chosen)


def launches_of(backend, case):
    """Two functions: one launches every kernel of the case, and the other the same at new sizes."""
    name, *rest = case.split(":")
    dtype = getattr(torch, name)
    if rest == ["lineages"]:
        return tuple(partial(launch_lineages, backend, dtype, rows) for rows in (3, 16))
    if rest[0] == "latent":
        sizes = dtype, FP8 if rest[3:] else dtype, rest[1], int(rest[2])

        def steps(*each):
            for lengths in each:
                launch_latent(backend, *sizes, lengths)

        first = partial(steps, [(139, 139), (35, 35), (1, 1)], [(139, 1), (35, 1), (1, 1)])
        return first, partial(steps, [(64, 1)], [(512, 16)] * 16, [(256, 128), (48, 1)])
    if recurrence := RECURRENCES.get(rest[0]):
        scan = partial(launch_recurrence, backend, dtype, recurrence)
        return partial(scan, 3, 5), lambda: (scan(1, 1), scan(16, 1), scan(4, 64))
    if form := FORMS.get(rest[0]):
        launch = launch_quantized_experts if rest[1:] == ["experts"] else launch_quantized

        def with_rows(*counts):
            for rows in counts:
                launch(backend, dtype, form, rows)

        return partial(with_rows, 3, 300), partial(with_rows, 1, 16, 100, 1024)

    sizes = dtype, FP8 if rest[3:] else dtype, *map(int, rest[:3])

    def first():
        launch_attention(backend, *sizes, sequences=3, query=5, context=70)
        launch_attention(backend, *sizes, sequences=3, query=50, context=70)
        launch_others(backend, dtype, rows=3)

    def later():
        for sequences, query, context, window in [
            (1, 1, 1, 1),
            (1, 16, 16, None),
            (1, 64, 64, 16),
            (16, 1, 4096, 4096),
            (16, 32, 512, None),
            (256, 300, 131072, 1023),
        ]:
            launch_attention(backend, *sizes, sequences, query, context, window)
            launch_others(backend, dtype, rows=min(sequences, 16))

    return first, later


def resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    ptx = kernel.asm["ptx"]
    return {
        "kernel": kernel.name,
        "registers": int(registers),
        "spilled_bytes": int(stack),
        "shared_bytes": kernel.metadata.shared,
        "tensor_cores": "wgmma" if "wgmma.mma_async" in ptx else "mma" if "mma.sync" in ptx else "",
        "prefetches": "cp.async.cg.shared.global" in ptx,  # asynchronous loads of 16 bytes
    }


def kernels_in_source():
    source = "".join(path.read_text() for path in Path(gpu.__file__).parent.glob("*.py"))
    return re.findall(r"(\w+)\[\(.*\)\]\(", source)  # whatever is launched: name[(grid)](


def main(capability, shapes):
    compiled = compile_instead_of_launching(capability)
    scaled._multiplies = lambda *form: False  # so that every matrix goes to Triton
    scaled._scaled_product = lambda x, *rest: x
    paged = PagedAttention(lambda queries, *args, **kwargs: queries, "lengths")
    flash = FlashAttention(paged.function, None, paged)
    backend = FlashBackend(torch.device("cpu"), CHIPS[capability], flash, 2**25)
    report = {"shared_limit": CHIPS[capability].shared_bytes, "recompiled": [], "kernels": []}
    for shape in shapes:
        (first, later), known = launches_of(backend, shape), len(compiled)
        first()
        report["kernels"] += [resources(k) | {"shape": shape} for k in [*compiled.values()][known:]]
        known = len(compiled)
        later()
        report["recompiled"] += [kernel.name for kernel in [*compiled.values()][known:]]
    print(json.dumps(report | {"defined": kernels_in_source()}))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
