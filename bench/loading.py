"""The memory that a quantised checkpoint's weights take, while they load and after. Linux only.

python -m batonkv.bench.loading
"""

import json
import multiprocessing
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from safetensors.torch import save_file
from torch import Tensor

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.reading import ConfigOptions
from ..kernels.choice import choose_backend
from ..layers.loader import Target
from ..models.registry import blueprint_of
from .tables import print_table

_HIDDEN, _INNER, _KV, _VOCAB = 2048, 5632, 512, 4096  # so that no one matrix is much of the whole
_EXPERT_INNER = 768
_MIB = 2**20


def _bytes(*shape: int) -> Tensor:
    return torch.randint(256, shape, dtype=torch.uint8)


def _scales(*shape: int, size: float, dtype: torch.dtype) -> Tensor:
    return (size * (1 + torch.rand(shape))).to(dtype)


def _fp8(outputs: int, inputs: int) -> dict[str, Tensor]:
    scales = _scales(outputs // 128, inputs // 128, size=1e-4, dtype=torch.float32)
    codes = _bytes(outputs, inputs) & 0xF7  # never NaN
    return {"weight": codes.view(torch.float8_e4m3fn), "weight_scale_inv": scales}


def _int4(outputs: int, inputs: int) -> dict[str, Tensor]:
    scales = _scales(outputs, inputs // 32, size=1e-3, dtype=torch.bfloat16)
    return {"weight_packed": _bytes(outputs, inputs // 2).view(torch.int32), "weight_scale": scales}


def _nvfp4(outputs: int, inputs: int) -> dict[str, Tensor]:
    scales = _scales(outputs, inputs // 16, size=1, dtype=torch.float8_e4m3fn)
    codes = _bytes(outputs, inputs // 2)
    return {"weight": codes, "weight_scale": scales, "weight_scale_2": torch.tensor(1e-3)}


def _awq(outputs: int, inputs: int) -> dict[str, Tensor]:
    codes, zeros = (_bytes(n, outputs // 2).view(torch.int32) for n in (inputs, inputs // 128))
    scales = _scales(inputs // 128, outputs, size=1e-3, dtype=torch.float16)
    return {"qweight": codes, "qzeros": zeros, "scales": scales}


def _gptq(outputs: int, inputs: int) -> dict[str, Tensor]:
    codes = _bytes(inputs // 8, outputs * 4).view(torch.int32)
    order = torch.randperm(inputs, generator=torch.Generator().manual_seed(0))
    return _awq(outputs, inputs) | {"qweight": codes, "g_idx": order.int() // 128}


_INT4_GROUPS = {"all": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32}}}
_FORMATS: dict[str, tuple[Callable[[int, int], dict[str, Tensor]], dict[str, Any]]] = {
    "fp8": (_fp8, {"weight_block_size": [128, 128]}),
    "compressed-tensors": (_int4, {"config_groups": _INT4_GROUPS}),
    "modelopt": (_nvfp4, {"quant_algo": "NVFP4"}),
    "awq": (_awq, {"bits": 4, "group_size": 128}),
    "gptq": (_gptq, {"bits": 4, "group_size": 128, "sym": False, "desc_act": True}),
}


def _save(folder: Path, method: str, layers: int, experts: int) -> int:
    """A Llama or a Mixtral of random weights in one file, and its size."""
    write, settings = _FORMATS[method]
    shapes = {f"self_attn.{name}_proj": (_HIDDEN, _HIDDEN) for name in "qo"}
    shapes |= {f"self_attn.{name}_proj": (_KV, _HIDDEN) for name in "kv"}
    inner, mlps = _INNER, [["mlp.gate_proj", "mlp.down_proj", "mlp.up_proj"]]
    if experts:
        inner = _EXPERT_INNER
        mlps = [[f"block_sparse_moe.experts.{i}.w{n}" for n in "123"] for i in range(experts)]
    for gate, down, up in mlps:
        shapes |= {gate: (inner, _HIDDEN), down: (_HIDDEN, inner), up: (inner, _HIDDEN)}
    layer = {f"{m}.{name}": t for m, shape in shapes.items() for name, t in write(*shape).items()}
    ones, table = torch.ones(_HIDDEN).bfloat16(), torch.randn(_VOCAB, _HIDDEN).bfloat16() / 50
    layer |= {f"{norm}_layernorm.weight": ones for norm in ("input", "post_attention")}
    if experts:
        layer["block_sparse_moe.gate.weight"] = table[:experts]
    tensors = {f"model.layers.{i}.{name}": t for i in range(layers) for name, t in layer.items()}
    tensors |= {"model.embed_tokens.weight": table, "lm_head.weight": table}
    tensors["model.norm.weight"] = ones
    save_file({name: t.clone() for name, t in tensors.items()}, folder / "model.safetensors")
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "rms_norm_eps": 1e-5,
        "hidden_size": _HIDDEN,
        "intermediate_size": inner,
        "vocab_size": _VOCAB,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 256,
        "num_hidden_layers": layers,
        "quantization_config": settings | {"quant_method": method},
    }
    if experts:
        config |= {"architectures": ["MixtralForCausalLM"], "model_type": "mixtral"}
        config |= {"num_local_experts": experts, "num_experts_per_tok": min(experts, 2)}
    (folder / "config.json").write_text(json.dumps(config))
    return (folder / "model.safetensors").stat().st_size


def _resident() -> tuple[int, int]:
    """Now and at the peak, with the pages of mapped files."""
    status = Path("/proc/self/status").read_text()
    peak, now = (int(kib) * 1024 for kib in re.findall(r"Vm(?:HWM|RSS):\s*(\d+)", status))
    return now, peak


def _growth(folder: Path, small: Path, options: ConfigOptions) -> tuple[int, int]:
    """`small` loads first and stays, so that the libraries' own pages are not counted."""
    target = Target(choose_backend("auto", torch.device("cpu"), 2), torch.bfloat16, 256)
    first, second = (blueprint_of(Checkpoint.open(each, options)) for each in (small, folder))
    models = [first.build(target)]
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts anew
    before, _ = _resident()
    models.append(second.build(target))
    now, peak = _resident()
    return now - before, peak - before


def main(
    methods: Annotated[list[str] | None, typer.Argument(help=", ".join(_FORMATS))] = None,
    layers: Annotated[int, typer.Option(min=1, help="Of 44 million weights each.")] = 16,
    experts: Annotated[int, typer.Option(min=0, help="In place of each layer's MLP.")] = 0,
    general: Annotated[bool, typer.Option(help="On the general tier.")] = False,
) -> None:
    if unknown := set(methods or ()) - _FORMATS.keys():
        raise typer.BadParameter(f"{min(unknown)} is none of {', '.join(_FORMATS)}")
    options, rows = ConfigOptions("transformers" if general else "auto"), []
    for method in methods or _FORMATS:
        with tempfile.TemporaryDirectory() as whole, tempfile.TemporaryDirectory() as small:
            size = _save(Path(whole), method, layers, experts)
            _save(Path(small), method, 1, min(experts, 2))
            with multiprocessing.get_context("spawn").Pool(1) as process:
                held, peak = process.apply(_growth, (Path(whole), Path(small), options))
        ratios = f"{held / size:.2f} times once loaded, {peak / size:.2f} at the peak"
        rows.append((f"{method}, {size / _MIB:,.0f} MiB", ratios))
    largest = 2 * _HIDDEN * (_VOCAB if experts else 2 * _INNER)
    print_table([*rows, ("The largest matrix in 16 bits", f"{largest / _MIB:.0f} MiB")])


if __name__ == "__main__":
    typer.run(main)
