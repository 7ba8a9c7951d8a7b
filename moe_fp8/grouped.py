"""Groups of matrices that share one buffer, plain or quantized."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .backends import select_quantizer
from .checks import Counts, check_counts, check_floats, check_matrix, check_sizes
from .eager import eager
from .formats import Format
from .kernels.groups import Ragged, Schedule
from .kernels.layout import Operand


class GroupedTensor:
    """Matrices stacked along their rows: member `i` is the next `first_dims[i]` rows of `values`.

    `first_dims` on the host must add up to the row count. On the GPU they stay there, and may add up to less:
    the remaining rows belong to no member.

    With `last_dims`, `values` is flat, and holds one whole member after another. Those sizes are read by the host,
    and must cover all of it. If they are all the same, the group takes the first form.
    """

    last_dims: Tensor | None = None

    def __init__(self, values: Tensor, first_dims: Counts, last_dims: Counts | None = None) -> None:
        if last_dims is not None:
            check_floats("values", values)
            first_dims = check_sizes("first_dims", first_dims, host=True)
            last_dims = check_sizes("last_dims", last_dims, len(first_dims), host=True)
            heights, widths = first_dims.tolist(), last_dims.tolist()
            if values.shape != (size := sum(map(operator.mul, heights, widths)),):
                raise ValueError(
                    f"With last_dims, values must be flat and hold {size} elements, not {list(values.shape)}."
                )
            if len(set(widths)) > 1:
                self.values, self.first_dims, self.last_dims = values, first_dims, last_dims
                return
            values = values.view(sum(heights), widths[0])
        check_matrix("values", values)
        self.values = values
        self.first_dims = check_counts("first_dims", first_dims, values.shape[0], values.device)

    @staticmethod
    def from_tensors(tensors: Sequence[Tensor]) -> GroupedTensor:
        if not len(tensors) or any(tensor.ndim != 2 for tensor in tensors):
            raise ValueError(f"A group needs one or more matrices, not {[list(tensor.shape) for tensor in tensors]}.")
        heights, widths = zip(*(tensor.shape for tensor in tensors), strict=True)
        return GroupedTensor(torch.cat([tensor.flatten() for tensor in tensors]), heights, widths)

    @property
    def num_tensors(self) -> int:
        return self.first_dims.shape[0]

    def unbind(self) -> tuple[Tensor, ...]:
        """The members, as views. This waits for `first_dims` if they are on the GPU."""
        heights = self.first_dims.tolist()
        if self.last_dims is None:
            return self.values[: sum(heights)].split(heights)
        widths = self.last_dims.tolist()
        pieces = self.values.split(list(map(operator.mul, heights, widths)))
        return tuple(map(Tensor.view, pieces, heights, widths))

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
    schedule: Schedule | Ragged
    columnwise: bool = False
    last_dims: Tensor | None = None
    tensor_scales: Tensor | None = None  # One a member, in a two-level format.
    parts: int = 1  # 2 for the gradient of a gate and an up projection, in each of which blocks restart.

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The first stored groups had no flag, and no members of different widths.
        vars(self).update({"columnwise": state["codes"].ndim == 3} | state)

    @eager
    def dequantize(self) -> GroupedTensor:
        """The members, in the input's orientation and dtype."""
        passes = select_quantizer(self.codes.device).passes
        operand = Operand(self.codes, self.scales, self.format, self.tensor_scales)
        values = self.codes.new_empty(self.shape, dtype=self.dtype)
        with torch.cuda.device_of(values):
            passes.dequantize(operand, self.schedule, values, self.columnwise, self.parts)
            if not self.first_dims.is_cpu and isinstance(self.schedule, Schedule):
                passes.zero_tail(values, self.schedule)
        return GroupedTensor(values, self.first_dims, self.last_dims)

    def __repr__(self) -> str:
        return f"QuantizedGroupedTensor({self.format.name}, {len(self.first_dims)} members in {list(self.shape)})"


class GroupedQuantization(NamedTuple):
    rowwise: QuantizedGroupedTensor | None
    columnwise: QuantizedGroupedTensor | None
    dbias: Tensor | None  # FP32 [num_tensors, cols]: each member's column sums, taken before quantization.
