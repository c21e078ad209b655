"""Reading a checkpoint's tensors one at a time, and accounting for every one."""

import pickle
import re
import zipfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from ..checkpoint.files import weight_files
from ..checkpoint.schemes import Quantization, Scheme
from ..common.errors import StartupError
from ..kernels.quantized import Weight
from .formats.base import FLOATS, WeightFormat
from .formats.finding import FOR_ACTIVATIONS, quantised_matrices

_SAMPLED_VALUES = 4096
_MAPPINGS_OF_A_FILE = 64
# From PEFT's and other families' names for a tensor to the one that the decoder asks for.
_RENAMES = {
    r"^base_model\.model\.": "",
    r"^(language_model\.model|model\.language_model)\.": "model.",
    r"^language_model\.lm_head\.": "lm_head.",
    r"^backbone\.(?=embeddings\.weight|layers\.|norm_f\.)": "model.",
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

    def matrix(self, name: str, outputs: int, inputs: int, dtype: torch.dtype) -> Weight:
        """As `take`, but it may be quantised. `dtype` is the model's."""

    def matrices(
        self, name: str, shape: tuple[int, int, int], dtype: torch.dtype, transposed: bool
    ) -> Iterable[Weight]:
        """A `matrix` for each expert, from one tensor. Only plain values can be `transposed`."""

    def skip(self, pattern: str) -> None:
        """Leave out the tensors in whose names it is found."""

    def leave(self, module: str) -> None:
        """Its tensors are another rank's. They count in the digest all the same."""

    def scheme(self, name: str) -> Scheme | None:
        """Of a matrix that is still to be taken."""

    def finish(self) -> str:
        """Check that every tensor was taken, and return a digest of them."""


class _Safetensors:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.aliases: list[str] = []
        self._mapping: Any = None
        self._bytes_left = 0
        try:
            with safe_open(path, "pt") as shard:
                self.names: list[str] = shard.keys()
        except (SafetensorError, OSError) as error:
            raise StartupError(f"{path} is damaged or truncated: {error}") from None

    def read(self, name: str) -> Tensor:
        # Pages leave this process with their mapping, so one serves only a little of the file.
        # It serves several small tensors, since each new one parses a header of thousands.
        if not (mapping := self._mapping):
            mapping = safe_open(self.path, "pt")
            self._bytes_left = self.path.stat().st_size // _MAPPINGS_OF_A_FILE
        tensor: Tensor = mapping.get_tensor(name)
        self._bytes_left -= tensor.nbytes
        self._mapping = mapping if self._bytes_left > 0 else None
        return tensor

    def read_all(self) -> dict[str, Tensor]:
        return load_file(self.path)


class _Pickled:
    """It holds a tied tensor under each of its names, where safetensors keeps only the first."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:  # files of torch 1.5 and before are no archives, and cannot be mapped
            self._tensors = torch.load(
                path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path)
            )
            first_names = {
                (tensor.data_ptr(), tensor.shape, tensor.stride()): name
                for name, tensor in reversed(self._tensors.items())
            }
        except (pickle.UnpicklingError, AttributeError):
            raise StartupError(f"{path} is damaged, or holds more than named tensors") from None
        except Exception as error:  # whichever the cut or the changed byte has led the reader to
            reason = next(iter(str(error).splitlines()), type(error).__name__)
            raise StartupError(f"{path} is damaged or truncated: {reason}") from None
        self.names: list[str] = list(first_names.values())
        self.aliases: list[str] = list(self._tensors.keys() - self.names)

    def read(self, name: str) -> Tensor:
        tensor: Tensor = self._tensors[name]
        return tensor.detach()

    def read_all(self) -> dict[str, Tensor]:
        return {name: self.read(name) for name in self._tensors}


_File = _Safetensors | _Pickled


def _open_files(place: Path) -> Iterator[_File]:
    for path in [place] if place.is_file() else weight_files(place):
        yield _Pickled(path) if path.suffix == ".bin" else _Safetensors(path)


def stored_tensors(folder: Path, without: Collection[str] = ()) -> dict[str, Tensor]:
    """All of them, mapped rather than read, and named as the files spell them."""
    tensors: dict[str, Tensor] = {}
    for file in _open_files(folder):
        # If only a few are wanted, each can have a mapping whose pages leave when it does.
        wanted = (name for name in (*file.names, *file.aliases) if name not in without)
        found = {name: file.read(name) for name in wanted} if without else file.read_all()
        for name, tensor in found.items():
            if name.endswith(("weight", "_proj")):  # masks and tables are often whole numbers
                _refuse_quantised(file, name, tensor)
            tensors[name] = tensor
    return tensors


class StoredTensors(Mapping[str, Tensor]):
    """Named as the files spell them, and each mapped only while it is in use."""

    def __init__(self, place: Path) -> None:
        self.files = list(_open_files(place))
        self._holders = {name: file for file in self.files for name in file.names}

    def __getitem__(self, name: str) -> Tensor:
        return self._holders[name].read(name)

    def __contains__(self, name: object) -> bool:
        return name in self._holders

    def __iter__(self) -> Iterator[str]:
        return iter(self._holders)

    def __len__(self) -> int:
        return len(self._holders)


def _refuse_quantised(file: _File, name: str, tensor: Tensor) -> None:
    if tensor.dtype not in FLOATS:
        raise StartupError(
            f"{file.path}: tensor {name} is {tensor.dtype}; quantised weights need a "
            "quantization_config that covers them"
        )


def digest_of(folder: Path) -> str:
    """What `StoredWeights.finish` gives once all are taken, whatever their shapes and types."""
    return _joined(
        [
            (renamed(name), sampled_digest(file.read(name)))
            for file in _open_files(folder)
            for name in file.names
            if not _NOT_NEEDED.search(name)
        ]
    )


class StoredWeights:
    def __init__(self, place: Path, quantization: Quantization | None = None) -> None:
        """`place` is a model's folder, or an adapter's one file."""
        self._place, self._is_quantised = place, bool(quantization)
        self._untaken: dict[str, tuple[_File, str]] = {}  # with its name in that file
        self._aliases: dict[str, tuple[_File, str]] = {}  # may be taken, and need not be
        self._digests: list[tuple[str, bytes]] = []
        self._left: set[str] = set()
        tensors = StoredTensors(place)
        self._quantised: dict[str, WeightFormat] = {
            renamed(matrix.weight): matrix
            for matrix in (quantised_matrices(tensors, quantization) if quantization else ())
        }
        for file in tensors.files:
            self._untaken |= {
                renamed(n): (file, n) for n in file.names if not _NOT_NEEDED.search(n)
            }
            self._aliases |= {renamed(n): (file, n) for n in file.aliases}

    def has(self, name: str) -> bool:
        return name in self._untaken or name in self._quantised

    def scheme(self, name: str) -> Scheme | None:
        return self._quantised[name].scheme if name in self._quantised else None

    def matrix(self, name: str, outputs: int, inputs: int, dtype: torch.dtype) -> Weight:
        if not (stored := self._quantised.pop(name, None)):
            return self.take(name, outputs, inputs)
        for each in stored.stored_names():
            self._account_for(renamed(each))
        return stored.read(outputs, inputs, dtype)

    def matrices(
        self, name: str, shape: tuple[int, int, int], dtype: torch.dtype, transposed: bool
    ) -> Iterable[Weight]:
        count, outputs, inputs = shape
        if not (stored := self._quantised.pop(name, None)):
            return (
                self.take(name, count, inputs, outputs).mT
                if transposed
                else self.take(name, *shape)
            )
        if (found := stored.shape()[:-2]) != (count,):
            raise StartupError(f"{name} holds {list(found)} experts, but the config means {count}")
        for each in stored.stored_names():
            self._account_for(renamed(each))
        return (replace(stored, expert=i).read(outputs, inputs, dtype) for i in range(count))

    def skip(self, pattern: str) -> None:
        self._untaken = {n: at for n, at in self._untaken.items() if not re.search(pattern, n)}

    def leave(self, module: str) -> None:
        self._left.add(module)

    def _account_for(self, name: str) -> None:
        file, stored_name = self._untaken.pop(name)
        self._digests.append((name, sampled_digest(file.read(stored_name))))

    def stored_name(self, name: str) -> str:
        return self._untaken[name][1]

    def take(self, name: str, *shape: int) -> Tensor:
        if not (found := self._untaken.pop(name, None) or self._aliases.pop(name, None)):
            raise StartupError(f"{self._place} lacks the tensor {name}")
        file, name = found
        tensor = file.read(name)
        if tensor.shape != shape:
            raise StartupError(
                f"{file.path}: tensor {name} has shape {list(tensor.shape)}, "
                f"but the config means {list(shape)}"
            )
        _refuse_quantised(file, name, tensor)
        self._digests.append((renamed(name), sampled_digest(tensor)))
        return tensor

    def finish(self) -> str:
        self._aliases.clear()  # and with them the files' mappings
        self._quantised.clear()
        for name, (file, stored_name) in list(self._untaken.items()):
            # AutoGPTQ gave a bias of zeros to each matrix that had none.
            is_void = name.endswith("_proj.bias") and not file.read(stored_name).any()
            is_left = is_within(name, self._left)
            if is_left or FOR_ACTIVATIONS.search(name) or (is_void and self._is_quantised):
                self._account_for(name)
        if unused := sorted(name for _, name in self._untaken.values()):
            raise StartupError(f"{self._place} has a tensor that batonkv does not use: {unused[0]}")
        return _joined(self._digests)


def is_within(name: str, modules: Collection[str]) -> bool:
    return any(name[:at] in modules for at, letter in enumerate(name) if letter == ".")


def sampled_digest(tensor: Tensor) -> bytes:
    # An odd stride visits every column of a matrix whose width is a power of two.
    sample = tensor.flatten()[:: tensor.numel() // _SAMPLED_VALUES | 1]
    return sha256(sample.float().numpy().tobytes()).digest()


def _joined(named_digests: list[tuple[str, bytes]]) -> str:
    return sha256(b"".join(digest for _, digest in sorted(named_digests))).hexdigest()


def renamed(name: str) -> str:
    """From a tensor's or a module's name in a file to ours."""
    for pattern, replacement in _RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


class RandomWeights:
    """`--load-format dummy`: the same made-up values in every process."""

    def has(self, name: str) -> bool:
        return False

    def scheme(self, name: str) -> Scheme | None:
        return None

    def matrix(self, name: str, outputs: int, inputs: int, dtype: torch.dtype) -> Weight:
        return self.take(name, outputs, inputs)

    def matrices(
        self, name: str, shape: tuple[int, int, int], dtype: torch.dtype, transposed: bool
    ) -> Iterable[Weight]:
        return (self.take(f"{name}.{expert}", *shape[1:]) for expert in range(shape[0]))

    def skip(self, pattern: str) -> None:
        pass

    def leave(self, module: str) -> None:
        pass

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
