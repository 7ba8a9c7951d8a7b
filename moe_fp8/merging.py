"""Compute one weight gradient for several micro-batches, so that its sink is read and written once."""

import contextlib
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from types import ModuleType

import torch
from torch import Tensor

from .eager import capturing
from .kernels.layout import MOST_FACTORS, Factors
from .kernels.members import PerExpert
from .linear import Linear

Extent = tuple[int, int]  # The addresses between which a sink lies.


def _size(factors: Factors) -> int:
    return sum(buffer.nbytes for operand in factors[:2] for buffer in operand[:2] if buffer is not None)


@dataclass
class _Held:
    gemm: ModuleType
    sink: PerExpert
    add: bool
    kind: Hashable  # What calls must share to be merged.
    stream: torch.cuda.Stream | None  # Only that one may read and free the operands without further care.
    calls: list[Factors] = field(default_factory=list)


class Merger:
    """Holds weight gradients' operands back, up to `max_bytes` of them."""

    def __init__(self, max_bytes: float) -> None:
        self.max_bytes, self.held_bytes = max_bytes, 0
        self._held: dict[Extent, _Held] = {}

    def take(self, linear: Linear, factors: Factors, sink: PerExpert, add: bool) -> None:
        codes, gemm = factors.grad.codes, linear.backend.gemm
        stream = torch.cuda.current_stream(codes.device) if codes.is_cuda else None
        kind = gemm, factors.grad.format, linear.shape, stream
        if (held := self._held.get(key := _extent(sink))) and (not add or held.kind != kind):
            # What is held for a sink that has since been zeroed goes in first, to be overwritten.
            self._write(key)
        held = self._held.setdefault(key, _Held(gemm, sink, add, kind, stream))
        held.calls.append(factors)
        self.held_bytes += _size(factors)
        if factors.grad.format is None or len(held.calls) == MOST_FACTORS or self.held_bytes > self.max_bytes:
            self._write(key)

    def flush(self, within: Tensor | None = None) -> None:
        """Complete all sinks, or those that lie at least partly `within` a contiguous buffer."""
        start, end = (0, math.inf) if within is None else _extent(within)
        for low, high in list(self._held):
            if low < end and start < high:
                self._write((low, high))

    def _write(self, key: Extent) -> None:
        held = self._held.pop(key)
        self.held_bytes -= sum(map(_size, held.calls))
        if held.stream is None or held.stream == torch.cuda.current_stream():
            held.gemm.weight_gradient(held.calls, held.sink, held.add)
            return
        with torch.cuda.stream(held.stream):
            held.gemm.weight_gradient(held.calls, held.sink, held.add)
        torch.cuda.current_stream(held.stream.device).wait_stream(held.stream)


def _extent(sink: PerExpert) -> Extent:
    members = [sink] if isinstance(sink, Tensor) else sink
    pointers = list(map(Tensor.data_ptr, members))
    return min(pointers), max(pointers) + members[0].nbytes


def check_budget(name: str, gib: object) -> None:
    if isinstance(gib, bool) or not isinstance(gib, int | float) or not gib >= 0:
        raise ValueError(f"{name} must be a number of GiB from 0 up, not {gib!r}.")


active: Merger | None = None  # Backward runs on other threads, so this is one for the process.


@contextlib.contextmanager
def merge_weight_gradients(max_gib: float) -> Iterator[Merger]:
    """Let up to four backward passes share each weight gradient's product, holding back `max_gib` of FP8 operands.

    The weights' sinks are complete only after the block, or after `flush()`. Do not read or write them before.
    """
    global active
    check_budget("max_gib", max_gib)
    if active is not None:
        raise RuntimeError("merge_weight_gradients cannot be nested.")
    merger = active = Merger(max_gib * 2**30)
    try:
        yield merger
    finally:
        active = None
        merger.flush()


def write_or_hold(linear: Linear, factors: Factors, sink: PerExpert, add: bool) -> None:
    if active is None or capturing(factors.x.codes):
        linear.backend.gemm.weight_gradient([factors], sink, add)
    else:
        active.take(linear, factors, sink, add)
