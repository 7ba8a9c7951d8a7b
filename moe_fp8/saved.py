"""Label what the experts save for backward, so that a saved-tensor hook can treat each kind in its own way."""

from typing import Literal

from torch import Tensor

Kind = Literal["input", "preactivation"]


def label(kind: Kind, *tensors: Tensor | None) -> None:
    for tensor in tensors:
        if tensor is not None:
            vars(tensor)["moe_fp8_saved_as"] = kind


def kind_of(tensor: Tensor) -> Kind | None:
    return vars(tensor).get("moe_fp8_saved_as")
