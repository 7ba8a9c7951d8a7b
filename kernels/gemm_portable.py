"""The block-scaled grouped GEMM in plain Triton, for FP8 GPUs other than Hopper."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .layout import Operand, Schedule, Weights, count_blocks
from .members import PerExpert, address, member
from .tile import within

_LAUNCH = {"num_warps": 8, "num_stages": 3}


@triton.jit
def _step(total: tl.tensor, a: tl.tensor, a_scales: tl.tensor, b: tl.tensor, b_scale: tl.tensor) -> tl.tensor:
    """Add the product of [128, k] and [k, 128] codes, promoted to FP32."""
    return total + tl.dot(a, b) * (a_scales * b_scale)[:, None]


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
    N: tl.constexpr,
    K: tl.constexpr,
    N_PARTS: tl.constexpr,
    K_PARTS: tl.constexpr,
) -> None:
    """`N` and `K` are the widths of one part."""
    N_BLOCKS: tl.constexpr = (N + 127) // 128
    K_BLOCKS: tl.constexpr = (K + 127) // 128
    tile, n = tl.program_id(0) // (N_PARTS * N_BLOCKS), tl.program_id(0) % (N_PARTS * N_BLOCKS)
    capacity = tl.num_programs(0) // (N_PARTS * N_BLOCKS)
    count = tl.load(tiles + 3 * tile + 2)
    if count > 0:
        expert = tl.load(tiles + 3 * tile).to(tl.int64)
        lanes = tl.arange(0, 128)
        rows = (tl.load(tiles + 3 * tile + 1).to(tl.int64) + lanes)[:, None]
        live = (lanes < count)[:, None]
        total = tl.zeros((128, 128), tl.float32)
        for k in range(K_PARTS * K_BLOCKS):
            depth = (k % K_BLOCKS * 128 + lanes)[None, :]
            block = (expert * (K_PARTS * K_BLOCKS) + k) * (N_PARTS * N_BLOCKS) + n
            total = _step(
                total,
                tl.load(a + rows * (K_PARTS * K) + k // K_BLOCKS * K + depth, live & within(depth, K), other=0.0),
                tl.load(a_scales + (k * capacity + tile).to(tl.int64) * 128 + lanes),
                tl.load(b + block * (128 * 128) + lanes[None, :] * 128 + lanes[:, None]),
                tl.load(b_scales + block),
            )
        cols = (n % N_BLOCKS * 128 + lanes)[None, :]
        real, cols = within(cols, N), n // N_BLOCKS * N + cols
        if bias is not None:
            shift = tl.load(bias + expert * (N_PARTS * N) + cols, real).to(tl.float32)
            total += shift if probs is None else shift * tl.load(probs + rows, live).to(tl.float32)
        tl.store(out + rows * (N_PARTS * N) + cols, total, live & real)


def product(
    a: Operand, weights: Weights, schedule: Schedule, dtype: torch.dtype, bias: Tensor | None, probs: Tensor | None
) -> Tensor:
    """Return `a x weightsᵀ + bias * probs`, each row with its own expert's weights and bias."""
    (rows, k), (codes, scales, n, n_parts, k_parts) = a.codes.shape, weights
    out = a.codes.new_empty((rows, n), dtype=dtype)
    shape = (n // n_parts, k // k_parts, n_parts, k_parts)
    grid = (schedule.capacity * count_blocks(n, n_parts),)
    _product[grid](a.codes, a.scales, codes, scales, bias, probs, out, schedule.tiles, *shape, **_LAUNCH)
    return out


@triton.jit
def _weight_gradient(
    a: tl.tensor,
    a_scales: tl.tensor,
    b: tl.tensor,
    b_scales: tl.tensor,
    out: tl.tuple,
    starts: tl.tensor,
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
    real_rows, real_cols = within(rows, M), within(cols, N)
    total = tl.zeros((128, 128), tl.float32)
    for tile in range(tl.load(starts + 2 * expert), tl.load(starts + 2 * expert + 2)):
        slab = tl.cast(tile, tl.int64)
        total = _step(
            total,
            tl.load(a + (slab * M + rows[:, None]) * 128 + lanes[None, :], real_rows[:, None], other=0.0),
            tl.load(a_scales + slab * M + rows, real_rows, other=0.0),
            tl.load(b + (slab * N + cols[None, :]) * 128 + lanes[:, None], real_cols[None, :], other=0.0),
            tl.load(b_scales + slab * N_BLOCKS + n),
        )
    target = member(out, expert) + rows[:, None].to(tl.int64) * N + cols[None, :]
    inside = real_rows[:, None] & real_cols[None, :]
    if ADD:
        total += tl.load(target, inside).to(tl.float32)
    tl.store(target, total, inside)


def weight_gradient(grad: Operand, x: Operand, schedule: Schedule, out: PerExpert, add: bool) -> None:
    """Write or add `gradᵀ x x` for each expert. Both are column-wise: `grad` scaled by vector, `x` by tile."""
    m, n = grad.codes.shape[1], x.codes.shape[1]
    grid = (schedule.experts * count_blocks(m) * count_blocks(n),)
    _weight_gradient[grid](*grad[:2], *x[:2], address(out), schedule.starts, m, n, add, **_LAUNCH)
