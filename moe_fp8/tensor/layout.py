"""The shape, strides and offset that a plain tensor would have. Autograd and `reshape` decide by them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Layout(NamedTuple):
    shape: Sequence[int]
    strides: Sequence[int] | None = None  # Contiguous if None.
    offset: int | torch.SymInt | None = None


def layout_of(tensor: Tensor) -> Layout:
    return Layout(tensor.shape, tensor.stride(), tensor.storage_offset())


def extent(tensor: Tensor) -> int:
    """The number of places from the first element to the last, gaps included."""
    if tensor.numel() == 0:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def may_repeat(tensor: Tensor) -> bool:
    """Whether two elements may be in one place, as after `expand`."""
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False


def stand_in(tensor: Tensor) -> Tensor:
    """A plain tensor with this layout and no memory, on which PyTorch checks and works out a view."""
    storage = torch.empty(tensor.storage_offset() + extent(tensor), dtype=tensor.dtype, device="meta")
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
