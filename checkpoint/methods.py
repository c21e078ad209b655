"""Reading each format's config. A `ValueError` names a scheme that batonkv lacks."""

import re
from collections.abc import Callable
from typing import Annotated, Any

from msgspec import Meta, Struct, convert

from .schemes import ANY_MODULE, EMBEDDING, MXFP4, NVFP4, Element, Quantization, Scheme

Keys = dict[str, Any]
_Size = Annotated[int, Meta(gt=0)]
_HEAD = re.compile(r"(.*\.)?(lm_head|embed_out)$")
_INTEGERS: dict[int, Element] = {4: "int4", 8: "int8"}


def _only(keys: Keys, name: str, *allowed: object) -> None:
    """The setting may also be absent."""
    value = keys.get(name)
    if value is not None and (value.lower() if isinstance(value, str) else value) not in allowed:
        raise ValueError(f"{name} {value!r} is not supported")


def _listed(keys: Keys, *names: str) -> list[re.Pattern[str]]:
    """Each entry is some of the dotted parts of a module's name, and may have wildcards."""
    entries = [entry for name in names for entry in convert(keys.get(name) or [], list[str])]
    globs = (re.escape(entry.strip(".")).replace(r"\*", ".*") for entry in entries)
    return [re.compile(rf"(.*\.)?{glob}(\.|$)") for glob in globs]


def _fp8(keys: Keys) -> Quantization:
    _only(keys, "fmt", "e4m3", "float8_e4m3fn")
    _only(keys, "expert_dtype", "fp8")
    rows, group = convert(keys.get("weight_block_size"), tuple[_Size, _Size] | None) or (None, None)
    rows = 1 if keys["quant_method"] == "fbgemm_fp8" else rows
    unquantised = _listed(keys, "modules_to_not_convert", "ignored_layers")
    return Quantization("fp8", [(ANY_MODULE, Scheme("fp8", group, rows))], [_HEAD, *unquantised])


def _mxfp4(keys: Keys) -> Quantization:
    unquantised = _listed(keys, "modules_to_not_convert")
    return Quantization("mxfp4", [(ANY_MODULE, MXFP4)], [_HEAD, *unquantised])


def _integers(keys: Keys, zeros: bool, reordered: bool = False) -> Scheme:
    if not (element := _INTEGERS.get(convert(keys.get("bits", 4), int))):
        raise ValueError(f"{keys['bits']}-bit integers are not supported, only 4 and 8")
    group = convert(keys.get("group_size", 128), int)
    if group == -1:
        return Scheme(element, scales="half", zeros=zeros)
    return Scheme(element, group, scales="half", zeros=zeros, reordered=reordered)


def _awq(keys: Keys) -> Quantization:
    for name in "version", "format", "checkpoint_format":
        _only(keys, name, "gemm")
    _only(keys, "bits", 4)
    _only(keys, "zero_point", True)
    if keys.get("backend") == "llm-awq":
        raise ValueError("backend 'llm-awq' is not supported")
    unquantised = _listed(keys, "modules_to_not_convert")
    return Quantization("awq", [(ANY_MODULE, _integers(keys, zeros=True))], [_HEAD, *unquantised])


def _gptq(keys: Keys) -> Quantization:
    def scheme(own: Keys) -> Scheme:
        reordered = bool(own.get("desc_act") and not own.get("static_groups"))
        return _integers(own, zeros=not own.get("sym", True), reordered=reordered)

    layouts = "checkpoint_format", "format"
    for name in layouts:
        _only(keys, name, "gptq", "gptq_v2")
    _only(keys, "is_marlin_format", False)
    _only(keys, "pack_dtype", "int32")
    _only(keys, "rotation")
    patterns, unquantised = [], [] if keys.get("lm_head") else [_HEAD]
    for rule, changes in convert(keys.get("dynamic") or {}, dict[str, Keys | bool]).items():
        pattern = re.compile(re.sub(r"^[+-]:", "", rule))
        if rule.startswith("-:") or isinstance(changes, bool):
            unquantised.append(pattern)
        else:
            patterns.append((pattern, scheme(keys | changes)))
    is_v2 = any(str(keys.get(name)).lower() == "gptq_v2" for name in layouts)
    patterns.append((ANY_MODULE, scheme(keys)))
    return Quantization("gptq_v2" if is_v2 else "gptq", patterns, unquantised)


_MODELOPT = {
    "FP8": Scheme("fp8", rows=None),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("fp8"),
    "FP8_PB_WO": Scheme("fp8", 128, 128),
    "MXFP8": Scheme("fp8", 32, scales="e8m0"),
    "W8A16": Scheme("int8"),
    **dict.fromkeys(["NVFP4", "W4A16_NVFP4"], NVFP4),
    **dict.fromkeys(["MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"], MXFP4),
}


