"""What quantising costs: the mean KL divergence of the next token from the float32 model's.

python -m batonkv.bench.quality HuggingFaceTB/SmolLM2-135M-Instruct [--gguf FILE ...]

transformers runs every variant in float32, on dequantised weights. `--gguf` needs the gguf package.
"""

import argparse
import copy
import inspect
import json.decoder
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Annotated, Any

import torch
import typer
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from ..checkpoint.quantization import Rounding
from ..kernels.quantized import Quantized, quantize
from ..layers.rounding import Use, rounded
from .tables import print_table

_PASSAGE_TOKENS = 500
_MEGABYTE = 1e6


@dataclass
class Variant:
    name: str
    model: Any
    weight_bytes: int = 0
    new_cache: Callable[[], DynamicCache] = DynamicCache

    def logprobs(self, tokens: Tensor) -> Tensor:
        renamed = "cache" in inspect.signature(self.model.forward).parameters
        cache = {"cache" if renamed else "past_key_values": self.new_cache()}
        logits: Tensor = self.model(tokens[None], **cache).logits[0]
        return logits.log_softmax(-1)


class Fp8Cache(DynamicCache):
    def update(self, *arguments: Any, **named: Any) -> Any:
        keys, values = (x.clamp(-448, 448).to(torch.float8_e4m3fn).float() for x in arguments[:2])
        return super().update(keys, values, *arguments[2:], **named)


def passages(model: str, tokens: int) -> list[Tensor]:
    """Half prose and half code, both from Python's own library: its reference, and its source."""
    prose = "\n".join(topics[name] for name in ("execmodel", "objects", "types", "specialnames"))
    code = "\n".join(map(inspect.getsource, (json.decoder, argparse, inspect)))
    tokenizer = AutoTokenizer.from_pretrained(model)
    halves = [tokenizer.encode(text, verbose=False)[: tokens // 2] for text in (prose, code)]
    return [passage for half in halves for passage in torch.tensor(half).split(_PASSAGE_TOKENS)]


def quantised(plain: Any, rounding: Rounding) -> Variant:
    model, size = copy.deepcopy(plain), 0
    vocabulary = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    for name, weight in model.named_parameters():
        use: Use = "vocabulary" if any(weight is table for table in vocabulary) else "layer"
        held = rounded(weight, name, rounding, use, torch.bfloat16) if weight.ndim == 2 else weight
        if isinstance(held, Quantized):
            weight.copy_(held.dequantize())
        size += held.nbytes if isinstance(held, Quantized) or held.ndim == 1 else 2 * held.numel()
    return Variant(f"--quantization {rounding}", model, size)


def with_rounded_activations(variant: Variant) -> Variant:
    """Before each product, as a CPU's integer dot products need them."""

    def round_inputs(_: torch.nn.Module, inputs: tuple[Tensor]) -> Tensor:
        return quantize(inputs[0][0], "int8", torch.float32).dequantize()[None]

    model = copy.deepcopy(variant.model)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(round_inputs)
    return Variant("  and 8-bit activations", model)


def variants(plain: Any, files: list[Path], integers_only: bool) -> Iterator[Variant]:
    for variant in quantised(plain, "int8"), quantised(plain, "int4"):
        yield variant
        if not integers_only:
            yield with_rounded_activations(variant)
    if not integers_only:
        yield quantised(plain, "fp8")
        yield Variant("--kv-cache-dtype fp8", plain, new_cache=Fp8Cache)
    for file in files:
        model = AutoModelForCausalLM.from_pretrained(
            file.parent, gguf_file=file.name, dtype=torch.float32
        )
        yield Variant(file.name, model, file.stat().st_size)


@torch.no_grad()
def main(
    model: Annotated[str, typer.Argument(help="A hub name or a folder.")],
    gguf: Annotated[list[Path] | None, typer.Option(exists=True, help="To compare with.")] = None,
    tokens: Annotated[int, typer.Option(min=2, max=40_000)] = 20_000,
    integers_only: Annotated[bool, typer.Option(help="Of ours, only int8 and int4.")] = False,
) -> None:
    plain = Variant("float32", AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32))
    others = list(variants(plain.model, gguf or [], integers_only))
    texts = passages(model, tokens)
    sums = torch.zeros(len(others), dtype=torch.float64)
    for text in texts:
        right = plain.logprobs(text)
        odds = right.exp()
        sums += torch.stack([(odds * (right - other.logprobs(text))).sum() for other in others])
    count = sum(map(len, texts))
    rows = [
        (v.name, f"{v.weight_bytes / _MEGABYTE:.1f}" if v.weight_bytes else "", f"{kl:.5f}")
        for v, kl in zip(others, sums / count, strict=True)
    ]
    print_table([(f"{count:,} tokens", "Weights (MB)", "Mean KL divergence"), *rows])


if __name__ == "__main__":
    typer.run(main)
