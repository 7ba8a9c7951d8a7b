"""The codec as operators, which tracers record instead of running."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from .. import codec
from ..eager import eager
from ..formats import Format
from ..kernels.twin_formats import Encoded

Fields = tuple[str, int | None, int | None, torch.dtype, str]
"""A format in the types that an operator's schema and `torch.load` accept."""

FIELDS = "str name, int? block_rows, int? block_cols, ScalarType element, str rule"

LIBRARY = torch.library.Library("moe_fp8", "FRAGMENT")


def fields_of(format: Format) -> Fields:
    return format.name, *format.block, format.dtype, format.rule


@cache
def format_of(name: str, block_rows: int | None, block_cols: int | None, element: torch.dtype, rule: str) -> Format:
    return Format(name, (block_rows, block_cols), element, rule)


def _encode(values: Tensor, *fields: Any) -> list[Tensor]:
    return [buffer for buffer in codec.encode(values, format_of(*fields)) if buffer is not None]


def _encode_shapes(values: Tensor, *fields: Any) -> list[Tensor]:
    format, shape = format_of(*fields), values.shape
    codes = values.new_empty((*shape[:-1], format.count_codes(shape[-1])), dtype=format.code_dtype)
    scales = values.new_empty(format.scale_shape(shape), dtype=format.scale_dtype)
    return [codes, scales, values.new_empty((), dtype=torch.float32)] if format.two_level else [codes, scales]


def _decode(
    codes: Tensor, scales: Tensor, tensor_scale: Tensor | None, cols: int, dtype: torch.dtype, *fields: Any
) -> Tensor:
    return codec.decode(codes, scales, tensor_scale, format_of(*fields), cols, dtype)


def _decode_shape(
    codes: Tensor, scales: Tensor, tensor_scale: Tensor | None, cols: int, dtype: torch.dtype, *fields: Any
) -> Tensor:
    return codes.new_empty((*codes.shape[:-1], cols), dtype=dtype)


# `torch.library.custom_op` costs more per call.
LIBRARY.define(f"encode(Tensor values, {FIELDS}) -> Tensor[]")
LIBRARY.impl("encode", _encode, "CompositeExplicitAutograd")
LIBRARY.impl("encode", _encode_shapes, "Meta")
LIBRARY.define(
    f"decode(Tensor codes, Tensor scales, Tensor? tensor_scale, SymInt cols, ScalarType dtype, {FIELDS}) -> Tensor"
)
LIBRARY.impl("decode", _decode, "CompositeExplicitAutograd")
LIBRARY.impl("decode", _decode_shape, "Meta")


def _is_untraced(tensor: Tensor) -> bool:
    """Whether the codec can be called directly, which saves the dispatcher's time."""
    return type(tensor) in (Tensor, Parameter) and not (tensor.is_meta or torch._C._len_torch_dispatch_stack())


@eager
def encode(values: Tensor, format: Format) -> Encoded:
    if _is_untraced(values):
        return codec.encode(values, format)
    with torch._C._AutoDispatchBelowADInplaceOrView():
        codes, scales, *rest = torch.ops.moe_fp8.encode.default(values, *fields_of(format))
    return codes, scales, rest[0] if rest else None


@eager
def decode(buffers: Encoded, format: Format, cols: int, dtype: torch.dtype) -> Tensor:
    # Otherwise the result may count as a view, which autograd would not let the caller change in place.
    with torch._C._AutoDispatchBelowADInplaceOrView():
        if _is_untraced(buffers[0]):
            return codec.decode(*buffers, format, cols, dtype)
        return torch.ops.moe_fp8.decode.default(*buffers, cols, dtype, *fields_of(format))
