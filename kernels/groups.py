"""How a buffer is divided among the members of a group, such as the experts of a layer.

Every member's rows are cut into tiles of 128; its last tile may be short. A matrix may consist of `parts` equal runs
of columns (a GLU's gate and up), and blocks restart in each.
"""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .format import TILE

Spans = list[list[tuple[int, int]]]
"""Each member's range of tiles, and each member's range of rows."""


def count_blocks(width: int, parts: int = 1) -> int:
    return parts * -(-width // (parts * TILE))


class Schedule(NamedTuple):
    """Members of one width, whose heights only the device needs to know: the row tiles of all of them, in order."""

    tiles: Tensor  # int32 [capacity, 3]: expert, first row, row count. Unused tiles come last, with no rows.
    starts: Tensor  # int32 [experts + 1, 2]: first tile, first row. The last entry holds the totals.

    @staticmethod
    def allocate(counts: Tensor, rows: int) -> Schedule:
        experts = counts.shape[0]
        # Enough for any split of the rows, so that no size depends on counts that only the device knows.
        capacity = max(1, min(rows, (rows + (TILE - 1) * experts) // TILE))
        return Schedule(
            counts.new_empty((capacity, 3), dtype=torch.int32),
            counts.new_empty((experts + 1, 2), dtype=torch.int32),
        )

    @property
    def capacity(self) -> int:
        return self.tiles.shape[0]

    @property
    def experts(self) -> int:
        return self.starts.shape[0] - 1

    def row_ends(self) -> Tensor:
        return self.starts[1:, 1].clone(memory_format=torch.contiguous_format)  # Stride 1 even for one expert.

    def owners(self, rows: int) -> Tensor:
        """Each row's expert. Unowned rows get the last."""
        row = torch.arange(rows, device=self.starts.device)
        return torch.searchsorted(self.row_ends(), row, right=True).clamp_(max=self.experts - 1)

    def spans(self) -> Spans:
        """This waits for the device."""
        return [list(itertools.pairwise(starts)) for starts in self.starts.T.tolist()]


class Even(NamedTuple):
    """Members of one shape. Kernels find their tiles by arithmetic, so nothing is launched to plan them."""

    experts: int
    height: int

    @property
    def capacity(self) -> int:
        return self.experts * count_blocks(self.height)

    def spans(self) -> Spans:
        steps = count_blocks(self.height), self.height
        return [[(member * step, (member + 1) * step) for member in range(self.experts)] for step in steps]


class Ragged(NamedTuple):
    """Members of any shapes, one after another in flat buffers. Each is laid out like an `Even` group of one."""

    heights: tuple[int, ...]
    widths: tuple[int, ...]  # Of one part.

    @property
    def experts(self) -> int:
        return len(self.heights)


Groups = Schedule | Even | Ragged


class Routes(NamedTuple):
    """Which token each row of a schedule stands for, and the other way round."""

    sources: Tensor  # int32 [rows]
    slots: Tensor  # int32 [tokens, k]: a row for each pair of a token and an expert.


# The fields of a ragged member's record. The first eight hold how many runs of 1, 2, 4, ... 128 columns come before
# it, and the next four how many rows, columns, slab rows and tiles.
ROWS_BEFORE, COLS_BEFORE, SLAB_ROWS_BEFORE, TILES_BEFORE, HEIGHT, WIDTH, MEMBER, _FIELDS = range(8, 16)


@functools.lru_cache(maxsize=64)
def ragged_table(groups: Ragged, tile_cols: int) -> tuple[Tensor, int]:
    """Return a table on the host, and the number of tiles. It holds where each tile's record is, then the records."""
    heights, widths = np.array(groups, dtype=np.int64)
    row_tiles = -(-heights // TILE)
    tiles = row_tiles * -(-widths // tile_cols)
    runs = [heights * -(-widths // 2**power) for power in range(ROWS_BEFORE)]
    sizes = np.stack([*runs, heights, widths, row_tiles * widths, tiles], 1)
    members, total = np.arange(groups.experts), int(tiles.sum())
    records = np.column_stack([sizes.cumsum(0) - sizes, heights, widths, members])
    return torch.from_numpy(np.concatenate([np.repeat(total + _FIELDS * members, tiles), records.ravel()])), total
