"""From values to a quantized tensor, in eager code and under the compiler."""

from typing import Any

import torch
from torch import Tensor

from ..formats import Format, get_format
from . import library
from .buffers import check_dtype
from .classes import QuantizedTensor, Wrapper
from .layout import Layout


def _encode(values: Tensor, format: Format) -> QuantizedTensor:
    buffers = library.encode(values._read() if isinstance(values, Wrapper) else values, format)
    return QuantizedTensor._wrap(buffers, format, values.dtype, Layout(values.shape))


class _Quantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, format: Format) -> QuantizedTensor:
        return _encode(values, format)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return grad, None


def quantize(values: Tensor, format: str | Format = "blockwise") -> QuantizedTensor:
    """Quantize in blocks that lie in the last two dimensions. The gradient passes straight through."""
    format = get_format(format)
    if not isinstance(values, Tensor):
        raise TypeError(f"values must be a tensor, not {type(values).__name__}.")
    check_dtype("values", values.dtype)
    if not values.ndim:
        raise ValueError("values must have at least one dimension.")
    if torch.compiler.is_dynamo_compiling():
        return torch.ops.moe_fp8.quantize(values, *library.fields_of(format))
    return _Quantize.apply(values, format) if values.requires_grad else _encode(values, format)


# Dynamo cannot trace the building of a subclass. It records this operator, which the next stage traces through.
library.LIBRARY.define(f"quantize(Tensor values, {library.FIELDS}) -> Tensor")
library.LIBRARY.impl(
    "quantize", lambda values, *fields: quantize(values, library.format_of(*fields)), "CompositeImplicitAutograd"
)
