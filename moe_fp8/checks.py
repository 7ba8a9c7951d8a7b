"""Check what callers pass, so that a mistake is an error that names it and never a stray memory access."""

import functools
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from .kernels.members import PerExpert

Counts = Tensor | Sequence[int]

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
WIDTH_MULTIPLE = 16  # TMA needs rows of FP8 to start on 16 bytes.


def check_width(name: str, width: float) -> None:
    if width <= 0 or width % WIDTH_MULTIPLE:
        raise ValueError(f"{name} must be a positive multiple of {WIDTH_MULTIPLE}, not {width:g}.")


def check_dtype(name: str, dtype: torch.dtype) -> None:
    if dtype not in FLOATS:
        raise TypeError(f"{name} must be bfloat16, float16 or float32, not {dtype}.")


def check_plain(name: str, tensor: Tensor) -> None:
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise TypeError(f"{name} is a {type(tensor).__name__}, but the kernels read plain local tensors.")


def check_floats(name: str, tensor: Tensor) -> None:
    check_dtype(name, tensor.dtype)
    check_plain(name, tensor)


def check_integers(name: str, tensor: Tensor) -> None:
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        raise TypeError(f"{name} must hold integers, not {tensor.dtype}.")


def check_matrix(name: str, matrix: Tensor) -> None:
    if matrix.ndim != 2:
        raise ValueError(f"{name} must be [rows, columns], not {list(matrix.shape)}.")
    check_floats(name, matrix)


def check_sizes(name: str, sizes: Counts, members: int | None = None, host: bool = False) -> Tensor:
    """Return the sizes as a tensor, left where they are unless `host` is set."""
    if not isinstance(sizes, Tensor):
        sizes = torch.tensor(sizes, device="cpu")
    if sizes.ndim != 1 or not sizes.numel() or members not in (None, sizes.numel()):
        wanted = "a member" if members is None else f"for each of the {members} {'members' if host else 'experts'}"
        raise ValueError(f"{name} must hold one count {wanted}, but has shape {list(sizes.shape)}.")
    check_integers(name, sizes)
    sizes = sizes.cpu() if host else sizes
    if sizes.is_cpu and (least := min(values := sizes.tolist())) < 0:
        raise ValueError(f"{name} holds a negative count, {least}, at index {values.index(least)}.")
    return sizes.contiguous()


def check_counts(name: str, counts: Counts, rows: int, device: torch.device, experts: int | None = None) -> Tensor:
    """Return the counts as a tensor, left where they are. A kernel checks the values of those on the GPU."""
    counts = check_sizes(name, counts, experts)
    if counts.is_cpu:
        if (total := sum(counts.tolist())) != rows:
            raise ValueError(f"{name} adds up to {total}, but there are {rows} rows.")
    elif counts.device != device:
        raise ValueError(f"{name} is on {counts.device}, but the rows are on {device}.")
    return counts


def check_factors(name: str, factors: Tensor | None, shape: torch.Size, device: torch.device) -> Tensor | None:
    if factors is None:
        return None
    if factors.shape != shape or factors.device != device or not factors.is_floating_point():
        raise ValueError(
            f"{name} must be {' x '.join(map(str, shape))} floats on {device}, "
            f"not {factors.dtype} {list(factors.shape)} on {factors.device}."
        )
    return factors.contiguous()


@functools.lru_cache(maxsize=1024)
def _check_alike(name: str, members: tuple[weakref.ref[Any], ...], *fingerprint: Hashable) -> None:
    """Tensors that have kept their addresses are not looked at again."""
    tensors: list[Any] = [member() for member in members]
    if len(kinds := {(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors}) > 1:
        raise ValueError(f"Every expert's {name} must have the same shape, dtype and device, but they have {kinds}.")
    for tensor in tensors:
        check_plain(name, tensor)


def check_per_expert(
    name: str, tensors: PerExpert, ndim: int, device: torch.device, floats: bool = True
) -> tuple[tuple[int, ...], bool]:
    """Return the shape that the tensors have, or would have if they were stacked, and whether they are contiguous."""
    if not isinstance(tensors, Tensor) and not tensors:
        raise ValueError(f"{name} holds no experts.")
    first = tensors if isinstance(tensors, Tensor) else tensors[0]
    shape = tuple(first.shape) if first is tensors else (len(tensors), *first.shape)
    if len(shape) != ndim or not shape[0]:
        raise ValueError(f"{name} must have {ndim} dimensions, the first for the experts, but is {list(shape)}.")
    if floats:
        check_floats(name, first)
    if first.device != device:
        raise ValueError(f"{name} is on {first.device}, but x is on {device}.")
    if first is tensors:
        return shape, first.is_contiguous()
    _check_alike(name, tuple(map(weakref.ref, tensors)), shape, first.dtype, tuple(map(Tensor.data_ptr, tensors)))
    return shape, all(map(Tensor.is_contiguous, tensors))
