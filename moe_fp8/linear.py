"""A grouped linear map without its tensors."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .backends import Backend
from .kernels.groups import Schedule
from .kernels.layout import Factors, Operand, Weights
from .recipes import Recipe


@dataclass(frozen=True, eq=False)  # Calls reuse them, and hashing by identity is quick.
class Linear:
    recipe: Recipe
    backend: Backend
    dtype: torch.dtype
    shape: tuple[int, ...]  # Experts, outputs, inputs.
    parts: int  # Of the output: 2 where it is a gate and an up projection.
    needs_input_gradient: bool
    needs_weight_gradient: bool
    needs_bias_gradient: bool

    @property
    def multiplies_gradient(self) -> bool:
        return self.needs_input_gradient or self.needs_weight_gradient

    @property
    def needs_output_gradient(self) -> bool:
        return self.multiplies_gradient or self.needs_bias_gradient

    def product(
        self,
        x: Operand | None,
        weights: Weights,
        schedule: Schedule,
        bias: Tensor | None = None,
        probs: Tensor | None = None,
    ) -> Tensor:
        return self.backend.gemm.product(x, weights, schedule, self.dtype, bias, None if bias is None else probs)


class ParameterOperands(NamedTuple):
    """What the gradients of a weight and of its bias are computed from, if they are needed."""

    factors: Factors | None
    column_sums: Tensor | None
