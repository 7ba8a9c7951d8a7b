"""Launch kernels without Triton's own look-up, which takes the host longer than a small kernel takes the GPU."""

import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton import knobs

_compiled: dict[Hashable, Any] = {}


def _specialization(argument: Any) -> Hashable:
    """At least all that Triton tells apart when it picks a compiled kernel."""
    if type(argument) is int:
        return argument == 1, argument % 16 == 0, abs(argument) < 2**31
    if isinstance(argument, tuple):
        return tuple([field if field is None else _specialization(field) for field in argument])
    if isinstance(argument, Tensor):
        return argument.dtype, argument.data_ptr() % 16 == 0
    if isinstance(argument, tl.constexpr):
        return argument.value
    return argument.base.dtype  # A descriptor. Its kernel's constants decide its block.


@functools.cache
def _constants(function: Callable[..., None]) -> list[bool]:
    return [parameter.annotation is tl.constexpr for parameter in inspect.signature(function).parameters.values()]


def run(kernel: Any, device: torch.device, grid: tuple[int, int], arguments: Sequence[Any], **options: Any) -> None:
    """Launch on `device`, which must be the current one. `arguments` fill all of the kernel's parameters."""
    pairs = zip(arguments, _constants(kernel.fn), strict=True)
    described = [value if constant or value is None else _specialization(value) for value, constant in pairs]
    key = kernel.fn, device, *options.values(), *described
    compiled = _compiled.get(key)
    if compiled is None or knobs.runtime.launch_enter_hook.calls:  # A profiler's hooks need Triton's own path.
        _compiled[key] = kernel[grid](*arguments, **options)
        return
    stream = torch._C._cuda_getCurrentRawStream(device.index)
    compiled.run(*grid, 1, stream, compiled.function, compiled.packed_metadata, None, None, None, *arguments)
