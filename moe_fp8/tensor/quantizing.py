"""From values to a quantized tensor, in eager code and under the compiler."""

import torch
from torch import Tensor

from ..checks import check_dtype
from ..formats import Format, get_format
from . import library
from .classes import QuantizedTensor, Wrapper
from .gradient import straight_through
from .layout import Layout


def _encode(values: Tensor, format: Format) -> QuantizedTensor:
    buffers = library.encode(values._read() if isinstance(values, Wrapper) else values, format)
    return QuantizedTensor._wrap(buffers, format, values.dtype, Layout(values.shape))


def quantize(values: Tensor, format: str | Format = "blockwise") -> QuantizedTensor:
    """Quantize in blocks that lie in the last two dimensions. The gradient passes straight through."""
    format = get_format(format)
    if not isinstance(values, Tensor):
        raise TypeError(f"values must be a tensor, not {type(values).__name__}.")
    check_dtype("values", values.dtype)
    if values.layout != torch.strided or values.is_nested:
        raise TypeError("values must be a dense tensor, not a sparse or nested one.")
    if not values.ndim:
        raise ValueError("values must have at least one dimension.")
    if torch.compiler.is_dynamo_compiling():
        return torch.ops.moe_fp8.quantize(values, *library.fields_of(format))
    return straight_through(lambda tensor: _encode(tensor, format), values)


# Dynamo cannot trace the building of a subclass. It records this operator, which the next stage traces through.
library.LIBRARY.define(f"quantize(Tensor values, {library.FIELDS}) -> Tensor")
library.LIBRARY.impl(
    "quantize", lambda values, *fields: quantize(values, library.format_of(*fields)), "CompositeImplicitAutograd"
)
