"""Operations whose results own new codes and scales, made without arithmetic.

Each returns None if it cannot be exact, and the operation then runs on the dequantized values.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .buffers import as_bytes, compact_copy, from_bytes, map_buffers
from .classes import QuantizedTensor
from .layout import Layout
from .views import block_shape

_LAYOUTS = (None, torch.preserve_format, torch.contiguous_format)


def _copy(q: QuantizedTensor, function: Callable[[Tensor], Tensor]) -> QuantizedTensor:
    buffers = map_buffers(lambda buffer: function(as_bytes(buffer)), q._buffers())
    return QuantizedTensor._wrap(from_bytes(buffers, q.format), q.format, q.dtype, Layout(q.shape))


def clone(q: QuantizedTensor, *, memory_format: torch.memory_format | None = None) -> Tensor | None:
    return _copy(q, compact_copy) if memory_format in _LAYOUTS else None


def to(
    q: QuantizedTensor, *, dtype: torch.dtype | None = None, memory_format: Any = None, **options: Any
) -> Tensor | None:
    # Whoever calls `float()` wants that precision, as for a master weight, so a new dtype gives plain values.
    if dtype not in (None, q.dtype) or memory_format not in _LAYOUTS:
        return None
    return _copy(q, lambda b: torch.ops.aten._to_copy(b, memory_format=torch.contiguous_format, **options))


def pin(q: QuantizedTensor, *device: Any) -> Tensor:
    return _copy(q, lambda buffer: torch.ops.aten._pin_memory(buffer.contiguous(), *device))


def _assemble(q: QuantizedTensor, codes: Tensor, scales: Tensor, cols: int) -> QuantizedTensor:
    """A tensor like `q` from new bytes."""
    shape = *codes.shape[:-1], cols
    tensor_scale = None if q.tensor_scale is None else q.tensor_scale.clone()
    buffers = codes.contiguous(), scales.contiguous().view(q.format.scale_shape(shape)), tensor_scale
    return QuantizedTensor._wrap(from_bytes(buffers, q.format), q.format, q.dtype, Layout(shape))


def _gather(q: QuantizedTensor, last_dim: int, function: Callable[[Tensor], Tensor]) -> Tensor | None:
    """Pick elements by indices that address no dimension after `last_dim`."""
    format, (codes, scales, _) = q.format, q._buffers()
    if format.per_tensor:
        codes = function(as_bytes(codes))
        return _assemble(q, codes, as_bytes(scales).clone(), codes.shape[-1]) if codes.ndim else None
    if any(block != 1 for block in block_shape(format, q.ndim)[: last_dim + 1]):
        return None
    return _assemble(q, function(as_bytes(codes)), function(as_bytes(scales)), q.shape[-1])


def index(q: QuantizedTensor, indices: Sequence[Tensor | None]) -> Tensor | None:
    dims = sum(i.ndim if i is not None and i.dtype in (torch.bool, torch.uint8) else 1 for i in indices)
    return _gather(q, dims - 1, lambda buffer: torch.ops.aten.index(buffer, indices))


def index_select(q: QuantizedTensor, dim: int, indices: Tensor) -> Tensor | None:
    return _gather(q, dim % q.ndim, lambda buffer: buffer.index_select(dim, indices))


def _same(scales: Sequence[Any]) -> bool:
    """The pieces of one tensor hold the very same object. Others must be read, which a tracer cannot do."""
    first = scales[0]
    readable = type(first) is Tensor and not first.is_meta
    return all(other is first or (readable and torch.equal(as_bytes(other), as_bytes(first))) for other in scales)


def cat(tensors: Sequence[Any], dim: int = 0) -> Tensor | None:
    if not all(isinstance(q, QuantizedTensor) for q in tensors):
        return None
    first, format, ndim = tensors[0], tensors[0].format, tensors[0].ndim
    if not -ndim <= dim < ndim:
        return None
    dim %= ndim
    kinds = [(q.format, q.dtype, q.device, q.ndim, q.shape[:dim], q.shape[dim + 1 :]) for q in tensors]
    if any(kind != kinds[0] for kind in kinds):
        return None
    pieces = [q for q in tensors if q.shape[dim] > 0] or [first]
    codes, scales, tensor_scales = zip(*(q._buffers() for q in pieces), strict=True)
    block = block_shape(format, ndim)[dim]
    fits = _same(scales) if block is None else all(q.shape[dim] % block == 0 for q in pieces[:-1])
    if not fits or not _same(tensor_scales):
        return None
    joined = [torch.cat([as_bytes(b) for b in buffers], dim) for buffers in (codes, scales if block else scales[:1])]
    cols = sum(q.shape[-1] for q in pieces) if dim == ndim - 1 else first.shape[-1]
    return _assemble(pieces[0], joined[0], joined[1], cols)


def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor | None:
    if any(tensor.shape != tensors[0].shape for tensor in tensors):
        return None
    return cat([tensor.unsqueeze(dim) for tensor in tensors], dim)
