"""The straight-through gradient: to autograd, quantizing and dequantizing change nothing."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

Result = TypeVar("Result", bound=Tensor)


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, convert: Callable[[Tensor], Tensor]) -> Tensor:
        return convert(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return grad, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:  # type: ignore[override]
        return tangent.clone()


def straight_through(convert: Callable[[Any], Result], tensor: Tensor) -> Result:
    # An autograd function costs more than the rest of a small call.
    if tensor.requires_grad or forward_ad._current_level >= 0:
        return StraightThrough.apply(tensor, convert)
    return convert(tensor)
