"""Buffers that receive parameter gradients directly."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from . import merging
from .handles import Addressable
from .kernels.members import PerExpert

Write = Callable[[PerExpert, bool], None]
"""Computes a gradient into a buffer. The flag says whether to add to the buffer or to overwrite it."""


class GradientSink(Addressable):
    """Gradients are added into `buffer`, which has the parameter's shape, and `parameter.grad` stays untouched.

    A host with its own gradient buffers subclasses this.
    """

    _zeroed = False

    def __init__(self, buffer: PerExpert) -> None:
        super().__init__()
        self.buffer = buffer

    def zero_(self) -> None:
        """Zero the buffer. The next gradient overwrites it, which saves reading it, so write nothing until then."""
        members = [self.buffer] if isinstance(self.buffer, Tensor) else list(self.buffer)
        if merging.active is not None:
            merging.active.flush(members[0])  # Or what is held back for it would arrive afterwards.
        torch._foreach_zero_(members)
        self._zeroed = True

    def accept(self, write: Write) -> None:
        write(self.buffer, not self._zeroed)
        self._zeroed = False

    def inputs(self, parameters: Sequence[Tensor]) -> Sequence[Tensor]:
        """Those of the parameters that take part in autograd's graph. Each costs the host some microseconds."""
        return parameters

    def placeholders(self, parameters: Sequence[Tensor]) -> Sequence[Tensor | None]:
        """What autograd is given in place of the gradients of the `inputs`."""
        return [None] * len(parameters)


class BareSink(GradientSink):
    """Wraps a bare buffer for one call, which is not worth a handle."""

    def __init__(self, buffer: PerExpert) -> None:
        self.buffer = buffer


class HeldSinks(dict[str, GradientSink | PerExpert]):
    """A copy of `holder.sinks`. A compiled graph reaches bare buffers only through their holder."""

    holder: Addressable
