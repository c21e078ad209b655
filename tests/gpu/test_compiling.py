"""What the real compiler makes of every kernel, for GPUs that need not be present."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.forms import FORMS

pytest.importorskip("triton", reason="Triton is built for Linux only")

# dtype:heads:KV heads:head size. Llama 3.1 8B's in both dtypes, then each other head size in one.
LLAMA = ["bfloat16:32:8:128", "float16:32:8:128"]
SHAPES = {
    80: [*LLAMA, "float16:32:8:64", "bfloat16:32:32:80", "float16:28:4:96", "bfloat16:16:8:256"],
    90: [*LLAMA, "bfloat16:9:3:64", "float16:32:32:80", "bfloat16:32:32:96", "float16:8:4:256"],
}
# Before Ada, a GPU has no FP8 instructions.
EIGHT_BITS = ["bfloat16:32:8:128:fp8", "bfloat16:fp8 by blocks"]
RECURRENT = {80: "bfloat16:mamba", 90: "bfloat16:delta"}
LATENT = "bfloat16:latent:deepseek:16"


def compile_for(capability, cases):
    program = Path(__file__).with_name("compile_kernels.py")
    command = [sys.executable, program, str(capability), *cases]
    return json.loads(subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}))


@pytest.fixture(scope="module")
def reports():
    with ThreadPoolExecutor() as threads:
        cases = [[*shapes, *EIGHT_BITS, RECURRENT[chip], LATENT] for chip, shapes in SHAPES.items()]
        return dict(zip(SHAPES, threads.map(compile_for, SHAPES, cases), strict=True))


@pytest.fixture(params=SHAPES)
def capability(request):
    return request.param


def test_every_kernel_fits_in_registers_and_shared_memory(reports, capability):
    kernels, limit = reports[capability]["kernels"], reports[capability]["shared_limit"]
    assert {kernel["kernel"] for kernel in kernels} == set(reports[capability]["defined"])
    assert [k for k in kernels if k["spilled_bytes"] or k["shared_bytes"] > limit] == []


def test_attention_prefetches_its_keys_and_uses_the_tensor_cores(reports, capability):
    instruction = {"_decode": "mma", "_prefill": "wgmma" if capability == 90 else "mma"}
    kernels = [k for k in reports[capability]["kernels"] if k["kernel"] in instruction]
    # Heads of 256 also with a soft cap, and Llama's also in FP8.
    assert len(kernels) == 2 * (len(SHAPES[capability]) + 2)
    for kernel in kernels:
        assert kernel["prefetches"] and kernel["tensor_cores"] == instruction[kernel["kernel"]]


def test_nothing_recompiles_as_batches_and_contexts_change(reports, capability):
    assert reports[capability]["recompiled"] == []


@pytest.mark.real
def test_every_form_of_weights_is_prefetched_and_multiplied_on_the_tensor_cores(capability):
    experts = ["bfloat16:fp8 by blocks:experts", "bfloat16:mxfp4:experts", "float16:gptq:experts"]
    dense = [f"{'float16' if form.zeros else 'bfloat16'}:{name}" for name, form in FORMS.items()]
    report = compile_for(capability, [*dense, *experts])
    kernels, limit = report["kernels"], report["shared_limit"]
    assert [k for k in kernels if k["spilled_bytes"] or k["shared_bytes"] > limit] == []
    assert report["recompiled"] == []
    products = [kernel for kernel in kernels if kernel["kernel"] == "_product"]
    assert len(products) == 2 * len(dense) + 4 * len(experts)
    for kernel in products:
        # Reordered experts gather their inputs, which Triton does not pipeline for Hopper.
        assert kernel["prefetches"] or (capability, kernel["shape"]) == (90, experts[-1])
        assert kernel["tensor_cores"] == ("wgmma" if capability == 90 else "mma")


@pytest.mark.real
def test_sinks_other_routers_and_the_largest_heads_fit(capability):
    report = compile_for(capability, ["bfloat16:lineages"])
    kernels, limit = report["kernels"], report["shared_limit"]
    assert {"_route", "_merge", "_prefill", "_rotate_and_store"} <= {k["kernel"] for k in kernels}
    assert [k for k in kernels if k["spilled_bytes"] or k["shared_bytes"] > limit] == []
    assert report["recompiled"] == []


@pytest.mark.real
def test_latent_attention_fits_and_uses_the_tensor_cores(capability):
    shapes = (
        "bfloat16:latent:deepseek:128",
        "bfloat16:latent:glm:8:fp8",
        "float16:latent:mistral:32",
    )
    report = compile_for(capability, shapes)
    kernels, limit = report["kernels"], report["shared_limit"]
    assert [k for k in kernels if k["spilled_bytes"] or k["shared_bytes"] > limit] == []
    assert report["recompiled"] == []
    products = [k for k in kernels if k["kernel"] in ("_attend_latents", "_score_tokens")]
    assert len(products) == 5 and all(kernel["tensor_cores"] for kernel in products)
