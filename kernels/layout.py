"""How the kernels lay out their operands."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .format import TILE, Format
from .groups import Groups, Ragged, Schedule, count_blocks

Shape = tuple[Any, ...]


class Operand(NamedTuple):
    """A group of activations or gradients, in one format and direction. `shapes` gives the layout.

    Without a format, `codes` is the plain matrix in either direction.
    """

    codes: Tensor
    scales: Tensor | None = None
    format: Format | None = None
    tensor_scales: Tensor | None = None  # FP32 [members], for a two-level format.


class Factors(NamedTuple):
    """One call's two operands of a weight gradient. Both are column-wise."""

    grad: Operand
    x: Operand
    schedule: Schedule


MOST_FACTORS = 4  # That one product takes.


def shapes(
    format: Format, columnwise: bool, rows: Any, cols: Any, parts: int, members: int, tiles: Any, scheduled: bool
) -> tuple[Shape, Shape]:
    """The shapes of an operand's codes and scales. Sizes may be arrays, for all the members of a ragged group.

    Row-wise codes are not padded, since they are what backward keeps. Column-wise codes are one transposed slab a
    tile, padded with zeros. In a `Schedule`, row-wise scales of 128 columns are transposed for the GEMM's TMA.
    """
    codes = (tiles, cols, format.count_codes(TILE)) if columnwise else (rows, format.count_codes(cols, parts))
    if format.per_tensor:
        return codes, (members,)
    if not columnwise:
        along = format.count_scales(cols, parts)
        if scheduled and format.span == TILE:
            return codes, (along, tiles if format.per_tile else tiles * TILE)
        return codes, (tiles if format.per_tile else rows, along)
    if format.per_row:
        return codes, (members, cols)
    if format.per_tile:
        return codes, (tiles, count_blocks(cols, parts))
    return codes, (tiles, cols) if format.span == TILE else (tiles, cols, format.count_scales(TILE))


def ragged_sizes(groups: Ragged, format: Format, columnwise: bool, parts: int) -> list[np.ndarray]:
    """How many codes, and how many scales, each member has."""
    heights, widths = np.array(groups, dtype=np.int64)
    found = shapes(format, columnwise, heights, parts * widths, parts, 1, -(-heights // TILE), False)
    return [math.prod(shape, start=np.ones_like(heights)) for shape in found]


def allocate_operand(
    like: Tensor, shape: Shape, groups: Groups, format: Format, columnwise: bool, parts: int = 1
) -> Operand:
    """Make room for a copy of values that have `shape`, on the device of `like`."""
    if isinstance(groups, Ragged):
        codes, scales = ((int(sizes.sum()),) for sizes in ragged_sizes(groups, format, columnwise, parts))
    else:
        (rows, cols), scheduled = shape, isinstance(groups, Schedule)
        codes, scales = shapes(format, columnwise, rows, cols, parts, groups.experts, groups.capacity, scheduled)
    return Operand(
        like.new_empty(codes, dtype=format.code_dtype),
        like.new_empty(scales, dtype=format.scale_dtype),
        format,
        like.new_empty(groups.experts, dtype=torch.float32) if format.two_level else None,
    )


class Delayed(NamedTuple):
    """Take per-tensor scales from amaxes that are known beforehand. Both tensors are FP32 [members]."""

    known: Tensor  # Zero where nothing is known. Such a member is scaled by its own amax.
    observed: Tensor  # Zeroed. It gets each member's own amax.
    complete: bool  # Whether the host is sure that `known` holds no zero.


class Copies(NamedTuple):
    """What a pass over a group writes. Anything may be left out."""

    rowwise: Operand | None = None
    columnwise: Operand | None = None
    column_sums: Tensor | None = None  # FP32 [tiles, cols]: one sum a tile, taken before quantization.
    parts: int = 1
    delayed: Delayed | None = None

    @staticmethod
    def allocate(
        like: Tensor,
        shape: Shape,
        groups: Groups,
        rowwise: Format | None = None,
        columnwise: Format | None = None,
        column_sums: bool = False,
        parts: int = 1,
        delayed: Delayed | None = None,
    ) -> Copies:
        by_row = allocate_operand(like, shape, groups, rowwise, False, parts) if rowwise else None
        by_column = allocate_operand(like, shape, groups, columnwise, True, parts) if columnwise else None
        sums = None
        if column_sums:
            assert not isinstance(groups, Ragged)
            sums = like.new_empty((groups.capacity, shape[1]), dtype=torch.float32)
        return Copies(by_row, by_column, sums, parts, delayed if rowwise or columnwise else None)

    def unquantized(self, matrix: Tensor) -> Copies:
        """These column sums, with `matrix` as the copy in both directions."""
        operand = Operand(matrix)
        return Copies(operand, operand, self.column_sums, self.parts)


def allocate_transpose(x: Operand, schedule: Schedule, format: Format) -> Copies:
    """Make room for a column-wise copy of the row-wise `x`. Under one scale a tensor, it shares that of `x`."""
    copy = allocate_operand(x.codes, x.codes.shape, schedule, format, True)
    return Copies(None, copy._replace(scales=x.scales) if format.per_tensor and format == x.format else copy)


class Weights(NamedTuple):
    """All experts' weights as the right operand of `rows x [n, k]ᵀ`.

    Quantized, each part is padded with zeros to whole blocks, and codes are [experts, k blocks, n blocks * 128, 128].
    Codes and scales are laid out like a column-wise operand of the padded [k, n] matrices. Not quantized, codes are
    [experts, n, k].
    """

    codes: Tensor
    scales: Tensor | None
    format: Format | None
    n: int
    n_parts: int = 1
    k_parts: int = 1


def allocate_weights(like: Tensor, format: Format, experts: int, n: int, k: int, n_parts: int, k_parts: int) -> Weights:
    cols, slabs = TILE * count_blocks(n, n_parts), count_blocks(k, k_parts)
    _, scales = shapes(format, True, None, cols, 1, experts, slabs, False)
    return Weights(
        like.new_empty((experts, slabs, cols, TILE), dtype=format.code_dtype),
        like.new_empty(scales if format.span is None else (experts, *scales), dtype=format.scale_dtype),
        format,
        n,
        n_parts,
        k_parts,
    )


def addressable(scales: Tensor | None) -> Tensor | None:
    """Triton has no E8M0 type, so kernels get those scales as bytes."""
    return scales.view(torch.uint8) if scales is not None and scales.dtype == torch.float8_e8m0fnu else scales
