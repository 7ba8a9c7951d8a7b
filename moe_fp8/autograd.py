"""Tie the `steps` to autograd.

Activations are saved as plain tensors, so that any saved-tensor hook can move them. Parameters, sinks and caches
stay on `ctx`, since a hook would strip their attributes or offload them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import steps
from .batch import Batch, Scaling, Sorted
from .history import ACTIVATION, INPUT, OUTPUT_GRADIENT, PREACTIVATION_GRADIENT, AmaxHistory
from .kernels.layout import Operand
from .kernels.tape import replay
from .linear import Linear
from .projection import Projection
from .routed_batch import Routing
from .saved import label


def _call(step: Callable[..., Any], *arguments: Any) -> Any:
    return step(*arguments)


def runner(first: Linear, communicates: bool = False) -> Callable[..., Any]:
    return replay if first.backend.replayable and not communicates else _call


def _begin(
    ctx: Any, first: Projection, plan: Sorted | Routing, history: AmaxHistory | None, *roles: int
) -> tuple[Tensor | None, Scaling]:
    """Returns room for this call's amaxes, and where its quantizing passes find them."""
    communicates = isinstance(plan, Routing) and plan.exchange is not None
    ctx.run, ctx.history = runner(first.linear, communicates), history
    if history is None:
        return None, None
    observed = history.begin(first.linear.shape[0], first.weight.tensors[0].device)
    return observed, history.scaling(observed, roles)


def _save(ctx: Any, batch: Batch, observed: Tensor | None, probs: Tensor | None, *operands: Operand | None) -> None:
    ctx.batch, own = batch.take_apart()
    ctx.formats = [operand and operand.format for operand in operands]
    buffers = [buffer for operand in operands for buffer in (operand[:2] if operand else (None, None))]
    ctx.save_for_backward(*buffers, observed, probs, *own)


def _restore(ctx: Any, *roles: int | None) -> tuple[Batch, Tensor | None, Tensor | None, list[Operand | None]]:
    saved, scaling = iter(ctx.saved_tensors), None
    operands = [Operand(next(saved), next(saved), format) for format in ctx.formats]
    observed, probs, *own = saved
    if observed is not None:
        observed = observed.clone()  # Backward may run again, with another gradient.
        scaling = ctx.history.scaling(observed, roles)
    batch = Batch.put_together(ctx.batch, own, scaling)
    return batch, observed, probs, [None if operand.codes is None else operand for operand in operands]


class GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, layer: tuple[Projection, AmaxHistory | None], plan: Sorted, x: Tensor, _: None, *parameters: Tensor
    ) -> Tensor:
        projection, history = ctx.layer = layer
        linear = projection.linear
        observed, scaling = _begin(ctx, projection, plan, history, INPUT)
        batch, saved, y = ctx.run(steps.linear_forward, linear, plan, scaling, x, *projection.forward_operands())
        _save(ctx, batch, observed, None, saved if linear.needs_weight_gradient else None)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        projection, linear = ctx.layer[0], ctx.layer[0].linear
        batch, observed, _, (saved,) = _restore(ctx, OUTPUT_GRADIENT if linear.multiplies_gradient else None)
        grad_x, operands = ctx.run(
            steps.linear_backward, linear, batch, grad_y.contiguous(), saved, projection.transposed()
        )
        if observed is not None:
            ctx.history.record(observed)
        return None, None, grad_x, None, *projection.parameter_gradients(operands, batch.schedule)


class ExpertMLP(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        mlp: tuple[steps.Layers, Projection, Projection, AmaxHistory | None],
        plan: Sorted | Routing,
        x: Tensor,
        probs: Tensor | None,
        *parameters: Tensor,
    ) -> Tensor:
        layers, fc1, fc2, history = ctx.layer = mlp
        observed, scaling = _begin(ctx, fc1, plan, history, INPUT, ACTIVATION)
        for_backward = layers.fc2.needs_output_gradient
        batch, saved, h, a8, probs = ctx.run(
            steps.activation_forward, layers, plan, scaling, x, probs, *fc1.forward_operands(), for_backward
        )
        label("input", *saved[:2])
        label("preactivation", *h[:2] if h else ())
        _save(ctx, batch, observed, probs, saved if layers.fc1.needs_weight_gradient or h is None else None, h)
        return ctx.run(steps.output_forward, layers.fc2, batch, a8, probs, *fc2.forward_operands())

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        layers, fc1, fc2, history = ctx.layer
        batch, observed, probs, (saved, h) = _restore(
            ctx,
            ACTIVATION,
            OUTPUT_GRADIENT if layers.fc2.multiplies_gradient else None,
            PREACTIVATION_GRADIENT if layers.fc1.multiplies_gradient else None,
        )
        if h is None:
            h = ctx.run(steps.recompute, layers.fc1, batch, saved, *fc1.forward_operands())
        dh, grad_probs, operands = ctx.run(
            steps.activation_backward,
            *(layers, batch, grad_y.contiguous(), h, probs),
            *(fc2.transposed(), fc2.stacked_bias(), ctx.needs_input_grad[3]),
        )
        fc2_gradients = fc2.parameter_gradients(operands, batch.schedule)
        del h, operands  # Before dx is allocated.
        if history is not None and observed is not None:
            history.record(observed)
        grad_x, operands = ctx.run(steps.input_backward, layers.fc1, batch, dh, saved, fc1.transposed())
        return None, None, grad_x, grad_probs, *fc1.parameter_gradients(operands, batch.schedule), *fc2_gradients
