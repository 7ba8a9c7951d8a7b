"""Recognize the cut or reshape behind an `as_strided`, which is how the compiler returns every view of an input."""

from torch import Tensor

from . import views
from .classes import DequantizedView, QuantizedTensor, Wrapper
from .layout import extent, layout_of


def _as_cut(q: Tensor, like: Tensor) -> Tensor | None:
    """The slice of `q` with the elements of `like`, if each dimension of that runs along one of `q`."""
    offset = like.storage_offset() - q.storage_offset()
    unplaced = sorted((dim for dim in range(like.ndim) if like.shape[dim] > 1), key=like.stride)
    cuts, placed = [slice(None)] * q.ndim, {}
    for dim in sorted((dim for dim in range(q.ndim) if q.shape[dim] > 1), key=q.stride, reverse=True):
        stride, count, step = q.stride(dim), 1, 1
        start, offset = offset // stride, offset % stride
        if unplaced and like.stride(unplaced[-1]) >= stride and like.stride(unplaced[-1]) % stride == 0:
            placed[own := unplaced.pop()] = dim
            count, step = like.shape[own], like.stride(own) // stride
        last = start + (count - 1) * step
        if start < 0 or last >= q.shape[dim]:
            return None
        cuts[dim] = slice(start, last + 1, step)
    if offset != 0 or unplaced:
        return None
    return q[tuple(cuts)].movedim([placed[own] for own in sorted(placed)], sorted(placed.values()))


def as_strided(q: QuantizedTensor, like: Tensor) -> Wrapper:
    if like.numel() == 0 or layout_of(like) == layout_of(q):
        return views.dequantized(q, like)
    if like.dtype == q.dtype and q.numel() > 0:
        cut = _as_cut(q, like)
        if cut is None and q.is_contiguous() and q.numel() % like.shape[1:].numel() == 0:
            cut = _as_cut(q.view(-1, *like.shape[1:]), like)
        if isinstance(cut, QuantizedTensor):
            return views.reshape(cut, like)
        if isinstance(cut, DequantizedView):
            return views.dequantized(cut._source, like)
    start = like.storage_offset() * like.itemsize - q.storage_offset() * q.itemsize
    if extent(q) != q.numel() or start < 0 or start + extent(like) * like.itemsize > q.numel() * q.itemsize:
        raise RuntimeError("as_strided may reach outside this part of a quantized tensor. Use it on the whole.")
    return views.dequantized(q, like)
