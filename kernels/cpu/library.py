"""Finding the compiled kernels, and calling them."""

import ctypes
import functools
import struct
import weakref
from collections.abc import Sequence
from importlib.util import find_spec
from itertools import count, takewhile
from typing import NamedTuple

from torch import Tensor

from ...common.errors import StartupError

# setup.py builds a library for each. A processor that runs one also runs those before it.
INSTRUCTION_SETS = ("portable", "avx2", "avx512", "avx512bf16")

Argument = Tensor | int | float | None


class Call(NamedTuple):
    """`arguments` are the fields of the kernel's struct in kernels.h. The first is its output."""

    kernel: str
    rows: int
    arguments: Sequence[Argument]


def words(arguments: Sequence[Argument]) -> list[int | float]:
    return [a.data_ptr() if isinstance(a, Tensor) else a or 0 for a in arguments]


@functools.cache
def runnable_libraries() -> dict[str, str]:
    """The path of each library that was built and that this processor runs, the newest last."""
    specs = {name: find_spec(f"{__package__}._{name}") for name in INSTRUCTION_SETS}
    paths = {name: spec.origin for name, spec in specs.items() if spec and spec.origin}
    if "portable" not in paths:
        return {}
    level = ctypes.CDLL(paths["portable"]).batonkv_processor_level()
    return {name: paths[name] for name in INSTRUCTION_SETS[: level + 1] if name in paths}


def fastest_instruction_set() -> str:
    libraries = runnable_libraries()
    fast_bf16 = ctypes.CDLL(libraries["portable"]).batonkv_has_fast_bf16()
    return [name for name in libraries if fast_bf16 or name != "avx512bf16"][-1]


class Library:
    """One build of the kernels, with a team of threads of its own. Calls release the GIL."""

    def __init__(self, path: str, threads: int) -> None:
        native = ctypes.CDLL(path)
        native.batonkv_kernel_name.argtypes = [ctypes.c_size_t]
        native.batonkv_kernel_name.restype = ctypes.c_char_p
        native.batonkv_start_team.restype = ctypes.c_void_p
        native.batonkv_stop_team.argtypes = [ctypes.c_void_p]
        native.batonkv_run.argtypes = [ctypes.c_void_p, ctypes.c_char_p, *[ctypes.c_int64] * 3]
        native.batonkv_run.restype = ctypes.c_char_p
        names = takewhile(bool, map(native.batonkv_kernel_name, count()))
        self._kernels = {name.decode(): index for index, name in enumerate(names)}
        self._run = native.batonkv_run
        self.panel_width: int = native.batonkv_panel_width()
        self.matrix_streams: int = native.batonkv_matrix_streams()
        self.stream_gap_bytes: int = native.batonkv_stream_gap_bytes()
        self.prefers_fixed_point = bool(native.batonkv_prefers_fixed_point())
        self._team = native.batonkv_start_team(threads) if threads > 0 else None
        if not self._team:
            raise StartupError(f"cannot start {threads} threads for the CPU kernels")
        # Not at exit: a daemon thread may still be inside a kernel then.
        weakref.finalize(self, native.batonkv_stop_team, self._team).atexit = False

    def encode(self, call: Call, tokens: int) -> bytes:
        """`call`, in a form that scales its rows from `tokens` to those of each run.

        It holds bare addresses, so the caller keeps the tensors alive.
        """
        layout = "".join(["d" if isinstance(a, float) else "q" for a in call.arguments])
        header = self._kernels[call.kernel], call.rows // tokens, 8 * len(layout)
        return struct.pack(f"3q{layout}", *header, *words(call.arguments))

    def run(self, calls: bytes, tokens: int, sequences: int = 0) -> None:
        if error := self._run(self._team, calls, len(calls), tokens, sequences):
            raise RuntimeError(error.decode())

    def run_once(self, call: Call, sequences: int = 0) -> None:
        if call.rows:
            self.run(self.encode(call, call.rows), call.rows, sequences)
