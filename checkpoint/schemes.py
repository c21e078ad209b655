"""What a quantised checkpoint's config says of each matrix, in one form for every format."""

import re
from dataclasses import dataclass, field
from typing import Literal

Element = Literal["int8", "int4", "fp8", "fp4"]
Method = Literal["fp8", "compressed-tensors", "modelopt", "mxfp4", "awq", "gptq", "gptq_v2"]
ScaleType = Literal["float32", "half", "e4m3", "e8m0"]

SMALLEST_GROUP = 16
ANY_MODULE = re.compile("")
# No format quantises these unless its config names them.
EMBEDDING = re.compile(r".*(embed|wte|wpe)")
ROUTER = re.compile(r".*\b(\w+_)?(gate|router)\b")
_SCALE_BITS: dict[ScaleType, int] = {"float32": 32, "half": 16, "e4m3": 8, "e8m0": 8}


@dataclass(frozen=True)
class Scheme:
    element: Element
    group: int | None = None  # the inputs that share a scale. None: all
    rows: int | None = 1  # and the outputs that do
    scales: ScaleType = "float32"  # as the format usually stores them; a file may differ
    zeros: bool = False
    reordered: bool = False  # a group's inputs are not neighbours

    def __post_init__(self) -> None:
        if self.group is not None and (self.group <= 0 or self.group % SMALLEST_GROUP):
            raise ValueError(
                f"groups of {self.group} are not supported, only multiples of {SMALLEST_GROUP}"
            )

    @property
    def bits(self) -> int:
        return int(self.element[-1])

    @property
    def held_bits(self) -> float:
        """For each weight, with its share of the scales and zero points."""
        extra = _SCALE_BITS[self.scales] + 8 * self.zeros
        return self.bits + (extra / self.group if self.group else 0)

    def __str__(self) -> str:
        if name := {("fp4", "e4m3"): "nvfp4", ("fp4", "e8m0"): "mxfp4"}.get(
            (self.element, self.scales)
        ):
            return name
        if not self.group:
            return f"{self.element} by {'channel' if self.rows else 'tensor'}"
        pieces = "groups of" if self.rows == 1 else f"blocks of {self.rows} by"
        return f"{self.element} in {pieces} {self.group}"


NVFP4 = Scheme("fp4", 16, scales="e4m3")
MXFP4 = Scheme("fp4", 32, scales="e8m0")


@dataclass(frozen=True)
class Quantization:
    """The tensors say whether a matrix is quantised, and this says how.

    The formats' lists of unquantised layers are matched in as many ways as there are programs, and
    are often incomplete. So they are needed only where there are no tensors to look at.
    """

    method: Method
    patterns: list[tuple[re.Pattern[str], Scheme]]  # the first that matches a module's name
    unquantised: list[re.Pattern[str]]
    named: dict[str, Scheme] = field(default_factory=dict)  # these come before the patterns
    digest: str = ""  # of its config

    @property
    def schemes(self) -> list[Scheme]:
        return list(dict.fromkeys([*(s for _, s in self.patterns), *self.named.values()]))

    def scheme_of(self, module: str) -> Scheme | None:
        """Of a module whose tensors are quantised."""
        parts = module.split(".")
        for depth in range(len(parts), 0, -1):  # one name may stand for all of a layer's experts
            if scheme := self.named.get(".".join(parts[:depth])):
                return scheme
        return next((scheme for pattern, scheme in self.patterns if pattern.match(module)), None)

    def expected(self, module: str) -> Scheme | None:
        """From the config alone. None if the module should be stored unquantised."""
        names, left = _spellings(module), (EMBEDDING, ROUTER, *self.unquantised)
        is_left = any(pattern.match(name) for pattern in left for name in names)
        if is_left and self.named.keys().isdisjoint(names):
            return None
        return next(filter(None, map(self.scheme_of, names)), None)

    def __str__(self) -> str:
        return f"{self.method} ({', '.join(dict.fromkeys(map(str, self.schemes))) or 'KV only'})"


def _spellings(module: str) -> list[str]:
    """Of one of our names: as it is, inside a multimodal wrapper, and as Mixtral has it."""
    wrapped = re.sub(r"^model\.", "model.language_model.", module), f"language_model.{module}"
    return [module, *wrapped, module.replace(".mlp.", ".block_sparse_moe.")]
