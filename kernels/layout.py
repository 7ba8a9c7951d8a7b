"""How the kernels lay out their operands.

Every expert's rows are cut into tiles of 128; its last tile may be short. A `Schedule` lists the tiles.
A matrix may consist of `parts` equal runs of columns (a GLU's gate and up), and blocks restart in each.
"""

from __future__ import annotations

import enum
import itertools
from typing import NamedTuple

import torch
from torch import Tensor

TILE = 128
FP8 = torch.float8_e4m3fn


def count_blocks(width: int, parts: int = 1) -> int:
    return parts * -(-width // (parts * TILE))


class Scaling(enum.Enum):
    """Which elements share a scale."""

    NONE = enum.auto()  # Not quantized: the values keep their dtype.
    VECTOR = enum.auto()  # 128 elements along the dimension that the GEMM reduces.
    TILE = enum.auto()  # 128 x 128 elements.


class Schedule(NamedTuple):
    """The row tiles of all experts, in order."""

    tiles: Tensor  # int32 [capacity, 3]: expert, first row, row count. Unused tiles come last, with no rows.
    starts: Tensor  # int32 [experts + 1, 2]: first tile, first row. The last entry holds the totals.

    @staticmethod
    def allocate(experts: int, rows: int, device: torch.device) -> Schedule:
        # Enough for any split of the rows, so that no size depends on counts that only the device knows.
        capacity = max(1, min(rows, (rows + (TILE - 1) * experts) // TILE))
        return Schedule(
            torch.empty((capacity, 3), dtype=torch.int32, device=device),
            torch.empty((experts + 1, 2), dtype=torch.int32, device=device),
        )

    @property
    def capacity(self) -> int:
        return self.tiles.shape[0]

    @property
    def experts(self) -> int:
        return self.starts.shape[0] - 1

    def row_ends(self) -> Tensor:
        return self.starts[1:, 1].clone(memory_format=torch.contiguous_format)  # Stride 1 even for one expert.

    def locate_rows(self, rows: int) -> tuple[Tensor, Tensor]:
        """Return each row's position among the padded tiles, and its expert. Unowned rows get some valid ones."""
        row = torch.arange(rows, device=self.starts.device)
        expert = torch.searchsorted(self.row_ends(), row, right=True).clamp_(max=self.experts - 1)
        first_tile, first_row = self.starts[expert].long().unbind(1)
        return (first_tile * TILE + row - first_row).clamp_(max=self.capacity * TILE - 1), expert

    def spans(self) -> list[list[tuple[int, int]]]:
        """Each expert's range of tiles, and each expert's range of rows. This waits for the device."""
        return [list(itertools.pairwise(starts)) for starts in self.starts.T.tolist()]


class Operand(NamedTuple):
    """Activations or gradients, ready for a GEMM.

    |             | codes                 | scales, VECTOR             | scales, TILE       |
    | row-wise    | [rows, cols]          | [blocks, capacity * 128]   | [blocks, capacity] |
    | column-wise | [capacity, cols, 128] | [capacity, cols]           | [capacity, blocks] |

    Row-wise codes are not padded, since they are what backward keeps. Column-wise codes are one transposed
    slab a tile, padded with zeros. With `Scaling.NONE`, `codes` is the plain matrix in either role.
    """

    codes: Tensor
    scales: Tensor | None
    scaling: Scaling


class Weights(NamedTuple):
    """All experts' weights as the right operand of `rows x [n, k]ᵀ`.

    Quantized, each part is padded with zeros to whole blocks: codes are [experts, k blocks, n blocks * 128, 128]
    and scales [experts, k blocks, n blocks]. Not quantized, codes are [experts, n, k] and there are no scales.
    """

    codes: Tensor
    scales: Tensor | None
    n: int
    n_parts: int
    k_parts: int


class Copies(NamedTuple):
    """What one pass over a matrix writes. Anything may be left out."""

    rowwise: Operand | None
    columnwise: Operand | None
    column_sums: Tensor | None  # FP32 [capacity, cols]: one sum a tile, taken before quantization.

    @staticmethod
    def allocate(
        like: Tensor,
        cols: int,
        schedule: Schedule,
        rowwise: Scaling | None = None,
        columnwise: Scaling | None = None,
        column_sums: bool = False,
        parts: int = 1,
    ) -> Copies:
        """Make room for copies of a matrix with the rows, dtype and device of `like`."""
        rows, capacity, blocks = like.shape[0], schedule.capacity, count_blocks(cols, parts)

        def operand(scaling: Scaling, codes: tuple[int, ...], scales: tuple[int, ...]) -> Operand:
            return Operand(like.new_empty(codes, dtype=FP8), like.new_empty(scales, dtype=torch.float32), scaling)

        by_row = by_column = None
        if Scaling.NONE in (rowwise, columnwise):
            by_row = by_column = Operand(like.new_empty((rows, cols)), None, Scaling.NONE)
        else:
            if rowwise is not None:
                scales = (blocks, capacity if rowwise is Scaling.TILE else capacity * TILE)
                by_row = operand(rowwise, (rows, cols), scales)
            if columnwise is not None:
                scales = (capacity, blocks if columnwise is Scaling.TILE else cols)
                by_column = operand(columnwise, (capacity, cols, TILE), scales)
        return Copies(by_row, by_column, like.new_empty((capacity, cols), dtype=torch.float32) if column_sums else None)


def allocate_weights(like: Tensor, experts: int, n: int, k: int, n_parts: int, k_parts: int) -> Weights:
    n_blocks, k_blocks = count_blocks(n, n_parts), count_blocks(k, k_parts)
    codes = like.new_empty((experts, k_blocks, n_blocks * TILE, TILE), dtype=FP8)
    return Weights(codes, like.new_empty((experts, k_blocks, n_blocks), dtype=torch.float32), n, n_parts, k_parts)
