"""The quantized tensor, and the view that takes its place where a cut cannot stay quantized."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ..checks import check_dtype
from ..eager import eager
from ..formats import Format, get_format
from ..kernels.twin_formats import Encoded
from . import library
from .buffers import NAMES, check_buffers, compact_copy, is_away, map_buffers, names_in
from .compiling import fingerprint, is_traced, mark_plain, unflatten
from .gradient import straight_through
from .layout import Layout, extent


class Wrapper(Tensor):
    """A tensor with no memory of its own, whose values are worked out when an operation reads them."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _FIELDS: tuple[str, ...]

    @classmethod
    def _make(cls, layout: Layout, dtype: torch.dtype, device: torch.device) -> Self:
        return Tensor._make_wrapper_subclass(cls, *layout, dtype=dtype, device=device)  # type: ignore[arg-type]

    def _read(self) -> Tensor:
        """The values as a plain tensor in new memory, outside autograd."""
        raise NotImplementedError

    @classmethod
    @eager
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        from .dispatch import dispatch  # It builds these classes.

        return dispatch(func, args, kwargs or {})

    def dequantize(self) -> Tensor:
        """The values as a plain contiguous tensor of this dtype. The gradient passes straight through."""
        return straight_through(type(self)._read, self)

    # PyTorch implements what follows on a tensor's own memory, without dispatching.

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, other: Tensor) -> None:
        Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        vars(self).update({field: getattr(other, field) for field in self._FIELDS})

    def tolist(self) -> Any:
        return self._read().tolist()

    def numpy(self, *, force: bool = False) -> np.ndarray:
        array = self.dequantize().numpy(force=force)
        array.flags.writeable = False  # A write would not reach this tensor.
        return array

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(f"This needs a tensor's own memory, which a {type(self).__name__} lacks. Dequantize it first.")

    __dlpack__ = data_ptr = apply_ = map_ = map2_ = share_memory_ = _refuse

    @eager
    def __format__(self, format_spec: str) -> str:
        return format(self._read(), format_spec) if self.ndim == 0 else object.__format__(self, format_spec)

    def _attributes(self) -> dict[str, Any]:
        """What others have attached, such as the mark of a Parameter."""
        return {name: value for name, value in vars(self).items() if name not in self._FIELDS}

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if not self.is_leaf:
            raise RuntimeError("Only a leaf of the autograd graph can be deep-copied. Detach the tensor first.")
        result = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        result.grad = copy.deepcopy(self.grad, memo)
        vars(result).update(copy.deepcopy(self._attributes(), memo))
        return result

    def _reduce(self, protocol: Any) -> Any:
        raise NotImplementedError

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Older compilers have no hook for the key of a cached graph, and pickle their stand-ins for its inputs.
        return (str, (fingerprint(self),)) if is_traced(self) else self._reduce(protocol)

    _stable_hash_for_caching = fingerprint

    def __get_tensor_shard__(self, index: object) -> Tensor:
        """`torch.distributed.checkpoint` asks for this just before it writes here, also through a DTensor."""
        from .resharding import guard_loads  # Importing that library is slow, so it waits until it is in use.

        guard_loads()
        return self

    def __coerce_tangent_metadata__(self) -> Tensor:
        """Tell the compiler that this tensor's gradient is plain. It would assume one of the same class."""
        return mark_plain(self.new_empty(self.shape))


