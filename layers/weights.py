"""Reading a checkpoint's tensors one at a time, and accounting for every one."""

import re
from hashlib import sha256
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..checkpoint.files import weight_files
from ..common.errors import StartupError

_SAMPLED_VALUES = 4096
# From PEFT's and other families' names for a tensor to the one that the decoder asks for.
_RENAMES = {
    r"^base_model\.model\.": "",
    r"^(language_model\.model|model\.language_model)\.": "model.",
    r"^language_model\.lm_head\.": "lm_head.",
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.w1\.": ".gate_proj.",
    r"\.w2\.": ".down_proj.",
    r"\.w3\.": ".up_proj.",
}
# Rotary frequencies follow from the config, and only text is served.
_NOT_NEEDED = re.compile(r"\.inv_freq$|(^|\.)(vision_tower|multi_modal_projector)\.")


class Weights(Protocol):
    def take(self, name: str, *shape: int) -> Tensor:
        """Mapped rather than read, so that a rank reads little more than the slice it copies."""

    def has(self, name: str) -> bool: ...

    def finish(self) -> str:
        """Check that every tensor was taken, and return a digest of them."""


class StoredWeights:
    def __init__(self, place: Path) -> None:
        """`place` is a model's folder, or an adapter's one file."""
        self._place = place
        self._untaken: dict[str, tuple[Path, str]] = {}  # with its name in that file
        self._digests: dict[str, bytes] = {}
        for path in [place] if place.is_file() else weight_files(place):
            try:
                with safe_open(path, "pt") as shard:
                    names = shard.keys()
            except (SafetensorError, OSError) as error:
                raise StartupError(f"{path} is damaged or truncated: {error}") from None
            self._untaken |= {_renamed(n): (path, n) for n in names if not _NOT_NEEDED.search(n)}

    def has(self, name: str) -> bool:
        return name in self._untaken

    def stored_name(self, name: str) -> str:
        return self._untaken[name][1]

    def take(self, name: str, *shape: int) -> Tensor:
        if name not in self._untaken:
            raise StartupError(f"{self._place} lacks the tensor {name}")
        # One mapping a tensor: its pages leave this process as soon as it has been packed.
        path, name = self._untaken.pop(name)
        with safe_open(path, "pt") as shard:
            tensor: Tensor = shard.get_tensor(name)
        if tensor.shape != shape:
            raise StartupError(
                f"{path}: tensor {name} has shape {list(tensor.shape)}, "
                f"but the config means {list(shape)}"
            )
        if tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise StartupError(
                f"{path}: tensor {name} is {tensor.dtype}; quantised weights are not supported"
            )
        # An odd stride visits every column of a matrix whose width is a power of two.
        sample = tensor.flatten()[:: tensor.numel() // _SAMPLED_VALUES | 1]
        self._digests[_renamed(name)] = sha256(sample.float().numpy().tobytes()).digest()
        return tensor

    def finish(self) -> str:
        if unused := sorted(name for _, name in self._untaken.values()):
            raise StartupError(f"{self._place} has a tensor that batonkv does not use: {unused[0]}")
        return sha256(b"".join(digest for _, digest in sorted(self._digests.items()))).hexdigest()


def _renamed(name: str) -> str:
    for pattern, replacement in _RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


class RandomWeights:
    """`--load-format dummy`: the same made-up values in every process."""

    def has(self, name: str) -> bool:
        return False

    def take(self, name: str, *shape: int) -> Tensor:
        if "norm" in name:
            return torch.ones(shape)
        generator = torch.Generator().manual_seed(
            int.from_bytes(sha256(name.encode()).digest()[:4])
        )
        # Repeating a prime number of values fills billions quickly, with rows that differ.
        count = torch.Size(shape).numel()
        stretch = torch.randn(min(count, 1_000_003), generator=generator) * shape[-1] ** -0.5
        values: Tensor = stretch.bfloat16().repeat(-(-count // len(stretch)))
        return values[:count].view(shape)

    def finish(self) -> str:
        return "dummy"
