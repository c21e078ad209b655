"""The bytes of every message between pods, and the names that they give to blocks."""

from importlib import import_module

import msgspec
from msgspec import inspect

from batonkv.cluster.index import Probes
from batonkv.cluster.redis_index import set_name
from batonkv.protocol import connection
from batonkv.protocol.cluster import NodeInfo
from batonkv.protocol.hashing import prefix_names, root_hash
from batonkv.protocol.messages import Message

_VARIANTS = 4  # of each message with all its fields: enough to use every choice in a `Literal`
_PROMPTS = {  # the salt, the adapter, the number of tokens and the block size
    "whole blocks": ("", "", 32, 16),
    "a partial block": ("", "", 37, 16),
    "under one block": ("", "", 3, 16),
    "salted": ("ténant \ud800", "", 20, 16),
    "adapted": ("", "0123456789abcdef" * 2, 20, 16),
    "salted and adapted": ("tenant", "0123456789abcdef" * 2, 9, 4),
}


def names():
    def tokens(count):
        return [position * 104_729 % 2**18 for position in range(count)]

    blocks = {
        case: [name.hex() for name in prefix_names(root_hash(salt, adapter), tokens(count), size)]
        for case, (salt, adapter, count, size) in _PROMPTS.items()
    }
    probes = Probes.of(prefix_names(root_hash(), tokens(600), 1), 1)
    return blocks | {
        "indexed prefixes": probes.tokens,
        "last index key": probes.keys[-1].hex(),
        "Redis set": set_name("fingerprint", "boot"),
        "handshake": [connection.VERSION, connection.INFO_PATH, connection.proof_of("é", "boot")],
    }


def kinds():
    """By tag. A node's ranks are always of one release, so what they exchange is left out."""
    import_module("batonkv.protocol.transfer")
    found = {
        kind.__struct_config__.tag: kind
        for kind in Message.__subclasses__()
        if kind.__module__.startswith("batonkv.protocol.") and "ranks" not in kind.__module__
    }
    return found | {"NodeInfo": NodeInfo}


def endpoint_kind(transport):
    return import_module(f"batonkv.kvtransfer.{transport}").Endpoint


def spelled_out(value):
    """As JSON, with the defaults that the wire leaves out."""
    if isinstance(value, msgspec.Struct):
        fields = msgspec.structs.fields(value)
        parts = {field.encode_name: spelled_out(getattr(value, field.name)) for field in fields}
        return list(parts.values()) if value.__struct_config__.array_like else parts
    if isinstance(value, dict):
        return {str(key): spelled_out(part) for key, part in value.items()}
    if isinstance(value, list | tuple | frozenset):
        return list(map(spelled_out, value))
    return value.hex() if isinstance(value, bytes) else value


def cut_to(now, then):
    """`now` without the fields that are newer than `then`, as an older process reads it."""
    if isinstance(now, dict) and isinstance(then, dict) and then:
        return {key: cut_to(part, then[key]) for key, part in now.items() if key in then}
    if isinstance(now, list) and isinstance(then, list) and then:
        return [cut_to(*pair) for pair in zip(now, then, strict=False)]
    return now


def record():
    endpoints = {f"{name} endpoint": endpoint_kind(name) for name in ("tcp", "nixl")}
    entries = {}
    for name, kind in (kinds() | endpoints).items():
        shape = inspect.type_info(kind)
        samples = [_sample(shape, 0, lambda field: field.required)]
        samples += [_sample(shape, 0, lambda field: field.required or _nests(field.type))]
        samples += [_sample(shape, variant, lambda field: True) for variant in range(_VARIANTS)]
        distinct = {msgspec.msgpack.encode(sample).hex(): sample for sample in samples}
        entries[name] = {data: spelled_out(sample) for data, sample in distinct.items()}
    return entries


def _nests(shape):
    return "StructType" in repr(shape)


def _sample(shape, variant, wanted, number=2):
    """`number` differs from field to field, so that two cannot swap places unseen."""

    def inner(part, step=0):
        return _sample(part, variant, wanted, number + step)

    match shape:
        case inspect.StructType(cls=kind, fields=fields):
            return kind(**{f.name: inner(f.type, i) for i, f in enumerate(fields) if wanted(f)})
        case inspect.UnionType(types=parts):
            usable = [part for part in parts if not isinstance(part, inspect.NoneType)]
            return inner(usable[variant % len(usable)])
        case inspect.LiteralType(values=values):
            return values[variant % len(values)]
        case inspect.TupleType(item_types=parts):
            return tuple(map(inner, parts))
        case inspect.CollectionType(item_type=part):
            return frozenset([inner(part)]) if "Set" in type(shape).__name__ else [inner(part)]
        case inspect.DictType(key_type=key, value_type=part):
            return {inner(key): inner(part)}
    plain = {inspect.BoolType: True, inspect.IntType: number, inspect.FloatType: number + 0.5}
    return (plain | {inspect.StrType: f"é{number}", inspect.BytesType: bytes([number])})[
        type(shape)
    ]