class QuantizedTensor(Wrapper):
    """Codes and scales that act as a tensor of `dtype`. The constructor checks and copies them.

    A value is its code times its block's scale, times `tensor_scale` if the format has one. `cols` is needed only
    for an odd number of 4-bit columns.
    """

    codes: Tensor
    scales: Tensor
    tensor_scale: Tensor | None
    format: Format
    _shares_scale: bool  # Whether this is a view, one of whose scales also serves elements outside it.
    _FIELDS = (*NAMES, "format", "_shares_scale")

    def __new__(
        cls,
        codes: Tensor,
        scales: Tensor,
        format: str | Format,
        *,
        tensor_scale: Tensor | None = None,
        dtype: torch.dtype = torch.bfloat16,
        cols: int | None = None,
    ) -> QuantizedTensor:
        format, buffers = get_format(format), (codes, scales, tensor_scale)
        check_dtype("dtype", dtype)
        shape = check_buffers(buffers, format, cols)
        # A write changes codes and scales together, which would corrupt another tensor built from only one of them.
        return cls._wrap(
            map_buffers(lambda buffer: compact_copy(buffer.detach()), buffers), format, dtype, Layout(shape)
        )

    @classmethod
    def _wrap(
        cls, buffers: Encoded, format: Format, dtype: torch.dtype, layout: Layout, shares_scale: bool = False
    ) -> QuantizedTensor:
        self = cls._make(layout, dtype, buffers[0].device)
        self.codes, self.scales, self.tensor_scale = buffers
        self.format, self._shares_scale = format, shares_scale
        return self

    def _absent(self) -> list[str]:
        device, empty = self.device, self.numel() == 0
        return [name for name in names_in(self.format) if is_away(getattr(self, name, None), device, empty)]

    def _buffers(self) -> Encoded:
        if absent := self._absent():
            raise RuntimeError(f"This QuantizedTensor needs its {' and '.join(absent)} back on {self.device}.")
        return self.codes, self.scales, self.tensor_scale

    def _read(self) -> Tensor:
        return library.decode(self._buffers(), self.format, self.shape[-1], self.dtype)

    def share_memory_(self) -> Self:
        map_buffers(Tensor.share_memory_, self._buffers())
        return self

    def is_shared(self) -> bool:
        return self._buffers()[0].is_shared()

    def __repr__(self) -> str:  # type: ignore[override]
        grad = ", requires_grad=True" if self.requires_grad else ""
        return f"QuantizedTensor({self.format.name}, {list(self.shape)}, {self.dtype}, {self.device}{grad})"

    def _reduce(self, protocol: Any) -> Any:
        from .saving import reduce  # It builds this class.

        return reduce(self)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        context = library.fields_of(self.format), self.dtype, int(self.storage_offset()), self._shares_scale
        return list(names_in(self.format)), context

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], context: Any, shape: Sequence[int], strides: Sequence[int]
    ) -> Tensor:
        fields, dtype, offset, shares_scale = context
        buffers = inner["codes"], inner["scales"], inner.get("tensor_scale")
        format, layout = library.format_of(*fields), Layout(shape, strides, offset)
        return unflatten(
            lambda: QuantizedTensor._wrap(buffers, format, dtype, layout, shares_scale), buffers[0], offset
        )


class DequantizedView(Wrapper):
    """A view of a quantized tensor that codes and scales cannot express.

    A plain copy would swallow writes meant for the source, and miss those made to it.
    """

    _source: QuantizedTensor  # The blocks that hold this view's elements. Both offsets count from the same origin.
    _FIELDS = ("_source",)

    @classmethod
    def _wrap(cls, source: QuantizedTensor, dtype: torch.dtype, layout: Layout) -> DequantizedView:
        self = cls._make(layout, dtype, source.device)
        self._source = source
        return self

    def _open(self) -> tuple[Tensor, Tensor]:
        """The source's values, and this view of them."""
        source = self._source
        values = source._read()
        if self.numel() == 0:
            return values, values.new_empty(self.shape, dtype=self.dtype)
        memory = values
        if not source.is_contiguous():
            memory = values.new_empty(extent(source))
            values = memory.as_strided(source.shape, source.stride()).copy_(values)
        if self.dtype != source.dtype:
            usable = memory.numel() - memory.numel() % max(self.itemsize // source.itemsize, 1)
            memory = memory.view(-1)[:usable].view(self.dtype)
        start = self.storage_offset() - source.storage_offset() * source.itemsize // self.itemsize
        return values, memory.as_strided(self.shape, self.stride(), memory.storage_offset() + start)

    def _read(self) -> Tensor:
        return self._open()[1].clone(memory_format=torch.contiguous_format)

    def __repr__(self) -> str:  # type: ignore[override]
        if self._source._absent() or is_traced(self):
            return f"DequantizedView({list(self.shape)} of {self._source!r})"
        return f"DequantizedView({self._read()!r})"

    def _reduce(self, protocol: Any) -> Any:
        values = self._read().requires_grad_(self.requires_grad)
        vars(values).update(self._attributes())
        return values.__reduce_ex__(protocol)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["_source"], (self.dtype, int(self.storage_offset()))

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, QuantizedTensor], context: Any, shape: Sequence[int], strides: Sequence[int]
    ) -> Tensor:
        (dtype, offset), source = context, inner["_source"]
        layout = Layout(shape, strides, offset)
        return unflatten(lambda: DequantizedView._wrap(source, dtype, layout), source.codes, offset)
