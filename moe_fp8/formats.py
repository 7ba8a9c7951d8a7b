"""Number formats, as data."""

from dataclasses import dataclass

import torch

from .kernels.layout import FP8, TILE, Scaling
from .presets import look_up

_SCALINGS = {(1, TILE): Scaling.VECTOR, (TILE, TILE): Scaling.TILE}


@dataclass(frozen=True)
class Format:
    """Elements of `dtype`, with one FP32 power-of-two scale for each `block`.

    A block's second side runs along the dimension that the GEMM reduces: a row-wise copy's columns, and a
    column-wise copy's rows.
    """

    name: str
    block: tuple[int, int]
    dtype: torch.dtype = FP8

    def __post_init__(self) -> None:
        if self.block not in _SCALINGS or self.dtype != FP8:
            raise ValueError(
                f"No kernel writes {self.dtype} in blocks of {self.block}. They write {FP8} in {list(_SCALINGS)}."
            )


BLOCKWISE = Format("blockwise", (1, TILE))
BLOCKWISE_2D = Format("blockwise_2d", (TILE, TILE))
FORMATS = {format.name: format for format in (BLOCKWISE, BLOCKWISE_2D)}


def get_format(format: str | Format) -> Format:
    return look_up(format, FORMATS, Format)


def scaling_of(format: Format | None) -> Scaling:
    """What the kernels need to know of a format. No format means no quantization."""
    return Scaling.NONE if format is None else _SCALINGS[format.block]
