"""Each kind of parallelism, as real processes: on NCCL with several GPUs, and on gloo with none.

The nodes of a test share the same GPUs.
"""

from importlib.util import find_spec

import pytest
import torch

from support.device_engines import MEAN_BEHIND
from support.devices import ON_GPU, UCX_ON_DEVICE
from support.fleet import token_ids
from support.models import ids, reference_logprobs
from support.split_fleet import MODELS, assert_shapes_agree, front_of, nodes


def needs(gpus):
    too_few = ON_GPU and torch.cuda.device_count() < gpus
    return pytest.mark.skipif(too_few, reason=f"it needs {gpus} GPUs")


pytestmark = [pytest.mark.real, needs(2)]
ONE, TENSOR, STAGES, TWO_MACHINES = (1,), (1, "-tp=2"), (1, "-pp=2"), (2, "-tp=2")
EXPERTS, REPLICAS = (*TENSOR, "-ep"), (1, "-dp=2", "-ep")
SPLIT_STAGES, SPLIT_REPLICAS = (*STAGES, "-tp=2"), (*REPLICAS, "-tp=2")
NIXL = pytest.mark.skipif(not find_spec("nixl"), reason="NIXL is not installed")


@pytest.mark.parametrize(
    ("name", "holder", "receiver", "transport"),
    [
        pytest.param("dense", TENSOR, STAGES, "tcp", id="tensor-stages"),
        pytest.param("latent", EXPERTS, REPLICAS, "tcp", id="experts-replicas"),
        pytest.param("dense", STAGES, TWO_MACHINES, "nixl", id="nixl-machines", marks=NIXL),
        pytest.param("latent", SPLIT_STAGES, SPLIT_REPLICAS, "tcp", id="combined", marks=needs(4)),
    ],
)
def test_unlike_shapes_give_one_ranks_tokens(tmp_path, name, holder, receiver, transport):
    shared = {"flags": ["--num-blocks=128"], "env": UCX_ON_DEVICE}
    assert_shapes_agree(tmp_path, name, [ONE, holder], [receiver], transport, **shared)


def test_ranks_size_their_pool_and_add_up_in_bfloat16(tmp_path):
    model, flags = MODELS["dense"](tmp_path), ["--dtype=bfloat16", "--gpu-memory-utilization=0.1"]
    with nodes(model, ("decode", TENSOR), flags=flags) as (node,), front_of(model, node) as front:
        output = token_ids(front.complete(ids(70), 40))
        assert not node.metric("batonkv_kernel_fallback")
        verdicts = [line for line in node.log().splitlines() if "Symmetric memory" in line]
    print(*verdicts, sep="\n")
    assert bool(verdicts) == ON_GPU and not any("failed" in line for line in verdicts)
    scores = reference_logprobs(model, ids(70), output)
    assert (scores.amax(-1) - scores[range(len(output)), output]).mean() <= MEAN_BEHIND
