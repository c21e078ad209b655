"""Other routers and experts, sinks and partial rotary: every backend against the reference."""

from dataclasses import replace

import pytest
import torch

from batonkv.checkpoint.config import ModelShape
from batonkv.checkpoint.mixture import MixtureConfig
from batonkv.kernels.backend import Experts
from batonkv.kernels.mixture import Clamp, Routing
from batonkv.kernels.reference import ReferenceBackend
from batonkv.kernels.scattered import scattered_batch
from batonkv.kernels.selfcheck import KernelUses, MismatchError, check_kernels, compare

CPU = torch.device("cpu")
RIGHT = ReferenceBackend(CPU)
COUNT, WIDTH, INNER = 12, 70, 21


def values(ops, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(ops.device)


def mixed(ops, kind):
    first, steering = INNER if kind == "ungated" else 2 * INNER, values(ops, COUNT) / 2 - 1
    weights = values(RIGHT, COUNT, first, WIDTH) / 4, values(RIGHT, COUNT, WIDTH, INNER)
    changes = {
        "grouped": {"routing": Routing(True, steering, 3, 2, steering.abs())},
        "grouped softmax": {"routing": Routing(False, steering / 9, 6, 2), "renormalize": False},
        "ungated": {"activation": "relu2", "routing": Routing(True), "renormalize": False},
        "clamped": {
            "clamp": Clamp(1.5, 1.702),
            "biases": (values(ops, COUNT, first), values(ops, COUNT, WIDTH)),
        },
    }
    experts = replace(Experts(*map(ops.pack_experts, weights), 3, True, "silu"), **changes[kind])
    return ops.mix_experts(values(ops, 5, WIDTH), values(ops, 5, COUNT), experts)


@pytest.mark.parametrize("kind", ["grouped", "grouped softmax", "ungated", "clamped"])
def test_mixtures(backend, kind):
    compare(kind, mixed(backend, kind), mixed(RIGHT, kind), 1e-5)


def test_those_who_hold_some_experts_each_give_their_term_of_the_sum(backend):
    def term(ops, held):
        own, shapes = slice(held.start, held.stop), [(2 * INNER, WIDTH), (WIDTH, INNER)]
        matrices = [ops.pack_experts(values(RIGHT, COUNT, *shape)[own] / 4) for shape in shapes]
        biases = tuple(values(ops, COUNT, outputs)[own] for outputs, _ in shapes)
        experts = Experts(*matrices, 3, True, "silu", biases=biases, held=held)
        return ops.mix_experts(values(ops, 5, WIDTH), values(ops, 5, COUNT), experts)

    for ops in backend, RIGHT:
        terms = sum(term(ops, held) for held in (range(1), range(1, 8), range(8, COUNT)))
        compare("their sum", terms, term(RIGHT, range(COUNT)), 1e-5)


def test_elementwise_kernels(backend):
    def results(ops):
        x, y = values(ops, 2, 3, WIDTH)
        yield from (ops.add(x, y), ops.add(x, y, values(ops, 3, 1)), ops.squared_relu(x))
        yield from (
            ops.gate_by(x, values(ops, 3, INNER), "gelu_tanh", 5),
            ops.norm_span(x, values(ops, INNER), 9, 0.1),
        )

    for index, pair in enumerate(zip(results(backend), results(RIGHT), strict=True)):
        compare(f"result {index}", *pair, 1e-5)


@pytest.mark.parametrize("turned", [6, 24])
def test_sinks_and_partial_rotary(backend, turned):
    def results(ops):
        batch, blocks = scattered_batch([(70, 70), (9, 9)], 16, device=ops.device)
        kv = torch.full((blocks, 2, 2, 16, 24), torch.nan, device=ops.device)
        table, sinks = values(ops, 70, turned), values(ops, 4) * 3
        ops.rotate_and_store(values(ops, 79, 8 * 24), table, kv, batch)
        batch, _ = scattered_batch([(70, 1), (9, 4)], 16, device=ops.device)
        queries = ops.rotate_and_store(values(ops, 5, 4 * 24), table, kv[:, :0], batch)
        yield queries
        for window in None, 5:
            yield ops.attention(queries, kv, batch, 0.2, window, sinks=sinks)

    for index, pair in enumerate(zip(results(backend), results(RIGHT), strict=True)):
        compare(f"result {index}", *pair, 1e-5)


def without(**changes):
    return lambda x, scores, experts: RIGHT.mix_experts(x, scores, replace(experts, **changes))


@pytest.mark.parametrize(
    ("kernel", "fault", "message"),
    [
        ("mix_experts", without(routing=Routing()), "mix_experts"),
        ("mix_experts", without(clamp=None), "mix_experts"),
        ("mix_experts", without(biases=(None, None)), "mix_experts"),
        ("attention", lambda *arguments: RIGHT.attention(*arguments[:7]), "sinks"),
        ("add", lambda x, y, gates: x + y, "add"),
    ],
)
def test_the_self_check_names_a_wrong_one(kernel, fault, message):
    experts = MixtureConfig(4, 2, 8, True, (0,), True, True, clamp=(7, 1.702), biased=True)
    uses = KernelUses(ModelShape(99, 32, 32, 1, 2, 1, 16, 256), experts=experts, sinks=True)
    broken = ReferenceBackend(CPU)
    setattr(broken, kernel, fault)
    with pytest.raises(MismatchError, match=message):
        check_kernels(broken, uses, torch.bfloat16, 16)
