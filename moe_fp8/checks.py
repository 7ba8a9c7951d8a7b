"""Check what callers pass, so that a mistake is an error that names it and never a stray memory access."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .kernels.members import PerExpert

Counts = Tensor | Sequence[int]

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
WIDTH_MULTIPLE = 16  # TMA needs rows of FP8 to start on 16 bytes.


def check_width(name: str, width: float) -> None:
    if width <= 0 or width % WIDTH_MULTIPLE:
        raise ValueError(f"{name} must be a positive multiple of {WIDTH_MULTIPLE}, not {width:g}.")


def check_matrix(name: str, matrix: Tensor) -> None:
    if matrix.ndim != 2:
        raise ValueError(f"{name} must be [rows, columns], not {list(matrix.shape)}.")
    if matrix.dtype not in FLOATS:
        raise TypeError(f"{name} must be bfloat16, float16 or float32, not {matrix.dtype}.")


def check_counts(name: str, counts: Counts, rows: int, device: torch.device, experts: int | None = None) -> Tensor:
    """Return the counts as a tensor, left where they are. A kernel checks the values of those on the GPU."""
    if not isinstance(counts, Tensor):
        counts = torch.tensor(counts, device="cpu")
    if counts.ndim != 1 or not counts.numel() or experts not in (None, counts.numel()):
        wanted = "one count a member" if experts is None else f"one count for each of the {experts} experts"
        raise ValueError(f"{name} must hold {wanted}, but has shape {list(counts.shape)}.")
    if counts.is_floating_point() or counts.is_complex() or counts.dtype == torch.bool:
        raise TypeError(f"{name} must hold integers, not {counts.dtype}.")
    if counts.is_cpu:
        values = counts.tolist()
        if min(values) < 0:
            raise ValueError(f"{name} holds a negative count, {min(values)}, at index {values.index(min(values))}.")
        if sum(values) != rows:
            raise ValueError(f"{name} adds up to {sum(values)}, but there are {rows} rows.")
    elif counts.device != device:
        raise ValueError(f"{name} is on {counts.device}, but the rows are on {device}.")
    return counts.contiguous()


def check_per_expert(name: str, tensors: PerExpert, ndim: int, device: torch.device) -> tuple[int, ...]:
    """Return the shape that the tensors have, or would have if they were stacked."""
    members = [tensors] if isinstance(tensors, Tensor) else tensors
    if not members:
        raise ValueError(f"{name} holds no experts.")
    kinds = {(member.shape, member.dtype, member.device) for member in members}
    if len(kinds) > 1:
        raise ValueError(f"Every expert's {name} must have the same shape, dtype and device, but they have {kinds}.")
    first = members[0]
    shape = tuple(first.shape) if first is tensors else (len(members), *first.shape)
    if len(shape) != ndim or not shape[0]:
        raise ValueError(f"{name} must have {ndim} dimensions, the first for the experts, but is {list(shape)}.")
    if first.dtype not in FLOATS:
        raise TypeError(f"{name} must be bfloat16, float16 or float32, not {first.dtype}.")
    if first.device != device:
        raise ValueError(f"{name} is on {first.device}, but x is on {device}.")
    if type(first).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise TypeError(f"{name} is a {type(first).__name__}, but the kernels read plain local tensors.")
    return shape
