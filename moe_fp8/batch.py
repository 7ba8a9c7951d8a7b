"""The rows of one call: how they split among the experts, and the quantized copies that its products read."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

from torch import Tensor

from .backends import Backend
from .formats import Format
from .history import ACTIVATION, INPUT, OUTPUT_GRADIENT, PREACTIVATION_GRADIENT, AmaxHistory
from .kernels.groups import Schedule
from .kernels.layout import Copies, Operand, allocate_transpose
from .kernels.members import upload
from .projection import Gradients, Projection
from .recipes import Recipe


@dataclass
class Batch:
    """Rows that the caller has sorted by expert."""

    recipe: Recipe
    backend: Backend
    history: AmaxHistory | None
    rows: int
    may_have_tail: bool  # Counts on the device may leave the last rows to no expert.
    schedule: Schedule
    observed: Tensor | None  # This call's amaxes, for the history.

    TENSORS: ClassVar[tuple[str, ...]] = ("observed",)

    @classmethod
    def plan(cls, projection: Projection, rows: int, counts: Tensor, *more_fields: Any) -> Self:
        recipe, backend, history, device = (
            projection.recipe,
            projection.backend,
            projection.history,
            projection.weight.tensors[0].device,
        )
        observed = history.begin(len(counts), device) if history else None
        schedule = backend.passes.make_schedule(upload(counts, device), rows)
        return cls(recipe, backend, history, rows, not counts.is_cpu, schedule, observed, *more_fields)

    def save(self, ctx: Any, x: Operand | None, *tensors: Tensor | None) -> None:
        """The tensors among the fields go through `save_for_backward` too."""
        fields = dict(vars(self))
        own = [*fields.pop("schedule"), *map(fields.pop, self.TENSORS)]
        ctx.save_for_backward(*(x[:2] if x else (None, None)), *own, *tensors)
        ctx.batch = type(self), fields

    @staticmethod
    def restore(ctx: Any) -> tuple["Batch", Operand, list[Any]]:
        (cls, fields), (codes, scales, tiles, starts, *tensors) = ctx.batch, ctx.saved_tensors
        batch = cls(**fields, schedule=Schedule(tiles, starts), **{name: tensors.pop(0) for name in cls.TENSORS})
        if batch.observed is not None:
            batch.observed = batch.observed.clone()  # Backward may run again, with another gradient.
        return batch, Operand(codes, scales, batch.recipe.rows), tensors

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
        shape, rows = (self.rows, cols), self.recipe.rows
        if columnwise and rows and rows.per_row:  # A pass holds whole rows or square tiles. See `columns`.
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

    def quantize_input(self, x: Tensor, sources: Tensor | None = None) -> tuple[Operand, Operand]:
        """The left operand of the first product, and what backward needs of it."""
        operand: Operand | None = Operand(x)
        if self.recipe.rows is not None:
            copies = self._copies(INPUT, x, x.shape[1], self.recipe.rows, None)
            self.backend.passes.quantize(x, self.schedule, copies, sources=sources)
            operand = copies.rowwise
        assert operand is not None
        return operand, operand

    def quantize_gradient(
        self, grad: Tensor, projection: Projection, *side_products: Tensor | None, sources: Tensor | None = None
    ) -> Copies:
        """`side_products` are the probabilities, bias and row dots of `passes.quantize`."""
        copies = self._gradient_copies(OUTPUT_GRADIENT, grad, projection)
        if self.recipe.rows is not None or projection.bias:
            self.backend.passes.quantize(grad, self.schedule, copies, *side_products, sources=sources)
        return copies.unquantized(grad) if self.recipe.rows is None else copies

    def finish(self, out: Tensor) -> Tensor:
        """A product's rows, as the caller gets them."""
        if self.may_have_tail:
            self.backend.passes.zero_tail(out, self.schedule)
        return out

    def finish_probs_gradient(self, grad: Tensor) -> Tensor:
        return grad

    def columns(self, copies: Copies, format: Format | None, sources: Tensor | None = None) -> Operand | None:
        """The column-wise copy, made from the row-wise one if no pass has written it."""
        if copies.columnwise is not None or copies.rowwise is None or format is None:
            return copies.columnwise or copies.rowwise
        transposed = allocate_transpose(copies.rowwise, self.schedule, format)
        self.backend.passes.requantize(copies.rowwise, self.schedule, transposed, sources)
        return transposed.columnwise

    def input_columns(self, saved: Operand) -> Operand | None:
        return self.columns(Copies(saved), self.recipe.activation_columns)

    def parameter_gradients(self, projection: Projection, grad: Copies, x: Operand | None) -> Gradients:
        """`x` is column-wise."""
        columns = self.columns(grad, self.recipe.gradient_columns) if projection.weight.needs_gradient else None
        return projection.parameter_gradients(columns, x, grad.column_sums, self.schedule)

    def input_backward(self, projection: Projection, grad: Copies, saved: Operand) -> tuple[Tensor | None, Gradients]:
        """Backward of the projection that read the input, which ends the call."""
        if self.history and self.observed is not None:
            self.history.record(self.observed)
        grad_x = None
        if projection.needs_input_gradient:
            assert grad.rowwise is not None
            grad_x = self.finish(projection.input_gradient(grad.rowwise, self.schedule))
        x = self.input_columns(saved) if projection.weight.needs_gradient else None
        return grad_x, self.parameter_gradients(projection, grad, x)
