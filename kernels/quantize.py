"""The passes over activations and gradients. Each reads its input once and writes all the copies asked for.

`row_dots` is FP32 [blocks, rows] throughout: one partial dot product a row and block of columns.
Warps, register caps and prefetch distances are the best measured on an H100. Any others give the same results.
"""

import triton
import triton.language as tl
from torch import Tensor

from .activation import Activation, gate_factor, up_factor
from .layout import Copies, Operand, Schedule, count_blocks
from .tile import Place, as_targets, load_per_row, load_tile, locate, prefetch_tile, within, write_copies

_kernel = triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["probs", "row_dots"])


@triton.jit
def _store_row_dots(row_dots: tl.tensor, products: tl.tensor, place: Place, rows: tl.tensor) -> None:
    target = row_dots + place.block.to(tl.int64) * rows + place.first_row + place.rows[:, None]
    tl.store(target, tl.sum(products, 1, keep_dims=True), place.rows[:, None] < place.count)


@_kernel
def _quantize(
    x: tl.tensor,
    tiles: tl.tensor,
    targets: tl.tuple,
    probs: tl.tensor,
    bias: tl.tensor,
    row_dots: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    place = locate(tl.program_id(0), tl.num_programs(0), tiles, WIDTH, WARPS)
    if place.count > 0:
        values = load_tile(x, place, 0, WIDTH, 1)
        prefetch_tile(x, place, rows, 0, WIDTH, 1, 160)
        if row_dots is not None:
            cols = place.cols[None, :]
            own_bias = tl.load(bias + place.expert * WIDTH + cols, within(cols, WIDTH), other=0.0)
            _store_row_dots(row_dots, values * own_bias.to(tl.float32), place, rows)
        if probs is None:
            write_copies(values, targets, place, 0, WIDTH, 1, WARPS)
        else:
            write_copies(values, targets, place, 0, WIDTH, 1, WARPS, load_per_row(probs + place.first_row, place))


def quantize(
    x: Tensor,
    schedule: Schedule,
    out: Copies,
    probs: Tensor | None = None,
    bias: Tensor | None = None,
    row_dots: Tensor | None = None,
) -> None:
    """Write copies of `x`. `probs` weight the column sums; `row_dots` gets each row times its expert's `bias`."""
    rows, width = x.shape
    grid = (schedule.capacity * count_blocks(width),)
    _quantize[grid](x, schedule.tiles, as_targets(out), probs, bias, row_dots, rows, width, WARPS=4, num_warps=4)


@_kernel
def _requantize(
    codes: tl.tensor,
    scales: tl.tensor,
    tiles: tl.tensor,
    targets: tl.tuple,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    place = locate(tl.program_id(0), tl.num_programs(0), tiles, WIDTH, WARPS)
    if place.count > 0:
        row_scales = load_per_row(scales + (place.block * place.tiles + place.tile) * 128, place)
        values = load_tile(codes, place, 0, WIDTH, 1)
        prefetch_tile(codes, place, rows, 0, WIDTH, 1, 300)
        write_copies(values * row_scales, targets, place, 0, WIDTH, 1, WARPS)


def requantize(x: Operand, schedule: Schedule, out: Copies) -> None:
    """Write copies of a matrix that is held row-wise, with one scale a vector."""
    rows, width = x.codes.shape
    grid = (schedule.capacity * count_blocks(width),)
    _requantize[grid](x.codes, x.scales, schedule.tiles, as_targets(out), rows, width, WARPS=4, num_warps=4)


@triton.jit
def _times_probs(values: tl.tensor, probs: tl.tensor, place: Place) -> tl.tensor:
    if probs is not None:
        values *= load_per_row(probs + place.first_row, place)
    return values


@_kernel
def _activate(
    h: tl.tensor,
    probs: tl.tensor,
    tiles: tl.tensor,
    targets: tl.tuple,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    place = locate(tl.program_id(0), tl.num_programs(0), tiles, WIDTH, WARPS)
    if place.count > 0:
        values = gate_factor(load_tile(h, place, 0, WIDTH, PARTS), ACTIVATION)[0]
        if PARTS == 2:
            values *= up_factor(load_tile(h, place, 1, WIDTH, PARTS), ACTIVATION)[0]
        write_copies(_times_probs(values, probs, place), targets, place, 0, WIDTH, 1, WARPS)


def activate(h: Tensor, probs: Tensor | None, activation: Activation, schedule: Schedule, out: Copies) -> None:
    """Write copies of `activation(h) * probs`."""
    parts = activation.parts
    width = h.shape[1] // parts
    grid = (schedule.capacity * count_blocks(width),)
    _activate[grid](
        h, probs, schedule.tiles, as_targets(out), activation, width, parts, WARPS=16, num_warps=16, maxnreg=64
    )


@_kernel
def _activate_backward(
    grad: tl.tensor,
    h: tl.tensor,
    probs: tl.tensor,
    tiles: tl.tensor,
    h_targets: tl.tuple,
    output_targets: tl.tuple,
    row_dots: tl.tensor,
    rows: tl.tensor,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    """Neighbouring programs share a tile's inputs through L2: one for each part of h's gradient, one for the output.

    One program for all would hold three tiles in registers, and be alone on its multiprocessor.
    """
    place = locate(tl.program_id(0) // (PARTS + 1), tl.num_programs(0) // (PARTS + 1), tiles, WIDTH, WARPS)
    for JOB in tl.static_range(PARTS + 1):
        if (tl.program_id(0) % (PARTS + 1) == JOB) & (place.count > 0):
            incoming = load_tile(grad, place, 0, WIDTH, 1)
            gate, gate_slope = gate_factor(load_tile(h, place, 0, WIDTH, PARTS), ACTIVATION)
            up, up_slope = 1.0, 0.0
            if PARTS == 2:
                up, up_slope = up_factor(load_tile(h, place, 1, WIDTH, PARTS), ACTIVATION)
            if JOB < PARTS:
                prefetch_tile(h, place, rows, JOB, WIDTH, PARTS, 50)
                slope = gate_slope * up if JOB == 0 else gate * up_slope
                write_copies(_times_probs(incoming, probs, place) * slope, h_targets, place, JOB, WIDTH, PARTS, WARPS)
            else:
                prefetch_tile(grad, place, rows, 0, WIDTH, 1, 50)
                if row_dots is not None:
                    _store_row_dots(row_dots, incoming * (gate * up), place, rows)
                write_copies(_times_probs(gate * up, probs, place), output_targets, place, 0, WIDTH, 1, WARPS)


def activate_backward(
    grad: Tensor,
    h: Tensor,
    probs: Tensor | None,
    activation: Activation,
    schedule: Schedule,
    grad_h: Copies,
    output: Copies,
    row_dots: Tensor | None,
) -> None:
    """Given the gradient of `activation(h) * probs`, write copies of h's gradient and of that output itself.

    `row_dots` gets the gradient of `probs`.
    """
    (rows, width), parts = grad.shape, activation.parts
    grid = (schedule.capacity * count_blocks(width) * (parts + 1),)
    outputs = as_targets(grad_h), as_targets(output), row_dots
    _activate_backward[grid](
        grad, h, probs, schedule.tiles, *outputs, rows, activation, width, parts, WARPS=8, num_warps=8, maxnreg=128
    )
