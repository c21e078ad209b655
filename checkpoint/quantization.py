"""How a checkpoint's matrices are quantised, or are to be."""

from typing import Literal

Rounding = Literal["fp8", "int8", "int4"]  # what a 16-bit checkpoint can become as it loads
