"""Plain tensors to codes and scales in their plain order, and back."""

import math

import torch
from torch import Tensor

from .backends import EMULATED, select_quantizer
from .formats import Format
from .kernels import twin_formats
from .kernels.groups import Even
from .kernels.layout import Copies, Operand
from .kernels.twin_formats import Encoded


def _matrices(shape: torch.Size, format: Format) -> Even:
    """Only tiles restart in each matrix. To any other format, a tensor is one tall matrix."""
    if format.per_tile and len(shape) > 2:
        return Even(math.prod(shape[:-2]), shape[-2])
    return Even(1, math.prod(shape[:-1]))


def encode(values: Tensor, format: Format) -> Encoded:
    """`values` have one or more dimensions. The results are contiguous."""
    shape, backend = values.shape, select_quantizer(values.device)
    code_shape, scale_shape = (*shape[:-1], format.count_codes(shape[-1])), format.scale_shape(shape)
    if backend is EMULATED or not values.numel():
        codes, scales, tensor_scale = twin_formats.encode(torch.atleast_2d(values.detach()), format)
        return codes.view(code_shape), scales.view(scale_shape), tensor_scale
    codes = values.new_empty(code_shape, dtype=format.code_dtype)
    scales = values.new_empty(scale_shape, dtype=format.scale_dtype)
    tensor_scale = values.new_empty((), dtype=torch.float32) if format.two_level else None
    out = Copies(Operand(codes, scales, format, tensor_scale))
    with torch.cuda.device_of(values):
        backend.passes.quantize(values.contiguous(), _matrices(shape, format), out)
    return codes, scales, tensor_scale


def decode(
    codes: Tensor, scales: Tensor, tensor_scale: Tensor | None, format: Format, cols: int, dtype: torch.dtype
) -> Tensor:
    """The contiguous [..., cols] values. Codes and scales may have any strides."""
    shape, backend = (*codes.shape[:-1], cols), select_quantizer(codes.device)
    if backend is EMULATED or not codes.numel():
        values = twin_formats.decode(torch.atleast_2d(codes), torch.atleast_2d(scales), tensor_scale, format, cols)
        return values.to(dtype).contiguous().view(shape)
    values, operand = (
        codes.new_empty(shape, dtype=dtype),
        Operand(codes.contiguous(), scales.contiguous(), format, tensor_scale),
    )
    with torch.cuda.device_of(codes):
        backend.passes.dequantize(operand, _matrices(codes.shape, format), values)
    return values
