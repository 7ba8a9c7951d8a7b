"""Let one launch reach every expert's tensor, whether they are stacked or lie apart."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

PerExpert = Tensor | Sequence[Tensor]
"""One contiguous [experts, ...] tensor, or one contiguous tensor an expert."""

VECTOR_BYTES = 16


class Members(NamedTuple):
    """Where each expert's tensor starts, in elements from `first`. Kernels read it with `member`."""

    first: Tensor
    stride: int
    table: Tensor | None  # Only if the tensors are not evenly spaced.
    alignment: tl.constexpr


def upload(values: Tensor, device: torch.device) -> Tensor:
    """Copy to the device without waiting for it. The caller may reuse `values` at once."""
    if values.device == device:
        return values
    staged = torch.empty_like(values, pin_memory=True).copy_(values)
    return staged.to(device, non_blocking=True)


@functools.lru_cache(maxsize=1024)
def _spacing(pointers: tuple[int, ...], size: int) -> tuple[int, Tensor | None, tl.constexpr]:
    offsets = [(pointer - pointers[0]) // size for pointer in pointers]
    alignment = tl.constexpr(math.gcd(VECTOR_BYTES // size, *offsets))
    # Flat parameter and gradient buffers space their members evenly, which saves the upload.
    if offsets == [offsets[1] * index for index in range(len(offsets))]:
        return offsets[1], None, alignment
    return 0, torch.tensor(offsets, device="cpu"), alignment


def address(tensors: PerExpert) -> Members:
    first = tensors if isinstance(tensors, Tensor) else tensors[0]
    if first is tensors or len(tensors) == 1:
        pointers: tuple[int, ...] = (0, first.nbytes // len(tensors))
    else:
        pointers = tuple(map(Tensor.data_ptr, tensors))
    stride, table, alignment = _spacing(pointers, first.element_size())
    return Members(first, stride, None if table is None else upload(table, first.device), alignment)


@triton.jit
def member(members: tl.tuple, expert: tl.tensor) -> tl.tensor:
    if members.table is None:
        offset = expert.to(tl.int64) * members.stride
    else:
        offset = tl.multiple_of(tl.load(members.table + expert), members.alignment)
    return members.first + offset