def _modelopt(keys: Keys) -> Quantization:
    def scheme(own: Keys) -> Scheme:
        if not (found := _MODELOPT.get(str(algorithm := own.get("quant_algo")).upper())):
            raise ValueError(f"quant_algo {algorithm!r} is not supported")
        if found.group:
            _only(own, "group_size", found.group)
        return found

    keys = keys | convert(keys.get("quantization") or {}, Keys)  # as in hf_quant_config.json
    unquantised = _listed(keys, "exclude_modules", "ignore")
    if keys.get("quant_algo") in (None, "MIXED_PRECISION"):  # None: only its KV is quantised
        layers = convert(keys.get("quantized_layers") or {}, dict[str, Keys])
        named = {name: scheme(own) for name, own in layers.items()}
        return Quantization("modelopt", [], unquantised, named)
    return Quantization("modelopt", [(ANY_MODULE, scheme(keys))], unquantised)


class _Arguments(Struct):
    """compressed-tensors' own classes need torch, and refuse some of its older checkpoints."""

    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[_Size, _Size] | str | None = None
    actorder: str | bool | None = None
    scale_dtype: str | None = None

    def scheme(self) -> Scheme:
        kind, (rows, group) = (self.type.lower(), self.num_bits), self._sharing()
        if kind[0] == "int" and (element := _INTEGERS.get(self.num_bits)):
            reordered = bool(group) and self.actorder in (True, "group", "dynamic")
            return Scheme(element, group, rows, "half", not self.symmetric, reordered)
        if kind == ("float", 8) and self.symmetric:
            return Scheme(
                "fp8", group, rows, "e8m0" if "uint8" in str(self.scale_dtype) else "half"
            )
        if kind == ("float", 4) and self.symmetric and rows == 1 and group in (16, 32):
            return NVFP4 if group == 16 else MXFP4
        shift = "" if self.symmetric else "asymmetric "
        groups = f" in groups of {group}" if group else ""
        raise ValueError(
            f"{shift}{self.num_bits}-bit {self.type} weights{groups} are not supported"
        )

    def _sharing(self) -> tuple[int | None, int | None]:
        implied = {None: "tensor", -1: "channel"}.get(self.group_size, "group")
        match (self.strategy or implied).lower(), self.block_structure:
            case "tensor", _:
                return None, None
            case "channel", _:
                return 1, None
            case "group" | "tensor_group", _:
                return 1, self.group_size or 0
            case "block", str(text):
                return convert(text.split("x"), tuple[_Size, _Size], strict=False)
            case "block", tuple(sizes):
                return sizes
        raise ValueError(f"strategy {self.strategy!r} is not supported")


class _Group(Struct):
    targets: list[str]
    weights: _Arguments | None = None
    format: str | None = None


_PACKINGS = [
    *(f"{kind}-quantized" for kind in ("int", "float", "naive", "mxfp8")),
    *(f"{kind}pack-quantized" for kind in ("", "nvfp4-", "mxfp4-")),
]


def _compressed_tensors(keys: Keys) -> Quantization:
    def pattern(target: str) -> re.Pattern[str]:
        return re.compile(target[3:] if target.startswith("re:") else f"{re.escape(target)}$")

    _only(convert(keys.get("sparsity_config") or {}, Keys), "format", "dense")
    for name in "transform_config", "moe_sparsity_config":
        if keys.get(name):
            raise ValueError(f"{name} is not supported")
    targets: dict[str, Scheme] = {}
    for group in convert(keys.get("config_groups") or {}, dict[str, _Group]).values():
        if group.weights:  # the others are about activations
            targets |= dict.fromkeys(group.targets, group.weights.scheme())
            _only({"format": group.format or keys.get("format")}, "format", *_PACKINGS)
    # Its order: names, regular expressions from A to Z, and then classes.
    expressions = sorted(target for target in targets if target.startswith("re:"))
    classes = sorted(target for target in targets if re.fullmatch(r"[A-Z]\w*", target))
    patterns = [(pattern(target), targets.pop(target)) for target in expressions]
    patterns += [(EMBEDDING if c == "Embedding" else ANY_MODULE, targets.pop(c)) for c in classes]
    unquantised = list(map(pattern, convert(keys.get("ignore") or [], list[str])))
    return Quantization("compressed-tensors", patterns, unquantised, named=targets)


METHODS: dict[str, Callable[[Keys], Quantization]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fp8,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
}
