"""Forward and backward of a grouped linear map and of the expert MLP, once for every recipe and back end.

    forward   x8 = quantize(x)      h = x8·W1 + b1      a8 = quantize(act(h)·p)      y = a8·W2 + p·b2
    saved     x8, h, p
    backward  one pass over dy:     dy8, dy8ᵀ, db2, ⟨dy, b2⟩              da = dy8·W2ᵀ
              one pass over da, h:  dh8, dh8ᵀ, a8ᵀ, db1, ⟨da, act(h)⟩     dx = dh8·W1ᵀ
              dW2 = dy8ᵀ·a8ᵀ        dW1 = dh8ᵀ·transpose(x8)

Activations are saved as plain tensors, so that any saved-tensor hook can move them. Parameters, sinks and caches
stay on `ctx`, since a hook would strip their attributes or offload them.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .activations import Activation
from .backends import Backend
from .formats import Format
from .history import ACTIVATION, INPUT, OUTPUT_GRADIENT, PREACTIVATION_GRADIENT, AmaxHistory
from .kernels.groups import Schedule, count_blocks
from .kernels.layout import Copies, Operand, allocate_transpose
from .kernels.members import upload
from .projection import Gradients, Projection
from .recipes import Recipe


@dataclass
class Batch:
    """The rows of one call: how they split among the experts, and the passes over them."""

    recipe: Recipe
    backend: Backend
    history: AmaxHistory | None
    may_have_tail: bool  # Counts on the device may leave the last rows to no expert.
    schedule: Schedule
    observed: Tensor | None  # This call's amaxes, for the history.

    @staticmethod
    def plan(projection: Projection, x: Tensor, counts: Tensor) -> "Batch":
        recipe, backend, history = projection.recipe, projection.backend, projection.history
        observed = history.begin(len(counts), x.device) if history else None
        schedule = backend.passes.make_schedule(upload(counts, x.device), x.shape[0])
        return Batch(recipe, backend, history, not counts.is_cpu, schedule, observed)

    def save(self, ctx: Any, x: Operand | None, *tensors: Tensor | None) -> None:
        ctx.save_for_backward(*self.schedule, self.observed, *(x[:2] if x else (None, None)), *tensors)
        ctx.settings = self.recipe, self.backend, self.history, self.may_have_tail

    @staticmethod
    def restore(ctx: Any) -> tuple["Batch", Operand, list[Any]]:
        tiles, starts, observed, codes, scales, *tensors = ctx.saved_tensors
        recipe, backend, history, may_have_tail = ctx.settings
        observed = observed.clone() if history else None  # Backward may run again, with another gradient.
        batch = Batch(recipe, backend, history, may_have_tail, Schedule(tiles, starts), observed)
        return batch, Operand(codes, scales, recipe.rows), tensors

    def _copies(
        self,
        role: int,
        like: Tensor,
        cols: int,
        rowwise: Format | None,
        columnwise: Format | None,
        column_sums: bool = False,
        parts: int = 1,
    ) -> Copies:
        delayed = self.history.scaling(role, self.observed) if self.history and self.observed is not None else None
        shape, rows = (like.shape[0], cols), self.recipe.rows
        if columnwise and rows and rows.per_row:  # A pass holds whole rows or square tiles. See `_columns`.
            rowwise, columnwise = rows, None
        return Copies.allocate(like, shape, self.schedule, rowwise, columnwise, column_sums, parts, delayed)

    def activation_copies(self, h: Tensor, cols: int, rowwise: bool = False, columnwise: bool = False) -> Copies:
        recipe = self.recipe
        if recipe.rows is None and (rowwise or columnwise):
            return Copies().unquantized(h.new_empty((h.shape[0], cols)))
        by_row, by_column = recipe.rows if rowwise else None, recipe.activation_columns if columnwise else None
        return self._copies(ACTIVATION, h, cols, by_row, by_column)

    def _gradient_copies(self, role: int, like: Tensor, projection: Projection) -> Copies:
        """Room for what `projection` needs of its output's gradient."""
        by_row = (self.recipe.gradient_rows or self.recipe.rows) if projection.needs_input_gradient else None
        by_column = self.recipe.gradient_columns if projection.weight.needs_gradient else None
        sums = projection.needs_bias_gradient
        return self._copies(role, like, like.shape[1], by_row, by_column, sums, projection.parts)

    def preactivation_gradient_copies(self, h: Tensor, projection: Projection) -> Copies:
        copies = self._gradient_copies(PREACTIVATION_GRADIENT, h, projection)
        if self.recipe.rows is None and (projection.needs_input_gradient or projection.weight.needs_gradient):
            return copies.unquantized(h.new_empty(h.shape))
        return copies

    def quantize_input(self, x: Tensor) -> Operand:
        if self.recipe.rows is None:
            return Operand(x)
        copies = self._copies(INPUT, x, x.shape[1], self.recipe.rows, None)
        self.backend.passes.quantize(x, self.schedule, copies)
        assert copies.rowwise is not None
        return copies.rowwise

    def quantize_gradient(self, grad: Tensor, projection: Projection, *side_products: Tensor | None) -> Copies:
        """`side_products` are the probabilities, bias and row dots of `passes.quantize`."""
        grad = grad.contiguous()
        copies = self._gradient_copies(OUTPUT_GRADIENT, grad, projection)
        if self.recipe.rows is not None or projection.bias:
            self.backend.passes.quantize(grad, self.schedule, copies, *side_products)
        return copies.unquantized(grad) if self.recipe.rows is None else copies

    def finish(self, out: Tensor) -> Tensor:
        if self.may_have_tail:
            self.backend.passes.zero_tail(out, self.schedule)
        return out

    def input_backward(self, projection: Projection, grad: Copies, x: Operand) -> tuple[Tensor | None, Gradients]:
        """Backward of the projection that read the saved input, which ends the call."""
        if self.history and self.observed is not None:
            self.history.record(self.observed)
        grad_x = None
        if projection.needs_input_gradient:
            assert grad.rowwise is not None
            grad_x = self.finish(projection.input_gradient(grad.rowwise, self.schedule))
        return grad_x, self.parameter_gradients(projection, grad, Copies(x))

    def _columns(self, copies: Copies, format: Format | None) -> Operand | None:
        """The column-wise copy, made from the row-wise one if no pass has written it."""
        if copies.columnwise is not None or copies.rowwise is None or format is None:
            return copies.columnwise or copies.rowwise
        transposed = allocate_transpose(copies.rowwise, self.schedule, format)
        self.backend.passes.requantize(copies.rowwise, self.schedule, transposed)
        return transposed.columnwise

    def parameter_gradients(self, projection: Projection, grad: Copies, x: Copies) -> Gradients:
        left = right = None
        if projection.weight.needs_gradient:
            left = self._columns(grad, self.recipe.gradient_columns)
            right = self._columns(x, self.recipe.activation_columns)
        return projection.parameter_gradients(left, right, grad.column_sums, self.schedule)


class GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, linear: Projection, counts: Tensor, x: Tensor, *parameters: Tensor) -> Tensor:
        batch = Batch.plan(linear, x, counts)
        x8 = batch.quantize_input(x)
        batch.save(ctx, x8 if linear.weight.needs_gradient else None)
        ctx.linear = linear
        return batch.finish(linear.forward(x8, batch.schedule))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        batch, x8, _ = Batch.restore(ctx)
        grad_x, gradients = batch.input_backward(ctx.linear, batch.quantize_gradient(grad_y, ctx.linear), x8)
        return None, None, grad_x, *gradients


class ExpertMLP(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        layers: tuple[Projection, Activation, Projection],
        counts: Tensor,
        x: Tensor,
        probs: Tensor | None,
        *parameters: Tensor,
    ) -> Tensor:
        fc1, activation, fc2 = ctx.layers = layers
        batch = Batch.plan(fc1, x, counts)
        x8 = batch.quantize_input(x)
        h = fc1.forward(x8, batch.schedule)
        a8 = batch.activation_copies(h, fc2.weight.shape[2], rowwise=True)
        batch.backend.passes.activate(h, probs, activation, batch.schedule, a8)
        batch.save(ctx, x8 if fc1.weight.needs_gradient else None, h, probs)
        assert a8.rowwise is not None
        return batch.finish(fc2.forward(a8.rowwise, batch.schedule, probs))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        fc1, activation, fc2 = ctx.layers
        batch, x8, (h, probs) = Batch.restore(ctx)
        passes, schedule = batch.backend.passes, batch.schedule
        _, out_width, ffn_width = fc2.weight.shape

        dots = activation_dots = bias_dots = bias = None
        if ctx.needs_input_grad[3]:
            blocks = count_blocks(ffn_width), count_blocks(out_width) if fc2.bias else 0
            dots = h.new_zeros((sum(blocks), h.shape[0]), dtype=torch.float32)
            activation_dots = dots[: blocks[0]]
            if fc2.bias:
                bias, bias_dots = fc2.bias.stack(), dots[blocks[0] :]
        dy = batch.quantize_gradient(grad_y, fc2, probs if fc2.needs_bias_gradient else None, bias, bias_dots)

        dh = batch.preactivation_gradient_copies(h, fc1)
        a = batch.activation_copies(h, ffn_width, columnwise=fc2.weight.needs_gradient)
        if fc2.needs_input_gradient:
            grad_a = fc2.input_gradient(dy.rowwise, schedule)
            passes.activate_backward(grad_a, h, probs, activation, schedule, dh, a, activation_dots)
            del grad_a
        elif fc2.weight.needs_gradient:
            passes.activate(h, probs, activation, schedule, a)
        fc2_gradients = batch.parameter_gradients(fc2, dy, a)
        del dy, a  # Before dx is allocated.

        grad_x, fc1_gradients = batch.input_backward(fc1, dh, x8)
        grad_probs = None if dots is None else dots.sum(0).to(probs.dtype)
        return None, None, grad_x, grad_probs, *fc1_gradients, *fc2_gradients
