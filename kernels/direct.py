"""Write the call with which a replay launches a compiled kernel.

Triton's launcher passes through two Python wrappers, and encodes each TMA descriptor anew. That is a fifth of a
replayed step's host time. Under Triton 3.6, which the kernels have been run with, a replay calls the function beneath
the wrappers, and reuses a descriptor whose address and shape it has seen before.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.nvidia import driver


@dataclasses.dataclass
class Address:
    """All that a descriptor needs of a tensor."""

    pointer: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.pointer


class Call(NamedTuple):
    """`function(*grid, stream, *leading, *arguments)`, with each descriptor passed through its encoder, if any."""

    function: Callable[..., None]
    leading: tuple[Any, ...]
    encoders: dict[int, Callable[..., Sequence[Any]]]  # By position. They take an address, and then a shape.


def _encoder(example: Any, metadata: dict[str, Any]) -> Callable[..., Sequence[Any]]:
    # It must not keep the example's tensor alive. Strides are constants of the kernel.
    example = dataclasses.replace(example, base=Address(0, example.base.dtype))

    @functools.lru_cache(maxsize=256)
    def encode(pointer: int, *shape: int) -> Sequence[Any]:
        descriptor = type(example)(Address(pointer, example.base.dtype), shape, *[*vars(example).values()][2:])
        return driver.make_tensordesc_arg(descriptor, metadata)

    return encode


def call_of(compiled: Any, arguments: Sequence[Any]) -> Call:
    run, hooks = compiled.run, (compiled.packed_metadata, None, None, None)
    if not triton.__version__.startswith("3.6.") or run.global_scratch_size or run.profile_scratch_size:
        return Call(run, (compiled.function, *hooks), {})
    leading = compiled.function, run.launch_cooperative_grid, run.launch_pdl, None, None, *hooks
    if inspect.isbuiltin(run.launch):
        return Call(run.launch, leading, {})
    wrapped = inspect.getclosurevars(run.launch).nonlocals
    descriptors = zip(sorted(wrapped["tensordesc_indices"]), wrapped["tensordesc_meta"], strict=True)
    return Call(wrapped["launcher"], leading, {at: _encoder(arguments[at], metadata) for at, metadata in descriptors})
