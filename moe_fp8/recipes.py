"""Recipes: which format each operand of the three products has."""

from dataclasses import dataclass

from .formats import FORMATS, Format
from .presets import look_up


@dataclass(frozen=True)
class Recipe:
    """An operand with no format is not quantized."""

    name: str
    rows: Format | None = None  # Activations in the forward product, and gradients in the data gradient.
    weights: Format | None = None
    gradient_columns: Format | None = None  # The two operands of the weight gradient.
    activation_columns: Format | None = None
    gradient_rows: Format | None = None  # Where they differ from `rows`.
    delayed: bool = False  # Whether activations and gradients take their scales from an `AmaxHistory`.

    @property
    def per_token(self) -> bool:
        """Whether a token can be quantized before it is known which experts it goes to."""
        return self.rows is not None and self.rows.per_token


_VECTOR, _TILE, _ROW, _MX = (FORMATS[name] for name in ("blockwise", "blockwise_2d", "per_row", "mxfp8"))
_TENSOR, _TENSOR_E5M2 = FORMATS["per_tensor"], FORMATS["per_tensor_e5m2"]

RECIPES = {
    recipe.name: recipe
    for recipe in (
        # With one scale a tile for its activations, the weight gradient shares the other products' main loop.
        Recipe("blockwise", _VECTOR, _TILE, _VECTOR, _TILE),
        # Scales for whole columns would make the weight gradient no faster, and take a measuring pass for each operand.
        Recipe("rowwise", _ROW, _ROW, _VECTOR, _TILE),
        Recipe("tensorwise", _TENSOR, _TENSOR, _TENSOR_E5M2, _TENSOR, _TENSOR_E5M2),
        Recipe("delayed", _TENSOR, _TENSOR, _TENSOR_E5M2, _TENSOR, _TENSOR_E5M2, delayed=True),
        Recipe("mxfp8", _MX, _MX, _MX, _MX),
        Recipe("bf16"),
    )
}


def get_recipe(recipe: str | Recipe) -> Recipe:
    found = look_up(recipe, RECIPES, Recipe)
    if (preset := RECIPES.get(found.name)) is not found and preset != found:
        raise ValueError(f"No GEMM serves {found}. Choose from: {', '.join(RECIPES)}.")
    return found
