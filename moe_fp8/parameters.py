"""A weight or bias of all experts, stacked or not, and where its gradient goes."""

import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from .checks import check_per_expert
from .eager import capturing
from .frozen import frozen_buffers
from .kernels.members import PerExpert
from .sinks import BareSink, GradientSink, Write
from .tensor import QuantizedTensor

Gradients = Sequence[Tensor | None]
_REQUIRES_GRAD = operator.attrgetter("requires_grad")


class ExpertParameter:
    values: PerExpert
    scales: PerExpert | None = None  # With these, `values` are the codes of a frozen weight,
    parts = 1  # whose blocks restart in so many runs of rows.

    def __init__(
        self, name: str, value: PerExpert, ndim: int, device: torch.device, sink: GradientSink | PerExpert | None
    ) -> None:
        self.name, self.values = name, value if isinstance(value, Tensor) else list(value)
        self.tensors = [self.values] if isinstance(self.values, Tensor) else list(self.values)
        if ndim == 3 and self.tensors and type(self.tensors[0]) is QuantizedTensor:
            self.values, self.scales, self.parts = frozen_buffers(name, self.values)
        self.shape, self._contiguous = check_per_expert(name, self.values, ndim, device, self.scales is None)
        self.sink = sink if sink is None or isinstance(sink, GradientSink) else BareSink(sink)
        self.inputs: Sequence[Tensor] = ()  # What autograd is shown.
        if torch.is_grad_enabled() and any(map(_REQUIRES_GRAD, self.tensors)):
            self.inputs = self.tensors if self.sink is None else self.sink.inputs(self.tensors)

    def contiguous(self) -> PerExpert:
        if self._contiguous:
            return self.values
        return self.values.contiguous() if isinstance(self.values, Tensor) else [*map(Tensor.contiguous, self.values)]

    def stack(self) -> Tensor:
        return self.values.contiguous() if isinstance(self.values, Tensor) else torch.stack(list(self.values))

    def deliver(self, write: Write) -> Gradients:
        """Compute the gradient into the sink or a new tensor, and return what autograd gets."""
        first = self.tensors[0]
        if self.sink is None:
            gradient = first.new_empty(self.shape)
            write(gradient, False)
            return [gradient] if isinstance(self.values, Tensor) else gradient.unbind()

        def checked_write(buffer: PerExpert, add: bool) -> None:
            name = f"sink of {self.name}"
            shape, contiguous = check_per_expert(name, buffer, len(self.shape), first.device)
            if shape != self.shape:
                raise ValueError(f"The {name} must be {list(self.shape)}, not {list(shape)}.")
            if not contiguous:
                raise ValueError(f"The {name} must be contiguous.")
            # A graph is replayed whatever the buffer then holds.
            write(buffer, add or capturing(first))

        self.sink.accept(checked_write)
        return self.sink.placeholders(self.inputs)
