"""The forms that published checkpoints are read into."""

import torch

from batonkv.kernels.forms import Form

FORMS = {
    "fp8 by rows": Form("fp8"),
    "fp8 by blocks": Form("fp8", 128),
    "int8": Form("int8", 32, torch.bfloat16),
    "int4": Form("int4", 32, torch.bfloat16),
    "awq": Form("int4", 128, torch.float16, zeros=True),
    "gptq": Form("int8", 64, torch.float16, zeros=True, reordered=True),
    "mxfp4": Form("fp4", 32, torch.float8_e8m0fnu),
    "nvfp4": Form("fp4", 16, torch.float8_e4m3fn, row_scales=True),
}
