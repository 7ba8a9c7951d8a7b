"""Launch the Hopper GEMM: the constants it is compiled for, and its TMA descriptors."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from .dispatch import run
from .format import TILE, Format
from .gemm_hopper_kernel import gemm
from .groups import Schedule, count_blocks
from .layout import Operand, Weights
from .members import PerExpert, address

_CODES = gl.NVMMASharedLayout(128, 8, rank=2)
_SCALES = gl.NVMMASharedLayout(0, 32, rank=1)
_OUTPUTS = {size: gl.NVMMASharedLayout(128, 8 * size, rank=3) for size in (2, 4)}
_HALF_TILE = TILE // 2


@dataclass(frozen=True)
class Shape:
    """What a kernel is compiled for. `n` and `k` are the widths of one part."""

    format: Format  # The left operand's. It decides the right one's.
    n: int
    k: int = 0  # The weight gradient's depth comes from the schedule.
    m: int = 0  # So does the other products' height.
    n_parts: int = 1
    k_parts: int = 1
    add: bool = False
    stages: int = 4

    @property
    def block_scaled(self) -> bool:
        return self.format.span is not None

    @property
    def weight_gradient(self) -> bool:
        return self.m > 0

    @property
    def band(self) -> int:
        """Row tiles that are computed together. These are the best measured."""
        return 8 if self.weight_gradient else 16

    @property
    def interval(self) -> int:
        """Blocks between promotions, without block scales. The terms of a weight gradient more often share a sign."""
        return 8 if self.weight_gradient else 32

    @property
    def m_blocks(self) -> int:
        return count_blocks(self.m)

    @property
    def n_part_blocks(self) -> int:
        return count_blocks(self.n)

    @property
    def n_blocks(self) -> int:
        return self.n_parts * self.n_part_blocks

    @property
    def n_tiles(self) -> int:
        return (self.n_blocks + 1) // 2

    @property
    def k_part_blocks(self) -> int:
        return count_blocks(self.k)

    @property
    def k_blocks(self) -> int:
        return self.k_parts * self.k_part_blocks

    @property
    def slab_rows(self) -> int:
        return self.n if self.weight_gradient else self.n_blocks * TILE


class _Descriptor(TensorDescriptor):
    def __post_init__(self) -> None:
        """Triton's checks take longer than the launch, and the driver makes them again."""


@dataclass
class _Address:
    """All that a descriptor needs of a tensor."""

    pointer: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.pointer


def _row_window(out: Tensor, parts: int) -> TensorDescriptor:
    """A descriptor through which TMA stores any number of rows up to 64, though it clips only at a tensor's edge.

    Element [end * parts + part, i, col] is `col` of `part` in row `end - 64 + i`. So a box that starts at
    `i = 64 - count` writes the `count` rows before `end`, and the rest of it lies outside the middle dimension.
    """
    (rows, cols), size = out.shape, out.element_size()
    base = _Address(out.data_ptr() - _HALF_TILE * cols * size, out.dtype)
    shape, strides = [(rows + 1) * parts, _HALF_TILE, cols // parts], [cols // parts, cols, 1]
    return _Descriptor(base, shape, strides, [1, _HALF_TILE, TILE], _OUTPUTS[size])


def _matrix(codes: Tensor, box_rows: int) -> TensorDescriptor:
    cols = codes.shape[-1]
    return _Descriptor(codes, [codes.numel() // cols, cols], [cols, 1], [box_rows, TILE], _CODES)


@functools.cache
def _multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def _launch(a: Operand, b: Operand | Weights, epilogue: tuple[object, ...], schedule: Schedule, shape: Shape) -> None:
    assert a.scales is not None
    a_scales = _Descriptor(a.scales, [a.scales.numel()], [1], [TILE], _SCALES) if shape.block_scaled else a.scales
    operands, device = (_matrix(a.codes, TILE), _matrix(b.codes, 2 * TILE), a_scales, b.scales), a.codes.device
    arguments = *operands, *epilogue, *schedule, schedule.experts, schedule.capacity, shape
    run(gemm, device, (_multiprocessors(device), 1), arguments, num_warps=4, maxnreg=168)


def product(
    a: Operand, weights: Weights, schedule: Schedule, dtype: torch.dtype, bias: Tensor | None, probs: Tensor | None
) -> Tensor:
    """See `gemm_portable.product`."""
    (rows, k), (_, _, _, n, n_parts, k_parts) = a.codes.shape, weights
    out = a.codes.new_empty((rows, n), dtype=dtype)
    assert a.format is not None
    if rows:  # A descriptor cannot be empty.
        stages = 4 if dtype.itemsize == 2 else 3  # Staging FP32 outputs takes the room of one stage.
        shape = Shape(a.format, n // n_parts, k // k_parts, n_parts=n_parts, k_parts=k_parts, stages=stages)
        _launch(a, weights, (bias, probs, _row_window(out, n_parts)), schedule, shape)
    return out


def weight_gradient(grad: Operand, x: Operand, schedule: Schedule, out: PerExpert, add: bool) -> None:
    """See `gemm_portable.weight_gradient`."""
    assert grad.format is not None
    shape = Shape(grad.format, x.codes.shape[1], m=grad.codes.shape[1], add=add)
    _launch(grad, x, (None, None, address(out)), schedule, shape)
