import logging
from dataclasses import replace
from functools import partial

import msgspec
import pytest
import torch

from batonkv.checkpoint.checkpoint import Checkpoint
from batonkv.checkpoint.config import ExpertsConfig
from batonkv.kernels import choice
from batonkv.kernels.cpu.library import runnable_libraries
from batonkv.kernels.quantized import Quantized
from batonkv.kernels.reference import ReferenceBackend
from batonkv.kernels.selfcheck import KernelUses, MismatchError, check_kernels
from support.devices import DEVICE, ON_GPU
from support.forms import FORMS

CPU = torch.device("cpu")
RIGHT = ReferenceBackend(CPU)


@pytest.fixture(scope="module")
def uses(tiny_model):
    """One that needs every kernel."""
    experts = ExpertsConfig(
        count=6, per_token=2, intermediate_size=48, renormalize=True, layers=(0,)
    )
    shape = Checkpoint.open(tiny_model).config
    return KernelUses(shape, head_norms=True, experts=experts, softcap=True)


@pytest.mark.parametrize("name", sorted(set(runnable_libraries()) - {"portable"}))
def test_the_check_reaches_compressed_weights_and_their_outliers(uses, name, monkeypatch):
    backend = choice.choose_backend(f"cpu-{name}", CPU, 1)
    check_kernels(backend, uses, torch.bfloat16, 16)
    pack = backend.pack

    def lose_the_outliers(*tensors):
        matrix = pack(*tensors)
        if matrix.outliers is not None:
            matrix.outlier_starts.zero_()
        return matrix

    monkeypatch.setattr(backend, "pack", lose_the_outliers)
    with pytest.raises(MismatchError, match="linear with an outlier"):
        check_kernels(backend, uses, torch.bfloat16, 16)


def lose_the_last_key(queries, kv, batch, *rest):
    lengths = (batch.context_lens - int(batch.max_query_len == 1)).clamp(min=1)
    return RIGHT.attention(queries, kv, replace(batch, context_lens=lengths), *rest)


def store_once(qkv, cos_sin, kv, *rest):
    return RIGHT.rotate_and_store(qkv, cos_sin, kv if kv.isnan().all() else kv.clone(), *rest)


def read_unused_slots(queries, kv, *rest):
    return RIGHT.attention(queries, kv, *rest) + 0 * kv.sum()


FAULTS = [
    ("linear", lambda x, matrix: RIGHT.linear(x, matrix._replace(bias=None)), "linear"),
    ("rms_norm", lambda x, *rest: RIGHT.rms_norm(x.clone(), *rest), "residual"),
    ("gated_activation", lambda x, name: RIGHT.gated_activation(x.flip(1), name), "gated"),
    ("rotate_and_store", store_once, "attention in a mixed batch"),
    ("attention", lose_the_last_key, "attention in decode"),
    ("attention", read_unused_slots, "nan"),
    ("attention", lambda *arguments: RIGHT.attention(*arguments[:4]), "window"),
    ("attention", lambda *arguments: RIGHT.attention(*arguments[:5]), "soft cap"),
    ("scale", lambda x, factor: x, "scale"),
    ("norm_heads", lambda x, weight, eps: RIGHT.norm_heads(x, weight[:-1], eps), "norm_heads"),
    ("mix_experts", lambda x, s, e: RIGHT.mix_experts(x, s, replace(e, per_token=1)), "experts"),
    ("copy_blocks", lambda pool, sources, targets: None, "copy_blocks"),
    ("sample", lambda logits, d: RIGHT.sample(logits, replace(d, any_filtered=False)), "sample"),
]


@pytest.mark.parametrize(("kernel", "fault", "message"), FAULTS)
def test_a_wrong_kernel_is_named_even_in_the_coarsest_dtype(uses, kernel, fault, message):
    broken = ReferenceBackend(CPU)
    setattr(broken, kernel, fault)
    with pytest.raises(MismatchError, match=message):
        check_kernels(broken, uses, torch.bfloat16, 16)


def without(field):
    def pack(weight, bias=None):
        is_quantised = isinstance(weight, Quantized)
        return RIGHT.pack(replace(weight, **{field: None}) if is_quantised else weight, bias)

    return pack


@pytest.mark.parametrize(
    ("kernel", "fault", "message"),
    [
        ("pack", without("zeros"), "linear on int8 in groups of 64"),
        ("pack", without("order"), "linear on int8 in groups of 64"),
        ("pack", without("row_scales"), "linear on fp4 in groups of 16"),
        ("attention", lambda *arguments: RIGHT.attention(*arguments[:6]), "attention in prefill"),
    ],
)
def test_a_fault_in_eight_bits_is_found_only_for_a_model_that_has_them(
    uses, kernel, fault, message
):
    broken = ReferenceBackend(CPU)
    setattr(broken, kernel, fault)
    check_kernels(broken, uses, torch.bfloat16, 16)
    narrow = replace(uses, forms=(FORMS["gptq"], FORMS["nvfp4"]), fp8_kv=True)
    with pytest.raises(MismatchError, match=message):
        check_kernels(broken, narrow, torch.bfloat16, 16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_this_devices_kernels_pass_with_every_form_and_fp8_kv(uses, dtype):
    narrow = replace(uses, forms=tuple(FORMS.values()), fp8_kv=True)
    check_kernels(choice.choose_backend("auto", DEVICE, 1), narrow, dtype, 16)


@pytest.mark.parametrize("block_size", [1, 16, 256])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_host_kernels_pass_whatever_their_layout(uses, dtype, block_size):
    check = partial(check_kernels, uses=uses, dtype=dtype, block_size=block_size)
    assert choice.checked_backend("auto", CPU, 1, check)[1] == []


@pytest.mark.skipif(not ON_GPU, reason="the engine's tests run the check in the interpreter")
def test_the_gpu_kernels_pass_at_the_shapes_of_a_large_model(uses):
    sizes = {"vocab_size": 128256, "hidden_size": 8192, "intermediate_size": 28672}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128}
    large = replace(uses, shape=msgspec.structs.replace(uses.shape, **sizes, **heads))
    check = partial(check_kernels, uses=large, dtype=torch.bfloat16, block_size=16)
    backend, failed = choice.checked_backend("auto", DEVICE, 4, check)
    assert backend.name != "reference" and failed == []


@pytest.mark.parametrize("broken", [[], ["flash-attn"], ["flash-attn", "triton"]])
def test_each_failure_falls_back_one_step_and_says_so(monkeypatch, caplog, broken):
    def named(name, device, threads):
        backend = ReferenceBackend(device)
        backend.name = name
        return backend

    def check(backend):
        if backend.name in broken:
            raise RuntimeError("no C compiler")

    monkeypatch.setattr(choice, "choose_backend", named)
    backend, failed = choice.checked_backend("flash-attn", CPU, 1, check)
    assert failed == broken
    assert backend.name == ["flash-attn", "triton", "reference"][len(broken)]
    errors = [record.message for record in caplog.records if record.levelno == logging.ERROR]
    assert len(errors) == len(broken) and all("no C compiler" in error for error in errors)
