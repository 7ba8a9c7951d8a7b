"""PyTorch twins of the block-scaled GEMMs: dequantize, and multiply in FP32."""

import torch
from torch import Tensor

from .layout import TILE, Operand, Schedule, Weights
from .members import PerExpert
from .twin_passes import dequantize, pad_blocks, unpad_blocks, write_member


def product(
    a: Operand, weights: Weights, schedule: Schedule, dtype: torch.dtype, bias: Tensor | None, probs: Tensor | None
) -> Tensor:
    assert weights.scales is not None
    left = pad_blocks(dequantize(a, schedule, len(a.codes), weights.k_parts), weights.k_parts).flatten(1)
    out = left.new_empty((len(left), weights.n), dtype=dtype)
    for expert, (first, end) in enumerate(schedule.spans()[1]):
        blocks = weights.codes[expert].float().unflatten(1, (-1, TILE)) * weights.scales[expert][..., None, None]
        with torch.autocast(left.device.type, enabled=False):
            padded = left[first:end] @ blocks.permute(0, 3, 1, 2).flatten(2).flatten(0, 1)
        values = unpad_blocks(padded.unflatten(1, (-1, TILE)), weights.n, weights.n_parts)
        if bias is not None:
            values = values + bias[expert].float() * (1.0 if probs is None else probs[first:end, None].float())
        out[first:end] = values
    return out


def weight_gradient(grad: Operand, x: Operand, schedule: Schedule, out: PerExpert, add: bool) -> None:
    left, right = (dequantize(operand, schedule, int(schedule.starts[-1, 1])) for operand in (grad, x))
    for target, (first, end) in zip(out, schedule.spans()[1], strict=True):
        with torch.autocast(left.device.type, enabled=False):
            write_member(target, left[first:end].T @ right[first:end], add)
