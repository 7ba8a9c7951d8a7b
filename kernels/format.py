"""A number format as data: an element type, a block shape and a scale rule."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

TILE = 128
E4M3, E5M2, E2M1 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float4_e2m1fn_x2

_LARGEST = {E4M3: 448.0, E5M2: 57344.0, E2M1: 6.0}
_SCALE_DTYPES = {"power_of_two": torch.float32, "exact": torch.float32, "e8m0": torch.float8_e8m0fnu, "e4m3": E4M3}
_VECTORS = ((1, 16), (1, 32), (1, 64), (1, TILE))
_BLOCKS = (*_VECTORS, (TILE, TILE), (1, None), (None, None))


@dataclass(frozen=True)
class Format:
    """Elements of `dtype`, with one scale for each `block`. `None` in a block stands for the whole extent.

    A block's second side runs along the dimension that the GEMM reduces: a row-wise copy's columns, and a
    column-wise copy's rows. `rule` says how a block's largest magnitude becomes its scale:

    - `exact`: FP32, such that the largest magnitude becomes the largest element.
    - `power_of_two`: the same, rounded up to a power of two.
    - `e8m0`: a power of two in one byte.
    - `e4m3`: one byte, under an FP32 scale for the whole tensor.
    """

    name: str
    block: tuple[int | None, int | None]
    dtype: torch.dtype = E4M3
    rule: str = "power_of_two"

    def __post_init__(self) -> None:
        for field, known in (("block", _BLOCKS), ("dtype", tuple(_LARGEST)), ("rule", tuple(_SCALE_DTYPES))):
            if getattr(self, field) not in known:
                raise ValueError(f"A format's {field} must be one of {list(known)}, not {getattr(self, field)!r}.")
        if (self.packed or self.two_level) and self.block not in _VECTORS:
            raise ValueError(f"4-bit elements and E4M3 scales need one of the blocks {list(_VECTORS)}.")

    def __hash__(self) -> int:
        return hash(self.name)  # Every call hashes several formats.

    @cached_property
    def span(self) -> int | None:
        """A block's length along the dimension that the GEMM reduces."""
        return self.block[1]

    @cached_property
    def per_tile(self) -> bool:
        return self.block == (TILE, TILE)

    @cached_property
    def per_row(self) -> bool:
        return self.block == (1, None)

    @cached_property
    def per_tensor(self) -> bool:
        return self.block == (None, None)

    @cached_property
    def per_token(self) -> bool:
        """Whether a row's codes and scales depend on no other row."""
        return self.block[0] == 1 and not self.two_level

    @cached_property
    def two_level(self) -> bool:
        """Whether a scale for the whole tensor multiplies those of the blocks."""
        return self.rule == "e4m3"

    @cached_property
    def needs_tensor_amax(self) -> bool:
        return self.per_tensor or self.two_level

    @cached_property
    def packed(self) -> bool:
        """Whether a byte holds two elements, the even one in its low half."""
        return self.dtype == E2M1

    @cached_property
    def largest(self) -> float:
        return _LARGEST[self.dtype]

    @cached_property
    def largest_bits(self) -> int:
        return int(np.float32(self.largest).view(np.int32))

    @cached_property
    def code_dtype(self) -> torch.dtype:
        # PyTorch has almost no operations on its 4-bit dtype, not even a copy on every device.
        return torch.uint8 if self.packed else self.dtype

    @cached_property
    def scale_dtype(self) -> torch.dtype:
        return _SCALE_DTYPES[self.rule]

    def count_codes(self, cols: int, parts: int = 1) -> int:
        """Bytes in a row. Bytes restart in each of its `parts`, as blocks do."""
        return parts * -(-cols // (2 * parts)) if self.packed else cols

    def count_scales(self, cols: int, parts: int = 1) -> int:
        """Scales along a row."""
        return 1 if self.span is None else parts * -(-cols // (parts * self.span))

    def scale_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of a tensor's scales in their plain order. Blocks lie in the last two dimensions."""
        if self.per_tensor:
            return (1,) * len(shape)
        if self.per_tile and len(shape) > 1:
            return *shape[:-2], -(-shape[-2] // TILE), self.count_scales(shape[-1])
        return *shape[:-1], self.count_scales(shape[-1])
