"""A back end that launches nothing. On meta tensors, the `steps` then give the shapes of what they return."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .backends import Backend
from .kernels.format import TILE
from .kernels.groups import Routes, Schedule
from .kernels.layout import Operand, Weights


class _Allocations:
    """Most launchers write into their arguments. These are those of forward that allocate."""

    def __getattr__(self, launcher: str) -> Callable[..., None]:
        return lambda *args, **kwargs: None

    def make_schedule(self, counts: Tensor, rows: int) -> Schedule:
        # The comparisons in `Schedule.allocate` would tie a graph to a range of row counts.
        capacity = torch.sym_max(1, torch.sym_min(rows, (rows + (TILE - 1) * len(counts)) // TILE))
        tiles, starts = Schedule.allocate(counts, 0)
        return Schedule(tiles.new_empty((capacity + 1, tiles.shape[1])), starts)

    def sort_pairs(self, ids: Tensor, weights: Tensor | None, experts: int) -> tuple[Routes, Tensor, Tensor | None]:
        slots = ids.new_empty(ids.shape, dtype=torch.int32)
        probs = None if weights is None else weights.new_empty(ids.numel())
        return Routes(slots.new_empty(ids.numel()), slots), slots.new_empty(experts), probs

    def combine(self, rows: Tensor, slots: Tensor, schedule: Schedule) -> Tensor:
        return rows.new_empty((slots.shape[0], rows.shape[1]))

    def product(self, a: Operand, weights: Weights, schedule: Schedule, dtype: torch.dtype, *_: Any) -> Tensor:
        return a.codes.new_empty((a.codes.shape[0], weights.n), dtype=dtype)


DRY = Backend("shapes only", "", "")
vars(DRY).update(passes=_Allocations(), gemm=_Allocations())
