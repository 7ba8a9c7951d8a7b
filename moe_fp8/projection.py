"""One grouped linear map with its parameters: its three products, and where its gradients go."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .backends import Backend
from .checks import check_per_expert
from .eager import capturing
from .history import AmaxHistory
from .kernels.groups import Schedule
from .kernels.layout import Operand, Weights, allocate_weights
from .kernels.members import PerExpert
from .recipes import Recipe
from .sinks import GradientSink, Write
from .weight_cache import WeightCache

Gradients = Sequence[Tensor | None]


class ExpertParameter:
    """A weight or bias of all experts, stacked or not, and its sink."""

    def __init__(
        self, name: str, value: PerExpert, ndim: int, device: torch.device, sink: GradientSink | PerExpert | None
    ) -> None:
        self.name = name
        self.stacked = isinstance(value, Tensor)
        self.tensors = [value] if isinstance(value, Tensor) else list(value)
        self.shape = check_per_expert(name, self._as_given(self.tensors), ndim, device)
        self.needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self.tensors)
        self.sink = sink if sink is None or isinstance(sink, GradientSink) else GradientSink(sink)

    def _as_given(self, tensors: list[Tensor]) -> PerExpert:
        return tensors[0] if self.stacked else tensors

    def contiguous(self) -> PerExpert:
        return self._as_given([tensor.contiguous() for tensor in self.tensors])

    def stack(self) -> Tensor:
        return self.tensors[0].contiguous() if self.stacked else torch.stack(self.tensors)

    def no_gradients(self) -> Gradients:
        return [None] * len(self.tensors)

    def deliver(self, write: Write) -> Gradients:
        """Compute the gradient into the sink or a new tensor, and return what autograd gets."""
        first = self.tensors[0]
        if self.sink is None:
            gradient = first.new_empty(self.shape)
            write(gradient, False)
            return [gradient] if self.stacked else gradient.unbind()

        def checked_write(buffer: PerExpert, add: bool) -> None:
            name = f"sink of {self.name}"
            if (shape := check_per_expert(name, buffer, len(self.shape), first.device)) != self.shape:
                raise ValueError(f"The {name} must be {list(self.shape)}, not {list(shape)}.")
            if not all(member.is_contiguous() for member in ([buffer] if isinstance(buffer, Tensor) else buffer)):
                raise ValueError(f"The {name} must be contiguous.")
            # A graph is replayed whatever the buffer then holds.
            write(buffer, add or capturing(first))

        self.sink.accept(checked_write)
        return self.sink.placeholders(self.tensors)


@dataclass
class Projection:
    recipe: Recipe
    backend: Backend
    dtype: torch.dtype
    cache: WeightCache | None
    history: AmaxHistory | None
    weight: ExpertParameter
    bias: ExpertParameter | None
    parts: int  # Of the output: 2 where it is a gate and an up projection.
    needs_input_gradient: bool

    @property
    def tensors(self) -> list[Tensor]:
        """The parameters, in the order of `parameter_gradients`."""
        return self.weight.tensors + (self.bias.tensors if self.bias else [])

    @property
    def needs_bias_gradient(self) -> bool:
        return self.bias is not None and self.bias.needs_gradient

    @property
    def needs_output_gradient(self) -> bool:
        return self.needs_input_gradient or self.weight.needs_gradient or self.needs_bias_gradient

    def forward(self, x: Operand, schedule: Schedule, probs: Tensor | None = None) -> Tensor:
        bias, probs = (self.bias.stack(), probs) if self.bias else (None, None)
        return self.backend.gemm.product(x, self._weights(transposed=False), schedule, self.dtype, bias, probs)

    def input_gradient(self, grad: Operand, schedule: Schedule) -> Tensor:
        return self.backend.gemm.product(grad, self._weights(transposed=True), schedule, self.dtype, None, None)

    def parameter_gradients(
        self, grad: Operand | None, x: Operand | None, column_sums: Tensor | None, schedule: Schedule
    ) -> Gradients:
        """`grad` and `x` are column-wise."""
        gemm, passes = self.backend.gemm, self.backend.passes
        gradients = self.weight.no_gradients()
        if self.weight.needs_gradient:
            gradients = self.weight.deliver(lambda out, add: gemm.weight_gradient(grad, x, schedule, out, add))
        if self.bias is None:
            return gradients
        if not self.bias.needs_gradient:
            return [*gradients, *self.bias.no_gradients()]
        return [*gradients, *self.bias.deliver(lambda out, add: passes.sum_tiles(column_sums, schedule, out, add))]

    def _weights(self, transposed: bool) -> Weights:
        # A captured graph must read the parameters themselves, and may outlive the cache.
        if self.cache is None or not self.cache.active or capturing(self.weight.tensors[0]):
            return self._prepare({transposed})[transposed]
        entries, key = self.cache.entries, (self.weight.name, self.recipe.name, self.dtype)
        if (key, transposed) not in entries:
            # If backward will want the transpose, one pass makes both.
            wanted = {False, True} if self.needs_input_gradient and not transposed else {transposed}
            entries.update({(key, side): weights for side, weights in self._prepare(wanted).items()})
        return entries[key, transposed]

    def _prepare(self, transposed: set[bool]) -> dict[bool, Weights]:
        (experts, n, k), format = self.weight.shape, self.recipe.weights
        if format is None:
            plain = self.weight.stack().detach().to(self.dtype)
            return {False: Weights(plain, None, None, n), True: Weights(plain.mT, None, None, k)}
        shapes = {False: (n, k, self.parts, 1), True: (k, n, 1, self.parts)}
        copies = {side: allocate_weights(self.weight.tensors[0], format, experts, *shapes[side]) for side in transposed}
        self.backend.passes.quantize_weights(self.weight.contiguous(), self.parts, copies.get(False), copies.get(True))
        return copies
