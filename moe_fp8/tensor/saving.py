"""The pickled form. Files name `rebuild` by its module, so neither may be renamed."""

from typing import Any

import torch

from ..checks import check_dtype
from .buffers import as_bytes, check_buffers, compact_copy, from_bytes, map_buffers
from .classes import QuantizedTensor
from .layout import Layout
from .library import fields_of, format_of

VERSION = 1


def reduce(tensor: QuantizedTensor) -> tuple[Any, ...]:
    buffers = tensor._buffers()
    # A view would otherwise drag its source's memory into the file, and alias parts of it once loaded.
    if not all(b is None or (b.is_contiguous() and b.nbytes == b.untyped_storage().nbytes()) for b in buffers):
        buffers = map_buffers(compact_copy, buffers)
    state = {
        "buffers": map_buffers(as_bytes, buffers),
        "format": fields_of(tensor.format),
        "cols": tensor.shape[-1],
        "dtype": tensor.dtype,
        "requires_grad": tensor.requires_grad,
        "attributes": tensor._attributes(),
    }
    return rebuild, (VERSION, state)


def rebuild(version: int, state: dict[str, Any]) -> QuantizedTensor:
    if version != VERSION:
        raise ValueError(f"This QuantizedTensor was saved in version {version}, but this release reads only {VERSION}.")
    format = format_of(*state["format"])
    buffers = from_bytes(state["buffers"], format)
    check_dtype("dtype", state["dtype"])
    layout = Layout(check_buffers(buffers, format, state["cols"]))
    tensor = QuantizedTensor._wrap(buffers, format, state["dtype"], layout)
    vars(tensor).update(state["attributes"])
    tensor.requires_grad = state["requires_grad"]
    return tensor


torch.serialization.add_safe_globals([rebuild])
