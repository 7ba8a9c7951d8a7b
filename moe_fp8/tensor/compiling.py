"""What `torch.compile` has to be told about tensors that have no memory of their own."""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, is_fake
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from .layout import layout_of

_input_storages: WeakSet[torch.UntypedStorage] = WeakSet()


def _is_in_graph() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL) is not None


def is_traced(tensor: Any) -> bool:
    """Whether this is a tracer's stand-in, which has no values."""
    if is_traceable_wrapper_subclass(tensor):
        return is_traced(getattr(tensor, tensor.__tensor_flatten__()[0][0], None))
    return is_fake(tensor)


def unflatten(build: Callable[[], Tensor], codes: Tensor, offset: int) -> Tensor:
    """Build an input for the tracer, or an output of a compiled graph."""
    if offset and type(codes) is Tensor:
        # The compiler makes a view of an input anew from its layout. Versions differ on where the offset counts from,
        # except for a tensor that autograd knows as a view.
        with torch.inference_mode(False):
            return torch.ops.aten.alias(build())
    tensor = build()
    if _is_in_graph():
        _input_storages.add(tensor.untyped_storage())
    return tensor


def fingerprint(tensor: Any) -> str:
    """All that a cached graph depends on. The compiler's own key for a subclass leaves out the strides."""
    layout = f"{type(tensor).__name__} {layout_of(tensor)} {tensor.dtype} {tensor.device} {tensor.requires_grad}"
    if not is_traceable_wrapper_subclass(tensor):
        return layout
    names, context = tensor.__tensor_flatten__()
    return f"{layout} {context} {[fingerprint(getattr(tensor, name)) for name in names]}"


def mark_views(views: Sequence[Tensor], source: Tensor) -> None:
    """Share the source's empty storage, by which the compiler sees that tensors alias.

    It would refuse outputs so marked whose source the graph has made. They alias all the same, by their buffers.
    """
    if not _is_in_graph() or source.untyped_storage() in _input_storages:
        for view in views:
            torch._functionalize_unsafe_set(view, source)  # type: ignore[attr-defined]


def mark_plain(tensor: Tensor) -> Tensor:
    """To guess an output's gradient, the compiler copies the output, and asks even a plain copy for inner tensors."""
    if isinstance(tensor, FakeTensor):
        tensor.__tensor_flatten__ = lambda: ([], None)  # type: ignore[attr-defined]
    return tensor
