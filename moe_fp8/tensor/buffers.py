"""Check and handle a quantized tensor's codes, scales and tensor scale together."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from ..formats import Format
from ..kernels.twin_formats import Encoded
from .layout import extent

NAMES = "codes", "scales", "tensor_scale"


def names_in(format: Format) -> tuple[str, ...]:
    return NAMES if format.two_level else NAMES[:2]


def map_buffers(function: Callable[[Tensor], Tensor], buffers: Encoded) -> Encoded:
    codes, scales, tensor_scale = buffers
    return function(codes), function(scales), None if tensor_scale is None else function(tensor_scale)


def as_bytes(buffer: Tensor) -> Tensor:
    """Many of PyTorch's kernels, and plain pickle, lack the 8-bit floats."""
    return buffer.view(torch.uint8) if buffer.dtype.itemsize == 1 else buffer


def from_bytes(buffers: Encoded, format: Format) -> Encoded:
    return buffers[0].view(format.code_dtype), buffers[1].view(format.scale_dtype), buffers[2]


def compact_copy(buffer: Tensor) -> Tensor:
    return as_bytes(buffer).clone(memory_format=torch.contiguous_format).view(buffer.dtype)


def check_buffers(buffers: Encoded, format: Format, cols: int | None) -> tuple[int, ...]:
    """Return the shape of the values that the buffers stand for."""
    codes, scales, tensor_scale = buffers
    if format.two_level != (tensor_scale is not None):
        raise ValueError(f"{format.name} {'needs a' if format.two_level else 'has no'} tensor_scale.")
    dtypes = format.code_dtype, format.scale_dtype, torch.float32
    for name, buffer, dtype in zip(names_in(format), buffers, dtypes, strict=False):
        if not isinstance(buffer, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(buffer).__name__}.")
        if buffer.dtype != dtype:
            raise TypeError(f"{format.name} needs {name} of {dtype}, not {buffer.dtype}.")
        if buffer.device != codes.device:
            raise ValueError(f"{name} must be on {codes.device} with the codes, not on {buffer.device}.")
    if not codes.ndim:
        raise ValueError("codes must have at least one dimension.")
    if cols is None:
        cols = codes.shape[-1] * (2 if format.packed else 1)
    if cols < 0 or format.count_codes(cols) != codes.shape[-1]:
        raise ValueError(f"cols is {cols}, which does not fit {format.name} codes of shape {list(codes.shape)}.")
    shape = *codes.shape[:-1], cols
    if scales.shape != format.scale_shape(shape):
        wanted = list(format.scale_shape(shape))
        raise ValueError(f"{format.name} needs scales of shape {wanted} for {list(shape)}, not {list(scales.shape)}.")
    if tensor_scale is not None and tensor_scale.ndim:
        raise ValueError(f"tensor_scale must have shape [], not {list(tensor_scale.shape)}.")
    return shape


def is_away(buffer: Tensor | None, device: torch.device, empty: bool) -> bool:
    """Whether offloading has dropped, moved, emptied or freed a buffer."""
    if buffer is None or buffer.device != device:
        return True
    return not empty and type(buffer) is Tensor and not (buffer.numel() and buffer.untyped_storage().nbytes())


def overlap(codes: Sequence[Tensor]) -> bool:
    """Whether any byte belongs to two of these tensors."""
    by_storage = defaultdict(list)
    for tensor in codes:
        if type(tensor) is Tensor:  # A tracer's tensors have no addresses.
            by_storage[tensor.untyped_storage()].append(tensor)
    for storage, views in by_storage.items():
        views.sort(key=Tensor.storage_offset)
        if any(a.storage_offset() + extent(a) > b.storage_offset() for a, b in pairwise(views)):
            # Columns interleave without meeting, so only counting the bytes can tell.
            covered = torch.zeros(storage.nbytes(), dtype=torch.bool, device=views[0].device)
            for view in views:
                covered.as_strided(view.shape, view.stride(), view.storage_offset()).fill_(True)
            if covered.count_nonzero() < sum(view.numel() for view in views):
                return True
    return False
