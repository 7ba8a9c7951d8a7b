"""Forward and backward of a grouped linear map and of the expert MLP, once for every recipe and back end.

    forward   x8 = quantize(x)      h = x8·W1 + b1      a8 = quantize(act(h)·p)      y = a8·W2 + p·b2
    saved     x8, h, p
    backward  one pass over dy:     dy8, dy8ᵀ, db2, ⟨dy, b2⟩              da = dy8·W2ᵀ
              one pass over da, h:  dh8, dh8ᵀ, a8ᵀ, db1, ⟨da, act(h)⟩     dx = dh8·W1ᵀ
              dW2 = dy8ᵀ·a8ᵀ        dW1 = dh8ᵀ·transpose(x8)

Activations are saved as plain tensors, so that any saved-tensor hook can move them. Parameters, sinks and caches
stay on `ctx`, since a hook would strip their attributes or offload them.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .activations import Activation
from .batch import Batch
from .kernels.groups import count_blocks
from .projection import Projection
from .routed_batch import RoutedBatch, Routing
from .saved import label


class GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, linear: Projection, counts: Tensor, x: Tensor, *parameters: Tensor) -> Tensor:
        batch = Batch.plan(linear, len(x), counts)
        x8, saved = batch.quantize_input(x)
        batch.save(ctx, saved if linear.weight.needs_gradient else None)
        ctx.linear = linear
        return batch.finish(linear.forward(x8, batch.schedule))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        batch, saved, _ = Batch.restore(ctx)
        dy = batch.quantize_gradient(grad_y.contiguous(), ctx.linear)
        grad_x, gradients = batch.input_backward(ctx.linear, dy, saved)
        return None, None, grad_x, *gradients


class ExpertMLP(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        layers: tuple[Projection, Activation, Projection],
        plan: Tensor | Routing,
        x: Tensor,
        probs: Tensor | None,
        *parameters: Tensor,
    ) -> Tensor:
        fc1, activation, fc2 = ctx.layers = layers
        batch: Batch
        if isinstance(plan, Routing):
            batch, probs = RoutedBatch.sort(fc1, plan, probs)
        else:
            batch = Batch.plan(fc1, len(x), plan)
        x8, saved = batch.quantize_input(x)
        h = fc1.forward(x8, batch.schedule)
        del x8
        a8 = batch.activation_copies(h, fc2.weight.shape[2], rowwise=True)
        batch.backend.passes.activate(h, probs, activation, batch.schedule, a8)
        label("input", *saved[:2])
        label("preactivation", h)
        batch.save(ctx, saved if fc1.weight.needs_gradient else None, h, probs)
        assert a8.rowwise is not None
        return batch.finish(fc2.forward(a8.rowwise, batch.schedule, probs))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        fc1, activation, fc2 = ctx.layers
        batch, saved, (h, probs) = Batch.restore(ctx)
        passes, schedule = batch.backend.passes, batch.schedule
        _, out_width, ffn_width = fc2.weight.shape

        dots = activation_dots = bias_dots = bias = None
        if ctx.needs_input_grad[3]:
            blocks = count_blocks(ffn_width), count_blocks(out_width) if fc2.bias else 0
            dots = h.new_zeros((sum(blocks), h.shape[0]), dtype=torch.float32)
            activation_dots = dots[: blocks[0]]
            if fc2.bias:
                bias, bias_dots = fc2.bias.stack(), dots[blocks[0] :]
        sum_weights = probs if fc2.needs_bias_gradient else None
        dy = batch.quantize_gradient(grad_y.contiguous(), fc2, sum_weights, bias, bias_dots)

        dh = batch.preactivation_gradient_copies(h, fc1)
        a = batch.activation_copies(h, ffn_width, columnwise=fc2.weight.needs_gradient)
        if fc2.needs_input_gradient:
            grad_a = fc2.input_gradient(dy.rowwise, schedule)
            passes.activate_backward(grad_a, h, probs, activation, schedule, dh, a, activation_dots)
            del grad_a
        elif fc2.weight.needs_gradient:
            passes.activate(h, probs, activation, schedule, a)
        fc2_gradients = batch.parameter_gradients(fc2, dy, batch.columns(a, batch.recipe.activation_columns))
        del dy, a  # Before dx is allocated.

        grad_x, fc1_gradients = batch.input_backward(fc1, dh, saved)
        grad_probs = None if dots is None else batch.finish_probs_gradient(dots.sum(0).to(probs.dtype))
        return None, None, grad_x, grad_probs, *fc1_gradients, *fc2_gradients
