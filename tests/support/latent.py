"""Sizes at which to compare latent attention's kernels with the reference."""

import torch
from transformers import AutoConfig

from batonkv.checkpoint.latent import latent_config
from batonkv.kernels.backend import FP8
from batonkv.kernels.latent_choice import latent_trials
from batonkv.kernels.reference import ReferenceBackend
from batonkv.kernels.selfcheck import compare

_ODD = {"kv_lora_rank": 37, "qk_nope_head_dim": 10, "qk_rope_head_dim": 6, "v_head_dim": 19}
_ODD |= {"num_attention_heads": 3, "index_head_dim": 11, "index_n_heads": 21}


def latent_sizes(model_type, **keys):
    """Those of the published model, unless `keys` changes them."""
    return latent_config(AutoConfig.for_model(model_type, **keys))


def odd_sizes(model_type):
    return latent_sizes(model_type, **_ODD, rope_interleave=model_type != "mistral4")


def assert_trials_agree(backend, config, tolerance, dtype=torch.float32, fp8=False, block_size=16):
    def trials(ops, own_dtype):
        generator = torch.Generator().manual_seed(0)

        def values(*shape):
            return torch.randn(shape, generator=generator).to(dtype).to(own_dtype)

        def activations(*shape):
            is_cpp = ops.name.startswith("cpu")
            return values(*shape).to(ops.device, torch.float32 if is_cpp else own_dtype)

        kv_dtype = FP8 if fp8 else own_dtype
        return latent_trials(ops, config, block_size, kv_dtype, values, activations)

    both = trials(backend, dtype), trials(ReferenceBackend(torch.device("cpu")), torch.float32)
    for (name, ours), (_, theirs) in zip(*both, strict=True):
        compare(name, ours, theirs, tolerance)
