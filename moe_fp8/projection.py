"""A grouped linear map with its parameters: their quantized copies, and their gradients."""

import functools
from dataclasses import dataclass

from torch import Tensor

from .eager import capturing
from .kernels.groups import Schedule
from .kernels.layout import Weights, allocate_weights
from .linear import Linear, ParameterOperands
from .merging import write_or_hold
from .parameters import ExpertParameter, Gradients
from .weight_cache import WeightCache


@dataclass
class Projection:
    linear: Linear
    weight: ExpertParameter
    bias: ExpertParameter | None
    cache: WeightCache | None

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """For autograd, in the order of `parameter_gradients`."""
        return *self.weight.inputs, *(self.bias.inputs if self.bias else ())

    def stacked_bias(self) -> Tensor | None:
        return self.bias.stack() if self.bias else None

    def forward_operands(self) -> tuple[Weights, Tensor | None]:
        return self._weights(transposed=False), self.stacked_bias()

    def transposed(self) -> Weights | None:
        """For the input's gradient, if that is needed."""
        return self._weights(transposed=True) if self.linear.needs_input_gradient else None

    def parameter_gradients(self, operands: ParameterOperands, schedule: Schedule) -> Gradients:
        backend, gradients = self.linear.backend, list[Tensor | None]()
        if operands.factors is not None:
            if self.weight.sink is None:
                write = functools.partial(backend.gemm.weight_gradient, [operands.factors])
            else:
                write = functools.partial(write_or_hold, self.linear, operands.factors)
            gradients += self.weight.deliver(write)
        if self.bias is not None and operands.column_sums is not None:
            gradients += self.bias.deliver(functools.partial(backend.passes.sum_tiles, operands.column_sums, schedule))
        return gradients

    def _weights(self, transposed: bool) -> Weights:
        cache, linear, weight = self.cache, self.linear, self.weight
        # A captured graph must read the parameters themselves, and may outlive the cache. Copies of frozen weights
        # would triple their size.
        if cache is None or not cache.active or weight.scales is not None or capturing(weight.tensors[0]):
            return self._prepare({transposed})[transposed]
        entries, key = cache.entries, (weight.name, linear.recipe.name, linear.dtype)
        if (key, transposed) not in entries:
            # If backward will want the transpose, one pass makes both.
            wanted = {False, True} if linear.needs_input_gradient and not transposed else {transposed}
            entries.update({(key, side): weights for side, weights in self._prepare(wanted).items()})
        return entries[key, transposed]

    def _prepare(self, transposed: set[bool]) -> dict[bool, Weights]:
        (experts, n, k), format, parts = self.linear.shape, self.linear.recipe.weights, self.linear.parts
        if format is None:
            plain = self.weight.stack().detach().to(self.linear.dtype)
            return {False: Weights(plain, None, None, n), True: Weights(plain.mT, None, None, k)}
        shapes, values = {False: (n, k, parts, 1), True: (k, n, 1, parts)}, self.weight.contiguous()
        like = values if isinstance(values, Tensor) else values[0]
        copies = {side: allocate_weights(like, format, experts, *shapes[side]) for side in transposed}
        self.linear.backend.passes.quantize_weights(
            values, parts, copies.get(False), copies.get(True), self.weight.scales
        )
        return copies
