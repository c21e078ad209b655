"""Quantised copies of a tiny model. Each comes with a twin that holds its weights dequantised."""

import json
import re
import shutil
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

LAYERS = r".*layers\..*(_proj|\.w[123])$"
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def rewritten(model, folder, change, **config):
    """`change` takes all of its tensors, and alters them in place."""
    shutil.copytree(model, folder)
    tensors = load_file(model / "model.safetensors")
    change(tensors)
    save_file({n: t.contiguous().clone() for n, t in tensors.items()}, folder / "model.safetensors")
    keys = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(keys | config))
    return folder


def quantised_pair(model, folder, write, config, modules=LAYERS):
    """`write(module, weight)` gives a module's tensors and their values, or None to leave it."""
    values = {}

    def change(tensors):
        for name in sorted(tensors):
            module = name.removesuffix(".weight")
            if re.match(modules, module) and (written := write(module, tensors[name])):
                del tensors[name]
                own, values[name] = written
                tensors |= {f"{module}.{suffix}": tensor for suffix, tensor in own.items()}

    stored = rewritten(model, folder / "stored", change, quantization_config=config)
    assert values
    return stored, rewritten(model, folder / "twin", lambda tensors: tensors.update(values))


def by_compressed_tensors(model, folder, groups, ignore=("lm_head",)):
    """`groups` has the targets of each of the library's presets, or of its arguments."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as library
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    def scheme(kind, targets):
        if isinstance(kind, str):
            return library.preset_name_to_scheme(kind, targets)
        return library.QuantizationScheme(targets=targets, weights=library.QuantizationArgs(**kind))

    network, values = _with_separate_experts(model), {}
    config = library.QuantizationConfig(
        config_groups={f"group_{i}": scheme(*group) for i, group in enumerate(groups)},
        ignore=list(ignore),
    )
    library.apply_quantization_config(network, config, show_progress=False)
    for name, module in network.named_modules():
        if not hasattr(module, "weight_scale"):
            continue
        arguments, weight, whole = module.quantization_scheme.weights, module.weight, None
        if hasattr(module, "weight_global_scale"):
            module.weight_global_scale.data = whole = generate_gparam(*weight.aminmax())
        ranges = _ranges(weight, module.weight_scale.shape, arguments)
        scale, zero = calculate_qparams(*ranges, arguments, whole)
        module.weight_scale.data, module.weight_zero_point.data = scale, zero
        fake = library.fake_quantize(weight, scale, zero, arguments, global_scale=whole)
        values[f"{name}.weight"] = fake
    compressor = ModelCompressor.from_pretrained_model(network)
    compressor.compress_model(network)

    def replace_all(tensors):
        tensors.clear()
        tensors |= network.state_dict()

    stored = rewritten(model, folder / "stored", replace_all)
    compressor.update_config(stored)
    return stored, rewritten(model, folder / "twin", lambda tensors: tensors.update(values))


def _with_separate_experts(model):
    """Modules under the file's own names, as llm-compressor makes of a class's stacked experts."""
    network = torch.nn.Module()
    for name, tensor in load_file(model / "model.safetensors").items():
        *path, own = name.split(".")
        module = network
        for part in path:
            if not hasattr(module, part):
                is_matrix = part == path[-1] and (tensor.ndim == 2 or "proj" in part)
                kind = torch.nn.Embedding if "embed" in part else torch.nn.Linear
                setattr(module, part, kind(1, 1) if is_matrix else torch.nn.Module())
                getattr(module, part)._parameters.clear()
            module = getattr(module, part)
        setattr(module, own, torch.nn.Parameter(tensor.clone(), requires_grad=False))
    return network


def _ranges(weight, grid, arguments):
    if len(grid) < 2:
        return [extreme.view(grid) for extreme in weight.aminmax()]
    size = arguments.block_structure or (1, arguments.group_size or weight.shape[1])
    low, high = (
        sign * torch.nn.functional.max_pool2d(sign * weight[None], size, ceil_mode=True)[0]
        for sign in (-1, 1)
    )
    return low, high


def by_transformers(model, folder, skipped=(), modules=LAYERS, **settings):
    config = FineGrainedFP8Config(modules_to_not_convert=list(skipped), **settings)
    quantizer = SimpleNamespace(quantization_config=config)

    def write(module, weight):
        if module.endswith(tuple(skipped)):
            return None
        codes, scales = Fp8Quantize(quantizer).convert({"m.weight": weight}).values()
        values = Fp8Dequantize(quantizer)._dequantize_one(codes, scales, torch.float32)
        return {"weight": codes, "weight_scale_inv": scales}, values

    return quantised_pair(model, folder, write, json.loads(config.to_json_string()), modules)


def fp8_by_channel(module, weight):
    scales = weight.abs().amax(1) / 448
    codes = (weight / scales[:, None]).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": scales}, codes.float() * scales[:, None]


def fp8_by_tensor(module, weight):
    """With the scales of a calibration, which are not needed."""
    scale = weight.abs().max() / 448
    codes = (weight / scale).to(torch.float8_e4m3fn)
    tensors = {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor(0.1)}
    if module.endswith(("k_proj", "v_proj")):
        tensors[f"{module[-6]}_scale"] = torch.tensor(0.05)
    return tensors, codes.float() * scale


def modelopt_nvfp4(module, weight):
    factor, groups = weight.abs().max() / (6 * 448), weight.unflatten(1, (-1, 16))
    scales = (groups.abs().amax(2) / 6 / factor).to(torch.float8_e4m3fn)
    steps = scales.float()[..., None] * factor
    sizes = ((groups / steps).abs()[..., None] - FP4).abs().argmin(-1)
    codes = (sizes + 8 * (groups < 0)).flatten(1).to(torch.uint8)
    packed = codes[:, ::2] | codes[:, 1::2] << 4
    tensors = {"weight": packed, "weight_scale": scales, "weight_scale_2": factor}
    return tensors, (FP4[sizes] * groups.sign() * steps).flatten(1)


def integers(weight, groups, bits, symmetric):
    """Codes, scales, zero points and values. `groups` has each input's."""
    each = [weight[:, groups == group] for group in range(groups.max() + 1)]
    scales = torch.stack([2 * own.abs().amax(1) / (2**bits - 1) for own in each], 1).half()
    zeros = torch.full(scales.shape, 2 ** (bits - 1))
    if not symmetric:
        zeros += torch.randint(-3, 4, zeros.shape, generator=torch.Generator().manual_seed(0))
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1).long()
    return codes, scales, zeros, (codes - zeros[:, groups]) * scales[:, groups].float()


def words(values, bits, order=slice(None)):
    """Along the last axis, with the first of `order` in the lowest bits."""
    in_each = values.unflatten(-1, (-1, 32 // bits))[..., order]
    return (in_each << torch.arange(0, 32, bits)).sum(-1).to(torch.int32)


def awq(module, weight):
    codes, scales, zeros, values = integers(weight, torch.arange(weight.shape[1]) // 32, 4, False)
    qweight, qzeros = (words(each.T, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for each in (codes, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, values


def gptq(module, weight, bits=4, group_size=32, sym=True, desc_act=False, format="gptq", seed=0):
    inputs = weight.shape[1]
    groups = torch.arange(inputs) // (inputs if group_size == -1 else group_size)
    if desc_act:
        groups = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(seed))]
    codes, scales, zeros, values = integers(weight, groups, bits, sym)
    stored_zeros = words(zeros.T - int(format == "gptq"), bits)
    tensors = {"qweight": words(codes, bits).T, "qzeros": stored_zeros, "scales": scales.T}
    return tensors | {"g_idx": groups.int()}, values
