"""How far a tensor is from its reference, and what tile scales cost a weight gradient."""

import torch
from torch import Tensor

from ..formats import FORMATS, Format
from ..kernels.twin_formats import decode, encode
from .results import Difference

_VECTOR, _TILE = FORMATS["blockwise"], FORMATS["blockwise_2d"]


def _ratio(error: Tensor, size: Tensor) -> Tensor:
    return (error / size).where(error != 0, 0.0)


def difference(layer: int, tensor: str, found: Tensor, reference: Tensor) -> Difference:
    """The first dimension counts tokens or experts. A small one is measured against the mean: it matters no more."""
    found, reference = (values.flatten(1).double() for values in (found, reference))
    errors, sizes = (found - reference).norm(dim=1), reference.norm(dim=1)
    cosine = _ratio((found * reference).sum(), found.norm() * sizes.norm()) if errors.any() else 1.0
    return Difference(
        layer=layer,
        tensor=tensor,
        error=float(_ratio(errors.norm(), sizes.norm())),
        cosine=float(cosine),
        worst=float(_ratio(errors, sizes.clamp(min=sizes.mean())).max()),
    )


def _rounded(values: Tensor, format: Format) -> Tensor:
    return decode(*encode(values, format), format, values.shape[1])


def column_errors(grad: Tensor, x: Tensor) -> Tensor:
    """The error of each column of one expert's `gradᵀ·x`, as [2, columns]: with tile scales for `x`, and 128×1 scales.

    Adam gives every column the same say, while the norm of the whole would only show the outliers' columns.
    """
    grad, x = grad.T.float(), x.T.float()
    exact, grad = grad @ x.T, _rounded(grad, _VECTOR)
    errors = torch.stack([(grad @ _rounded(x, format).T - exact).norm(dim=0) for format in (_TILE, _VECTOR)])
    sizes = exact.norm(dim=0)
    return (errors / sizes)[:, sizes != 0]
