"""Quantises a model with another format's own library: writers.py LIBRARY PLAIN FOLDER SETTING

It writes FOLDER/stored, and FOLDER/twin with the values that the library reads back from it. It
runs in a process of its own, with the library on its path.
"""

import sys
import types
from importlib.util import find_spec
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from support.quantised import integers, quantised_pair, rewritten


def _without_their_model_classes(*packages):
    """Which need an older transformers."""
    for name in packages:
        module = types.ModuleType(name)
        module.__path__ = find_spec(name).submodule_search_locations
        sys.modules[name] = module


def _linear(weight, groups, bits):
    _, scales, zeros, values = integers(weight, groups, bits, symmetric=False)
    linear = torch.nn.Linear(*weight.T.shape, bias=False)
    linear.weight.data = values
    return linear, scales.float(), zeros.float()


def autoawq(plain, folder, group):
    _without_their_model_classes("awq", "awq.modules.linear")
    from awq.modules.linear.gemm import WQLinear_GEMM, dequantize_gemm

    def write(module, weight):
        linear, scales, zeros = _linear(weight, torch.arange(weight.shape[1]) // int(group), 4)
        own = WQLinear_GEMM.from_linear(linear, 4, int(group), scales=scales.T, zeros=zeros.T)
        values = dequantize_gemm(own.qweight, own.qzeros, own.scales.float(), 4, int(group))
        return own.state_dict(), values.T

    config = {"quant_method": "awq", "bits": 4, "group_size": int(group), "version": "gemm"}
    quantised_pair(plain, folder, write, config)


def autogptq(plain, folder, bits):
    _without_their_model_classes("auto_gptq", "auto_gptq.nn_modules")
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    def write(module, weight):
        outputs, inputs = weight.shape
        groups = torch.randperm(inputs).int() // 32
        own = QuantLinear(int(bits), 32, inputs, outputs, bias=False)
        own.pack(*_linear(weight, groups, int(bits)), groups)
        return own.state_dict(), own(torch.eye(inputs)).T

    config = {"bits": int(bits), "group_size": 32, "desc_act": True, "sym": False}
    quantised_pair(plain, folder, write, config | {"quant_method": "gptq"})


def modelopt(plain, folder, recipe):
    import modelopt.torch.quantization as library
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import NVFP4QTensor
    from safetensors.torch import load_file

    network = AutoModelForCausalLM.from_pretrained(plain, dtype=torch.float32)
    library.quantize(network, getattr(library, recipe), lambda own: own(torch.arange(9)[None]))
    export_hf_checkpoint(network, export_dir=folder / "stored")
    stored = load_file(folder / "stored" / "model.safetensors")

    def dequantise(tensors):
        for name in [name for name in tensors if f"{name}_scale" in stored]:
            codes, scales = stored[name], stored[f"{name}_scale"]
            if codes.dtype != torch.uint8:
                tensors[name] = codes.float() * scales.view(-1, 1)
                continue
            tensors[name] = NVFP4QTensor(tensors[name].shape, torch.float32, codes).dequantize(
                scale=scales, double_scale=stored[f"{name}_scale_2"], block_sizes={-1: 16}
            )

    rewritten(plain, folder / "twin", dequantise)


if __name__ == "__main__":
    library, plain, folder, setting = sys.argv[1:]
    globals()[library](Path(plain), Path(folder), setting)
