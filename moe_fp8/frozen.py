"""Weights that are held only in FP8: `blockwise_2d` quantized tensors, whose codes the products read unchanged."""

import torch
from torch import Tensor, nn

from .formats import FORMATS
from .kernels.format import TILE
from .kernels.members import PerExpert
from .recipes import Recipe
from .tensor import QuantizedTensor, quantize

FORMAT = FORMATS["blockwise_2d"]


def check_recipe(recipe: Recipe) -> None:
    if recipe.weights != FORMAT:
        raise ValueError(
            f"Weights that are held in FP8 need the 'blockwise' recipe, not {recipe.name!r}: only its square blocks "
            "serve both the forward and the backward product."
        )


def frozen_shape(shape: tuple[int, ...], parts: int) -> tuple[int, ...]:
    """Gate and up get a dimension of their own where a block would otherwise straddle them."""
    *experts, n, k = shape
    return (*experts, parts, n // parts, k) if parts > 1 and n // parts % TILE else tuple(shape)


def freeze(weight: Tensor, parts: int) -> nn.Parameter:
    if isinstance(weight, QuantizedTensor):
        return nn.Parameter(weight, requires_grad=False)
    return nn.Parameter(quantize(weight.detach().reshape(frozen_shape(weight.shape, parts)), FORMAT), False)


def frozen_buffers(name: str, weight: PerExpert) -> tuple[PerExpert, PerExpert, int]:
    """Return the codes as matrices, their scales, and in how many runs of rows the blocks restart."""
    members = [weight] if isinstance(weight, Tensor) else weight
    matrix_dims = 3 if isinstance(weight, Tensor) else 2
    codes, scales = list[Tensor](), list[Tensor]()
    for member in members:
        if not isinstance(member, QuantizedTensor) or member.format != FORMAT or member.shape != members[0].shape:
            raise TypeError(f"A quantized {name} must be in blockwise_2d, with one shape for all experts.")
        if member.requires_grad and torch.is_grad_enabled():
            raise TypeError(f"{name} is a QuantizedTensor that requires a gradient. Only frozen weights can be FP8.")
        for found, buffer in zip((codes, scales), member._buffers()[:2], strict=True):
            found.append((buffer.flatten(-3, -2) if member.ndim == matrix_dims + 1 else buffer).contiguous())
    parts = members[0].shape[-3] if members[0].ndim == matrix_dims + 1 else 1
    return (codes[0], scales[0], parts) if isinstance(weight, Tensor) else (codes, scales, parts)
