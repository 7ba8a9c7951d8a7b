"""Recipes: which format each operand of the three products has."""

from dataclasses import dataclass

from .formats import BLOCKWISE, BLOCKWISE_2D, Format
from .presets import look_up


@dataclass(frozen=True)
class Recipe:
    """An operand with no format is not quantized."""

    name: str
    rows: Format | None = None  # Activations in the forward product, and gradients in the data gradient.
    weights: Format | None = None
    gradient_columns: Format | None = None  # The two operands of the weight gradient.
    activation_columns: Format | None = None

    @property
    def formats(self) -> tuple[Format | None, ...]:
        return self.rows, self.weights, self.gradient_columns, self.activation_columns


RECIPES = {
    recipe.name: recipe
    for recipe in (
        # With one scale a tile for its activations, the weight gradient shares the other products' main loop.
        Recipe("blockwise", BLOCKWISE, BLOCKWISE_2D, BLOCKWISE, BLOCKWISE_2D),
        Recipe("bf16"),
    )
}


def get_recipe(recipe: str | Recipe) -> Recipe:
    found = look_up(recipe, RECIPES, Recipe)
    if found.name not in RECIPES or found.formats != RECIPES[found.name].formats:
        raise ValueError(f"No GEMM serves {found}. Choose from: {', '.join(RECIPES)}.")
    return found
