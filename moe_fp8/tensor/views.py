"""Views. Each shares the codes and scales, and stays quantized if they can express it.

A rule takes the tensor, the result of the same operation on its stand-in, and the operation's arguments.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from ..formats import Format
from .classes import DequantizedView, QuantizedTensor, Wrapper
from .layout import layout_of, stand_in


def block_shape(format: Format, ndim: int) -> tuple[int | None, ...]:
    """A block's length along each dimension. `None` is the whole extent."""
    return (None,) * ndim if format.per_tensor else ((1,) * ndim + format.block)[-ndim:]


def _quantized(q: QuantizedTensor, like: Tensor, codes: Tensor, scales: Tensor, shares_scale: bool = False) -> Wrapper:
    buffers = codes, scales, q.tensor_scale
    return QuantizedTensor._wrap(buffers, q.format, q.dtype, layout_of(like), q._shares_scale or shares_scale)


def alias(q: QuantizedTensor) -> Wrapper:
    """This works while the buffers are away, as `state_dict` and `.data` rely on it."""
    result = QuantizedTensor._make(layout_of(q), q.dtype, q.device)
    vars(result).update({field: getattr(q, field, None) for field in q._FIELDS})
    return result


def dequantized(q: Any, like: Tensor, *_: Any, **__: Any) -> Wrapper:
    """The rule for any view at all."""
    if like.is_complex() or like.is_neg():
        raise TypeError("A quantized tensor has no complex or negated views. Call dequantize() first.")
    if (layout_of(like), like.dtype) == (layout_of(q), q.dtype):
        return alias(q)
    # An alias keeps the source's autograd history out of the view, and stays put if the source is rebound.
    return DequantizedView._wrap(alias(q), like.dtype, layout_of(like))  # type: ignore[arg-type]


def _blocks_around(q: QuantizedTensor, dim: int, start: int, stop: int, step: int = 1) -> tuple[Any, bool]:
    """The whole blocks that a cut touches, and whether they are the cut itself."""
    format, size, (codes, scales, _) = q.format, q.shape[dim], q._buffers()
    block, dim = block_shape(format, q.ndim)[dim], dim % q.ndim
    if stop <= start:
        start, stop, step = 0, 0, 1
    # A scale that spans the dimension serves any part of it, so only a block of fixed length must stay whole.
    exact = True
    if block is not None and block > 1:
        exact = step == 1 and start % block == 0 and (stop % block == 0 or stop == size)
        start, stop, step = start // block * block, min(-(-stop // block) * block, size), 1

    def cut(tensor: Tensor, unit: int) -> Tensor:
        return torch.ops.aten.slice(tensor, dim, start // unit, -(-stop // unit), step)

    like = cut(stand_in(q), 1)
    codes = cut(codes, 2 if format.packed and dim == q.ndim - 1 else 1)
    shares_scale = bool((block is None or format.two_level) and like.shape[dim] < size)
    return _quantized(q, like, codes, scales if block is None else cut(scales, block), shares_scale), exact


def slice_(
    q: QuantizedTensor, like: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Wrapper:
    first = 0 if start is None else max(start + q.shape[dim], 0) if start < 0 else start
    count = like.shape[dim]
    blocks, exact = _blocks_around(q, dim, first, first + (count - 1) * step + 1, step if count > 1 else 1)
    return _quantized(blocks, like, blocks.codes, blocks.scales) if exact else dequantized(blocks, like)


def select(q: QuantizedTensor, like: Tensor, dim: int, index: int) -> Wrapper:
    index = index + q.shape[dim] if index < 0 else index
    blocks, exact = _blocks_around(q, dim, index, index + 1)
    return reshape(blocks, like) if exact else dequantized(blocks, like)


def split(q: QuantizedTensor, likes: Sequence[Tensor], sizes: Any, dim: int = 0) -> list[Wrapper]:
    pieces, start = [], 0
    for like in likes:
        pieces.append(slice_(q, like, dim, start))
        start = start + like.shape[dim]
    return pieces


def unbind(q: QuantizedTensor, likes: Sequence[Tensor], dim: int = 0) -> list[Wrapper]:
    return [select(q, like, dim, index) for index, like in enumerate(likes)]


def _regroups(format: Format, old: Sequence[int], new: Sequence[int]) -> bool:
    """Whether the same elements, in the same order, form the same blocks in both shapes."""
    if not new or prod(format.scale_shape(tuple(old))) != prod(format.scale_shape(tuple(new))):
        return False
    if format.per_tensor:
        return True
    rows, cols = format.block
    (old_rows, old_cols), (new_rows, new_cols) = (1, *old)[-2:], (1, *new)[-2:]
    if old_cols != new_cols:
        return rows == 1 and cols is not None and old_cols % cols == 0 and new_cols % cols == 0
    return old_rows == new_rows or (rows is not None and old_rows % rows == 0 and new_rows % rows == 0)


def reshape(q: QuantizedTensor, like: Tensor, *_: Any) -> Wrapper:
    format, shape = q.format, like.shape
    if not _regroups(format, q.shape, shape):
        return dequantized(q, like)
    codes, scales, _tensor_scale = q._buffers()
    codes = codes.view(*shape[:-1], format.count_codes(shape[-1]))
    return _quantized(q, like, codes, scales.view(format.scale_shape(shape)))


def permute(q: QuantizedTensor, like: Tensor, order: list[int]) -> Wrapper:
    blocks = block_shape(q.format, q.ndim)
    if tuple(blocks[dim] for dim in order) != blocks:
        return dequantized(q, like)
    codes, scales, _ = q._buffers()
    return _quantized(q, like, codes.permute(order), scales.permute(order))


def transpose(q: QuantizedTensor, like: Tensor, first: int = 0, second: int = -1) -> Wrapper:
    order = list(range(q.ndim))
    order[first], order[second] = order[second], order[first]
    return permute(q, like, order)
