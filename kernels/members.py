"""Let one launch reach every expert's tensor, whether they are stacked or lie apart."""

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


def address(tensors: PerExpert) -> Members:
    table = None
    if isinstance(tensors, Tensor):
        first, stride = tensors, tensors.numel() // tensors.shape[0]
        offsets = [stride]
    else:
        first, origin, size = tensors[0], tensors[0].data_ptr(), tensors[0].element_size()
        offsets = [(tensor.data_ptr() - origin) // size for tensor in tensors]
        stride = offsets[1] if len(offsets) > 1 else first.numel()
        # Flat parameter and gradient buffers space their members evenly, which saves the upload.
        if offsets != [stride * index for index in range(len(offsets))]:
            stride, table = 0, upload(torch.tensor(offsets, device="cpu"), first.device)
    return Members(first, stride, table, tl.constexpr(math.gcd(VECTOR_BYTES // first.element_size(), *offsets)))


@triton.jit
def member(members: tl.tuple, expert: tl.tensor) -> tl.tensor:
    if members.table is None:
        offset = expert.to(tl.int64) * members.stride
    else:
        offset = tl.multiple_of(tl.load(members.table + expert), members.alignment)
    return members.first + offset
