"""What nodes of two releases must agree on before they exchange a block."""

from dataclasses import replace

import msgspec

from batonkv.checkpoint.adapter import Adapter
from batonkv.engine.engine import load_engine
from batonkv.engine.settings import EngineSettings
from batonkv.scheduling.step import Chunk, Step

from .checkpoints import ADAPTERS, CHECKPOINTS, VOCAB, save_adapter, save_checkpoint

try:
    from batonkv.checkpoint.checkpoint import Checkpoint
except ModuleNotFoundError:  # in 0.1
    from batonkv.checkpoint.config import Checkpoint

# The GPU's kernels lay a block out as the reference ones do.
CASES = [f"{name} reference float32" for name in CHECKPOINTS]
CASES += ["llama cpu float32", "llama cpu bfloat16", "qwen3 cpu float16", "gemma3 cpu bfloat16"]
_PROMPT = [position * 37 % VOCAB for position in range(32)]
_KV_STRIDE = 89  # a prime, so that the sample has every head, layer and half of a block


def observe(folder, case):
    """A fingerprint, and some of the values in the block that it vouches for."""
    name, kernels, dtype = case.split()
    settings = EngineSettings(dtype=dtype, device="cpu", kernels=kernels, threads=1, num_blocks=8)
    if hasattr(settings, "keep_whole_windows"):  # not in 0.1
        settings = replace(settings, keep_whole_windows=True)
    adapters = {kind: Adapter.open(save_adapter(folder / kind, kind)) for kind in ADAPTERS}
    checkpoint = Checkpoint.open(save_checkpoint(folder / "model", name))
    engine = load_engine(checkpoint, settings, adapters)
    step = Step([Chunk(0, 0, _PROMPT, [4, 5], None)], num_tokens=len(_PROMPT))
    engine.runner.launch(step).result()
    return {
        "fingerprint": msgspec.to_builtins(engine.fingerprint),
        "digest": engine.fingerprint.digest(),
        "adapters": engine.adapters,
        "block_bytes": engine.pool[5].nbytes,
        "kv": [round(value, 4) for value in engine.pool[5].flatten()[::_KV_STRIDE].tolist()],
    }


def record(folder):
    return {case: observe(folder / case, case) for case in CASES}
