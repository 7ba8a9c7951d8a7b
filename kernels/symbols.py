"""Stand-ins for sizes and tensors, which write down as Python source what a launcher does with them.

Each also holds its real value, so the launcher really runs. They have only the methods that a replay can repeat:
anything else fails when it is first recorded.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from .tape import Tape


def _arithmetic(function: Callable[[int, int], int], sign: str) -> tuple[Callable[..., Size], Callable[..., Size]]:
    def apply(tape: Tape, left: Size | int, right: Size | int) -> Size:
        unchanged = sign == "*" and type(left) is int and left == 1  # As in every `math.prod`.
        return Size(tape, function(real(left), real(right)), repr(right) if unchanged else f"({left} {sign} {right})")

    return lambda self, other: apply(self.tape, self, other), lambda self, other: apply(self.tape, other, self)


def _comparison(function: Callable[[int, int], bool], sign: str) -> Callable[..., bool]:
    def compare(self: Size, other: Size | int) -> bool:
        outcome = function(self.value, real(other))
        self.tape.conditions[f"{'' if outcome else 'not '}{self!r} {sign} {other!r}"] = None
        return outcome

    return compare


class Size:
    """An integer that may differ in a replay. Comparing it, or `int()`, limits replays to the same outcome."""

    def __init__(self, tape: Tape, value: int, source: str) -> None:
        self.tape, self.value, self.source = tape, value, source

    def __repr__(self) -> str:
        return self.source

    __add__, __radd__ = _arithmetic(operator.add, "+")
    __sub__, __rsub__ = _arithmetic(operator.sub, "-")
    __mul__, __rmul__ = _arithmetic(operator.mul, "*")
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv, "//")
    __eq__, __lt__, __gt__ = (
        _comparison(operator.eq, "=="),
        _comparison(operator.lt, "<"),
        _comparison(operator.gt, ">"),
    )

    def __neg__(self) -> Size:
        return 0 - self

    def __bool__(self) -> bool:
        return not self == 0  # noqa: SIM201

    def __int__(self) -> int:
        self.tape.conditions[f"{self!r} == {self.value}"] = None
        return self.value


class Buffer:
    """A contiguous tensor."""

    def __init__(self, tape: Tape, value: Tensor, source: str, pointer: str, shape: tuple[Any, ...]) -> None:
        self.tape, self.value, self.source, self.pointer, self.shape = tape, value, source, pointer, shape
        self.dtype, self.device, self.element_size = value.dtype, value.device, value.element_size

    def __repr__(self) -> str:
        return self.source

    def numel(self) -> Size | int:
        return math.prod(self.shape)

    def data_ptr(self) -> Size:
        return Size(self.tape, self.value.data_ptr(), self.pointer)

    def view(self, dtype: torch.dtype) -> Buffer:
        assert dtype.itemsize == self.dtype.itemsize
        return Buffer(self.tape, self.value.view(dtype), f"{self!r}.view({dtype})", self.pointer, self.shape)

    def cumsum_(self, dim: int) -> Buffer:
        self.value.cumsum_(dim)
        self.tape.steps.append(f"{self!r}.cumsum_({dim})")
        return self

    def _allocate(self, method: str, shape: Any, dtype: torch.dtype | None) -> Buffer:
        shape, dtype = tuple(shape) if isinstance(shape, tuple) else (shape,), dtype or self.dtype
        name = f"t{len(self.tape.steps)}"
        if method == "new_empty" and self.value.is_cuda:
            strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
            self.tape.steps.append(f"{name} = empty({shape}, {strides}, {dtype})")
        else:  # From an input, which the caller keeps alive in any case.
            self.tape.steps.append(f"{name} = i0.{method}({shape}, dtype={dtype})")
        value = getattr(self.value, method)(tuple(map(real, shape)), dtype=dtype)
        return Buffer(self.tape, value, name, f"{name}.data_ptr()", shape)

    def new_empty(self, shape: Any, dtype: torch.dtype | None = None) -> Buffer:
        return self._allocate("new_empty", shape, dtype)

    def new_zeros(self, shape: Any, dtype: torch.dtype | None = None) -> Buffer:
        return self._allocate("new_zeros", shape, dtype)


def real(value: Any) -> Any:
    return value.value if isinstance(value, Size | Buffer) else value
