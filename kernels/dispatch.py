"""Launch kernels without Triton's own look-up, which takes the host longer than a small kernel takes the GPU."""

import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

recorder: ContextVar[Callable[..., None] | None] = ContextVar("recorder", default=None)  # See `tape`.
_compiled: dict[Hashable, Any] = {}


def _specialization(argument: Any) -> Hashable:
    """At least all that Triton tells apart when it picks a compiled kernel."""
    if argument is None:
        return None
    if type(argument) is int:
        return argument == 1, argument % 16 == 0, abs(argument) < 2**31
    if isinstance(argument, tuple):
        return tuple(map(_specialization, argument))
    if isinstance(argument, Tensor):
        return argument.dtype, argument.data_ptr() % 16 == 0
    if isinstance(argument, tl.constexpr):
        return argument.value
    return argument.base.dtype  # A descriptor. Its kernel's constants decide its block.


@functools.cache
def constants(function: Callable[..., None]) -> list[bool]:
    return [parameter.annotation is tl.constexpr for parameter in inspect.signature(function).parameters.values()]


def launch(
    kernel: Any, device: torch.device, grid: tuple[int, int], arguments: Sequence[Any], options: dict[str, Any]
) -> Any:
    """Returns the compiled kernel."""
    pairs = zip(arguments, constants(kernel.fn), strict=True)
    key = (
        kernel.fn,
        device,
        *options.values(),
        *[value if constant else _specialization(value) for value, constant in pairs],
    )
    if compiled := _compiled.get(key):
        compiled[(*grid, 1)](*arguments)
    else:
        compiled = _compiled[key] = kernel[grid](*arguments, **options)
    return compiled


def run(kernel: Any, device: torch.device, grid: tuple[int, int], arguments: Sequence[Any], **options: Any) -> None:
    """Launch on `device`, which must be the current one. `arguments` fill all of the kernel's parameters."""
    if record := recorder.get():
        record(kernel, grid, arguments, options)
    else:
        launch(kernel, device, grid, arguments, options)
