"""Groups of matrices that share one buffer, and their quantization."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .backends import select_backend
from .checks import Counts, check_counts, check_matrix
from .eager import eager
from .formats import Format, get_format, scaling_of
from .kernels.layout import Copies, Operand, Schedule
from .kernels.members import upload
from .kernels.twin_passes import dequantize
from .recipes import RECIPES


class GroupedTensor:
    """Matrices stacked along their rows: member `i` is the next `first_dims[i]` rows of `values`.

    `first_dims` on the host must add up to the row count. On the GPU they stay there, and may add up to less:
    the remaining rows belong to no member.
    """

    def __init__(self, values: Tensor, first_dims: Counts) -> None:
        check_matrix("values", values)
        self.values = values
        self.first_dims = check_counts("first_dims", first_dims, values.shape[0], values.device)

    @staticmethod
    def from_tensors(tensors: Sequence[Tensor]) -> GroupedTensor:
        if not tensors or any(tensor.ndim != 2 or tensor.shape[1] != tensors[0].shape[1] for tensor in tensors):
            shapes = [list(tensor.shape) for tensor in tensors]
            raise ValueError(f"A group needs one or more matrices of the same width, not {shapes}.")
        return GroupedTensor(torch.cat(list(tensors)), [tensor.shape[0] for tensor in tensors])

    @property
    def num_tensors(self) -> int:
        return self.first_dims.shape[0]

    def unbind(self) -> tuple[Tensor, ...]:
        """The members, as views. This waits for `first_dims` if they are on the GPU."""
        first_dims = self.first_dims.tolist()
        return self.values[: sum(first_dims)].split(first_dims)

    def __repr__(self) -> str:
        values = self.values
        return f"GroupedTensor({self.num_tensors} members in {list(values.shape)}, {values.dtype}, {values.device})"


@dataclass(frozen=True, repr=False, eq=False)
class QuantizedGroupedTensor:
    """A row-wise or column-wise copy of a `GroupedTensor`. Blocks restart in every member."""

    codes: Tensor
    scales: Tensor
    format: Format
    first_dims: Tensor
    shape: torch.Size  # With `dtype`, that of the values that it stands for.
    dtype: torch.dtype
    schedule: Schedule

    def dequantize(self) -> GroupedTensor:
        """The members, in the input's orientation and dtype."""
        values = dequantize(Operand(self.codes, self.scales, scaling_of(self.format)), self.schedule, self.shape[0])
        return GroupedTensor(values.to(self.dtype), self.first_dims)

    def __repr__(self) -> str:
        return f"QuantizedGroupedTensor({self.format.name}, {len(self.first_dims)} members in {list(self.shape)})"


class GroupedQuantization(NamedTuple):
    rowwise: QuantizedGroupedTensor | None
    columnwise: QuantizedGroupedTensor | None
    dbias: Tensor | None  # FP32 [num_tensors, cols]: each member's column sums, taken before quantization.


@eager
@torch.no_grad()
def grouped_quantize(
    group: GroupedTensor,
    format: str | Format = "blockwise",
    *,
    rowwise: bool = True,
    columnwise: bool | str | Format = False,
    dbias: bool = False,
) -> GroupedQuantization:
    """Write the copies asked for, and the column sums, in one pass. `columnwise` may name a format of its own."""
    values, format = group.values.contiguous(), get_format(format)
    if isinstance(columnwise, bool):
        formats = [format if wanted else None for wanted in (rowwise, columnwise)]
    else:
        formats = [format if rowwise else None, get_format(columnwise)]
    rows, cols = values.shape
    passes = select_backend(RECIPES["blockwise"], values.device).passes
    with torch.cuda.device_of(values):
        schedule = passes.make_schedule(upload(group.first_dims, values.device), rows)
        by_row, by_column = (scaling_of(wanted) if wanted else None for wanted in formats)
        copies = Copies.allocate(values, cols, schedule, by_row, by_column, dbias)
        passes.quantize(values, schedule, copies)
        sums = None
        if dbias:
            sums = values.new_empty((group.num_tensors, cols), dtype=torch.float32)
            passes.sum_tiles(copies.column_sums, schedule, sums, False)

    def wrap(operand: Operand | None, format: Format | None) -> QuantizedGroupedTensor | None:
        if operand is None or operand.scales is None or format is None:
            return None
        codes, scales = operand.codes, operand.scales
        return QuantizedGroupedTensor(codes, scales, format, group.first_dims, values.shape, values.dtype, schedule)

    return GroupedQuantization(wrap(copies.rowwise, formats[0]), wrap(copies.columnwise, formats[1]), sums)
