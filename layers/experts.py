"""Reading a layer's experts, whether each has matrices of its own or they share two tensors."""

from collections.abc import Iterator, Sequence
from itertools import islice

from ..checkpoint.config import ExpertsConfig
from ..kernels.backend import MlpActivation
from ..kernels.quantized import Weight
from .linear import ALL, Part
from .loader import Loader


def mlp_parts(
    name: str, hidden: int, inner: int, own: slice, activation: MlpActivation
) -> tuple[list[Part], list[Part]]:
    halves = ["up"] if activation == "relu2" else ["gate", "up"]
    gate_up = [Part(f"{name}.{half}_proj", inner, hidden, own, ALL) for half in halves]
    return gate_up, [Part(f"{name}.down_proj", hidden, inner, ALL, own)]


def held_experts(loader: Loader, count: int) -> range:
    return loader.shard.experts(count, inner=0)[0]


def load_experts(
    loader: Loader, name: str, config: ExpertsConfig, hidden: int, activation: MlpActivation
) -> tuple[object, object]:
    """The first and the second product, as `Experts` holds them."""
    inner, count = config.intermediate_size, config.count
    held, own = loader.shard.experts(count, inner)
    if not loader.weights.has(f"{name}.down_proj"):
        for other in set(range(count)).difference(held):
            loader.weights.leave(f"{name}.{other}")
        each = [mlp_parts(f"{name}.{i}", hidden, inner, own, activation) for i in held]
        gate_up, down = map(loader.experts, zip(*each, strict=True))
        return gate_up, down
    first, rows = f"{name}.up_proj", [own]
    if activation != "relu2":
        first, rows = f"{name}.gate_up_proj", [own, slice(inner + own.start, inner + own.stop)]
    return (
        fused_experts(loader, Part(first, len(rows) * inner, hidden, ALL, ALL), count, rows),
        fused_experts(loader, Part(f"{name}.down_proj", hidden, inner, ALL, own), count, [ALL]),
    )


def fused_experts(
    loader: Loader, part: Part, count: int, rows: Sequence[slice], transposed: bool = False
) -> object:
    """From one tensor with a matrix for each expert. This rank stacks these `rows` of each."""
    shape, held = (count, part.outputs, part.inputs), held_experts(loader, count)

    def each() -> Iterator[tuple[Part, list[Weight]]]:
        every = loader.weights.matrices(part.name, shape, loader.target.dtype, transposed)
        for whole in islice(every, held.start, held.stop):
            yield part, [loader.rows_of(whole, own, part.name) for own in rows]

    return loader.packer.experts(each())
