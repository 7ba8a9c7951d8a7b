"""The table of operations. Whatever it lacks runs on the dequantized values."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from . import compiling, copies, strided, views, writes
from .classes import QuantizedTensor
from .layout import stand_in

aten = torch.ops.aten

VIEWS: dict[Any, Callable[..., Any]] = {
    aten.slice.Tensor: views.slice_,
    aten.select.int: views.select,
    aten.split.Tensor: views.split,
    aten.split_with_sizes.default: views.split,
    aten.unsafe_split.Tensor: views.split,
    aten.unsafe_split_with_sizes.default: views.split,
    aten.unbind.int: views.unbind,
    aten.view.default: views.reshape,
    aten.squeeze.default: views.reshape,
    aten.squeeze.dim: views.reshape,
    aten.squeeze.dims: views.reshape,
    aten.unsqueeze.default: views.reshape,
    aten.permute.default: views.permute,
    aten.transpose.int: views.transpose,
    aten.t.default: views.transpose,
}


def _view(func: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    # A view is an inference tensor exactly if its source is one.
    with torch.inference_mode(tensor.is_inference()) if torch.is_inference_mode_enabled() else nullcontext():
        if func in (aten.detach.default, aten.alias.default) and isinstance(tensor, QuantizedTensor):
            return views.alias(tensor)
        like = func(stand_in(tensor), *args, **kwargs)
        source = writes.source_of(tensor)
        if func is aten.as_strided.default:
            return strided.as_strided(source, like)
        if source is tensor and func in VIEWS:
            return VIEWS[func](tensor, like, *args, **kwargs)
        return tree_map_only(Tensor, lambda piece: views.dequantized(source, piece), like)


def _unsafe_view(q: QuantizedTensor, shape: list[int]) -> Tensor | None:
    """How `reshape` ends when it had to copy. The result aliases nothing, so it can be truly plain."""
    result = _view(aten.view.default, q, shape)
    return result if isinstance(result, QuantizedTensor) else None


def _record_stream(tensor: Any, stream: torch.Stream) -> None:
    for buffer in writes.source_of(tensor)._buffers():
        if buffer is not None:
            buffer.record_stream(stream)


# These need a QuantizedTensor first. Like those of the next table, they return None to decline.
METHODS: dict[Any, Callable[..., Any]] = {
    aten.clone.default: copies.clone,
    aten._to_copy.default: copies.to,
    aten._pin_memory.default: copies.pin,
    aten.is_pinned.default: lambda q, *_: q._buffers()[0].is_pinned(),
    aten.index.Tensor: copies.index,
    aten.index_select.default: copies.index_select,
    aten._unsafe_view.default: _unsafe_view,
    aten.copy_.default: writes.copy_,
}
JOINS: dict[Any, Callable[..., Any]] = {aten.cat.default: copies.cat, aten.stack.default: copies.stack}

# These read no values, and so work while the buffers are away.
FACTORIES = {
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, aten.rand_like, aten.randn_like),
    *(aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full),
}


@cache
def _is_composite(func: Any) -> bool:
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
    return has_kernel("CompositeImplicitAutograd") and not any(map(has_kernel, ("CPU", "CompositeExplicitAutograd")))


def dispatch(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # Autograd takes `reshape`, `chunk` and the like apart before they get here, except in inference mode.
    if _is_composite(func):
        return func.decompose(*args, **kwargs)
    if func.is_view or func in VIEWS:
        result = _view(func, *args, **kwargs)
        compiling.mark_views(result if isinstance(result, list) else [result], args[0])
        return result
    if func is aten._has_same_storage_numel.default:
        return args[0].numel() == args[1].numel()  # As for the dequantized values, without reading them.
    if func is aten.record_stream.default:
        return _record_stream(*args)
    if func.overloadpacket in FACTORIES and "out" not in kwargs:
        tensor, *rest = args
        return func(stand_in(tensor), *rest, **kwargs | {"device": kwargs.get("device") or tensor.device})
    rule = METHODS.get(func) if args and isinstance(args[0], QuantizedTensor) else JOINS.get(func)
    result = None if rule is None else rule(*args, **kwargs)
    if result is None:
        result = writes.run_dequantized(func, args, kwargs)
    return compiling.mark_plain(result) if func is aten.clone.default else result
