"""The FP8 grouped GEMM in plain Triton, for every recipe and FP8 GPU."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .dispatch import run
from .groups import Schedule, count_blocks
from .layout import Factors, Operand, Weights, addressable
from .members import PerExpert, address, member
from .places import within

_LAUNCH = {"num_warps": 8, "num_stages": 3}


@triton.jit
def _slab_scales(
    scales: tl.tensor,
    expert: tl.tensor,
    slab: tl.tensor,
    block: tl.tensor,
    COLS: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    """The scales of 128 columns of a column-wise operand's slab: one, a vector, or for E8M0 several a column."""
    cols = block * 128 + tl.arange(0, 128)
    real = within(cols, COLS, COLS % 128 == 0)
    if FORMAT.per_tensor:
        return tl.load(scales + expert)
    elif FORMAT.per_tile:
        return tl.load(scales + slab * ((COLS + 127) // 128) + block)
    elif FORMAT.rule == "e8m0":
        return tl.load(scales + (slab * COLS + cols[:, None]) * 4 + tl.arange(0, 4)[None, :], real[:, None], other=0)
    else:
        return tl.load(scales + (expert if FORMAT.per_row else slab) * COLS + cols, real, other=0.0)


@triton.jit
def dot_scaled(a: tl.tensor, a_scales: tl.tensor, b: tl.tensor, b_scales: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Native on Blackwell. For earlier GPUs, Triton scales the codes and multiplies them in BF16."""
    return tl.dot_scaled(a, a_scales, "e4m3", b, b_scales, "e4m3", total)


@triton.jit
def _step(total: tl.tensor, a: tl.tensor, a_scales: tl.tensor, b: tl.tensor, b_scales: tl.tensor) -> tl.tensor:
    """Add the product of [128, k] and [k, 128] codes, promoted to FP32."""
    if a_scales.dtype == tl.uint8:
        return dot_scaled(a, a_scales, b, b_scales, total)
    else:
        if len(b_scales.shape) == 0:
            a_scales *= b_scales
        return total + tl.dot(a, b) * (a_scales[:, None] if len(a_scales.shape) == 1 else a_scales)


@triton.jit(do_not_specialize_on_alignment=["probs"])
def _product(
    a: tl.tensor,
    a_scales: tl.tensor,
    b: tl.tensor,
    b_scales: tl.tensor,
    bias: tl.tensor,
    probs: tl.tensor,
    out: tl.tensor,
    tiles: tl.tensor,
    A: tl.constexpr,
    B: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    N_PARTS: tl.constexpr,
    K_PARTS: tl.constexpr,
) -> None:
    """`A` and `B` are the operands' formats. `N` and `K` are the widths of one part."""
    N_BLOCKS: tl.constexpr = (N + 127) // 128
    K_BLOCKS: tl.constexpr = (K + 127) // 128
    SLAB_ROWS: tl.constexpr = N_PARTS * N_BLOCKS * 128
    tile, n = tl.program_id(0) // (N_PARTS * N_BLOCKS), tl.program_id(0) % (N_PARTS * N_BLOCKS)
    capacity = tl.num_programs(0) // (N_PARTS * N_BLOCKS)
    count = tl.load(tiles + 3 * tile + 2)
    if count > 0:
        expert = tl.load(tiles + 3 * tile).to(tl.int64)
        lanes = tl.arange(0, 128)
        first_row = tl.load(tiles + 3 * tile + 1).to(tl.int64)
        rows, live = (first_row + lanes)[:, None], (lanes < count)[:, None]
        total = tl.zeros((128, 128), tl.float32)
        for k in range(K_PARTS * K_BLOCKS):
            if A.per_tensor:
                row_scales = tl.load(a_scales + expert)
            elif A.per_row:
                row_scales = tl.load(a_scales + first_row + lanes, lanes < count, other=0.0)
            elif A.rule == "e8m0":
                runs = (k % K_BLOCKS * 4 + tl.arange(0, 4))[None, :]
                at = (rows * K_PARTS + k // K_BLOCKS) * ((K + 31) // 32) + runs
                row_scales = tl.load(a_scales + at, live & within(runs, (K + 31) // 32, K % 128 == 0), other=0)
            else:
                row_scales = tl.load(a_scales + (k * capacity + tile).to(tl.int64) * 128 + lanes)
            depth, slab = (k % K_BLOCKS * 128 + lanes)[None, :], expert * (K_PARTS * K_BLOCKS) + k
            inside = live & within(depth, K, K % 128 == 0)
            total = _step(
                total,
                tl.load(a + rows * (K_PARTS * K) + k // K_BLOCKS * K + depth, inside, other=0.0),
                row_scales,
                tl.load(b + (slab * SLAB_ROWS + n * 128) * 128 + lanes[None, :] * 128 + lanes[:, None]),
                _slab_scales(b_scales, expert, slab, n, SLAB_ROWS, B),
            )
        if B.per_row:  # `_step` leaves these out.
            total *= _slab_scales(b_scales, expert, 0, n, SLAB_ROWS, B)[None, :]
        cols = (n % N_BLOCKS * 128 + lanes)[None, :]
        real, cols = within(cols, N, N % 128 == 0), n // N_BLOCKS * N + cols
        if bias is not None:
            shift = tl.load(bias + expert * (N_PARTS * N) + cols, real).to(tl.float32)
            total += shift if probs is None else shift * tl.load(probs + rows, live).to(tl.float32)
        tl.store(out + rows * (N_PARTS * N) + cols, total, live & real)


def _buffers(operand: Operand | Weights) -> tuple[Tensor, Tensor | None]:
    return operand.codes, addressable(operand.scales)


def product(
    a: Operand, weights: Weights, schedule: Schedule, dtype: torch.dtype, bias: Tensor | None, probs: Tensor | None
) -> Tensor:
    """Return `a x weightsᵀ + bias * probs`, each row with its own expert's weights and bias."""
    (rows, k), (_, _, format, n, n_parts, k_parts) = a.codes.shape, weights
    out = a.codes.new_empty((rows, n), dtype=dtype)
    constants = a.format, format, n // n_parts, k // k_parts, n_parts, k_parts
    arguments = *_buffers(a), *_buffers(weights), bias, probs, out, schedule.tiles, *constants
    run(_product, out.device, (schedule.capacity * count_blocks(n, n_parts), 1), arguments, **_LAUNCH)
    return out


@triton.jit
def _weight_gradient(
    a: tl.tuple,
    a_scales: tl.tuple,
    b: tl.tuple,
    b_scales: tl.tuple,
    starts: tl.tuple,
    out: tl.tuple,
    A: tl.constexpr,
    B: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    M_BLOCKS: tl.constexpr = (M + 127) // 128
    N_BLOCKS: tl.constexpr = (N + 127) // 128
    index = tl.program_id(0)
    expert, m, n = index // (M_BLOCKS * N_BLOCKS), index // N_BLOCKS % M_BLOCKS, index % N_BLOCKS
    lanes = tl.arange(0, 128)
    rows, cols = m * 128 + lanes, n * 128 + lanes
    real_rows, real_cols = within(rows, M, M % 128 == 0), within(cols, N, N % 128 == 0)
    total = tl.zeros((128, 128), tl.float32)
    for CALL in tl.static_range(len(starts)):
        for tile in range(tl.load(starts[CALL] + 2 * expert), tl.load(starts[CALL] + 2 * expert + 2)):
            slab = tl.cast(tile, tl.int64)
            total = _step(
                total,
                tl.load(a[CALL] + (slab * M + rows[:, None]) * 128 + lanes[None, :], real_rows[:, None], other=0.0),
                _slab_scales(a_scales[CALL], expert, slab, m, M, A),
                tl.load(b[CALL] + (slab * N + cols[None, :]) * 128 + lanes[:, None], real_cols[None, :], other=0.0),
                _slab_scales(b_scales[CALL], expert, slab, n, N, B),
            )
    target = member(out, expert) + rows[:, None].to(tl.int64) * N + cols[None, :]
    inside = real_rows[:, None] & real_cols[None, :]
    if ADD:
        total += tl.load(target, inside).to(tl.float32)
    tl.store(target, total, inside)


def weight_gradient(factors: Sequence[Factors], out: PerExpert, add: bool) -> None:
    """Write or add the sum of each call's `gradᵀ x x`, for each expert."""
    grad, x, schedule = factors[0]
    m, n = grad.codes.shape[1], x.codes.shape[1]
    buffers = zip(*((*_buffers(call.grad), *_buffers(call.x), call.schedule.starts) for call in factors), strict=True)
    grid = schedule.experts * count_blocks(m) * count_blocks(n), 1
    run(_weight_gradient, x.codes.device, grid, (*buffers, address(out), grad.format, x.format, m, n, add), **_LAUNCH)
