"""The passes over activations and gradients. Each reads its input once and writes all the copies asked for.

`row_dots` is FP32 [blocks, rows] throughout: one partial dot product a row and block of columns.
"""

import triton
import triton.language as tl
from torch import Tensor

from .activation import Activation, gate_factor, up_factor
from .layout import Copies, Operand, Schedule, count_blocks
from .tile import Place, as_targets, load_per_row, load_tile, locate, within, write_copies

TUNE = dict(q=4, t=4, a=8, b=8, split=1, maxnreg=None)
_jit = triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["probs", "row_dots"])


@triton.jit
def _store_row_dots(row_dots: tl.tensor, products: tl.tensor, place: Place, rows: tl.tensor) -> None:
    target = row_dots + place.block.to(tl.int64) * rows + place.first_row + place.rows[:, None]
    tl.store(target, tl.sum(products, 1, keep_dims=True), place.rows[:, None] < place.count)


@_jit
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
    place = locate(tiles, WIDTH, WARPS)
    if place.count > 0:
        values = load_tile(x, place, 0, WIDTH, 1)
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
    warps = TUNE["q"]
    grid = (schedule.capacity * count_blocks(width),)
    _quantize[grid](x, schedule.tiles, as_targets(out), probs, bias, row_dots, rows, width, warps, num_warps=warps, maxnreg=TUNE["maxnreg"])


@triton.jit
def _requantize(
    codes: tl.tensor, scales: tl.tensor, tiles: tl.tensor, targets: tl.tuple, WIDTH: tl.constexpr, WARPS: tl.constexpr
) -> None:
    place = locate(tiles, WIDTH, WARPS)
    if place.count > 0:
        row_scales = load_per_row(scales + (place.block * place.tiles + place.tile) * 128, place)
        write_copies(load_tile(codes, place, 0, WIDTH, 1) * row_scales, targets, place, 0, WIDTH, 1, WARPS)


def requantize(x: Operand, schedule: Schedule, out: Copies) -> None:
    """Write copies of a matrix that is held row-wise, with one scale a vector."""
    width = x.codes.shape[1]
    warps = TUNE["t"]
    grid = (schedule.capacity * count_blocks(width),)
    _requantize[grid](x.codes, x.scales, schedule.tiles, as_targets(out), width, warps, num_warps=warps, maxnreg=TUNE["maxnreg"])


@triton.jit
def _times_probs(values: tl.tensor, probs: tl.tensor, place: Place) -> tl.tensor:
    if probs is not None:
        values *= load_per_row(probs + place.first_row, place)
    return values


@_jit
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
    place = locate(tiles, WIDTH, WARPS)
    if place.count > 0:
        values = gate_factor(load_tile(h, place, 0, WIDTH, PARTS), ACTIVATION)[0]
        if PARTS == 2:
            values *= up_factor(load_tile(h, place, 1, WIDTH, PARTS), ACTIVATION)[0]
        write_copies(_times_probs(values, probs, place), targets, place, 0, WIDTH, 1, WARPS)


def activate(h: Tensor, probs: Tensor | None, activation: Activation, schedule: Schedule, out: Copies) -> None:
    """Write copies of `activation(h) * probs`."""
    parts = activation.parts
    width = h.shape[1] // parts
    warps = TUNE["a"]
    grid = (schedule.capacity * count_blocks(width),)
    _activate[grid](h, probs, schedule.tiles, as_targets(out), activation, width, parts, warps, num_warps=warps, maxnreg=TUNE["maxnreg"])


@triton.jit
def _backward_job(grad, h, probs, place, h_targets, output_targets, row_dots, rows, ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, PARTS: tl.constexpr, WARPS: tl.constexpr, OUTPUT: tl.constexpr, GATE: tl.constexpr, UP: tl.constexpr):
    incoming = load_tile(grad, place, 0, WIDTH, 1)
    gate, gate_slope = gate_factor(load_tile(h, place, 0, WIDTH, PARTS), ACTIVATION)
    output = gate
    if PARTS == 2:
        up, up_slope = up_factor(load_tile(h, place, 1, WIDTH, PARTS), ACTIVATION)
        output, gate_slope = gate * up, gate_slope * up
    scaled = _times_probs(incoming, probs, place)
    if OUTPUT:
        if row_dots is not None:
            _store_row_dots(row_dots, incoming * output, place, rows)
        write_copies(_times_probs(output, probs, place), output_targets, place, 0, WIDTH, 1, WARPS)
    if GATE:
        write_copies(scaled * gate_slope, h_targets, place, 0, WIDTH, PARTS, WARPS)
    if UP and PARTS == 2:
        write_copies(scaled * gate * up_slope, h_targets, place, 1, WIDTH, PARTS, WARPS)


@_jit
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
    SPLIT: tl.constexpr,
) -> None:
    place = locate(tiles, WIDTH, WARPS, SPLIT)
    if place.count > 0:
        job = tl.program_id(0) % SPLIT
        if SPLIT == 1:
            _backward_job(grad, h, probs, place, h_targets, output_targets, row_dots, rows, ACTIVATION, WIDTH, PARTS, WARPS, True, True, True)
        elif job == 0:
            _backward_job(grad, h, probs, place, h_targets, output_targets, row_dots, rows, ACTIVATION, WIDTH, PARTS, WARPS, False, True, False)
        elif job == 1:
            _backward_job(grad, h, probs, place, h_targets, output_targets, row_dots, rows, ACTIVATION, WIDTH, PARTS, WARPS, True, False, SPLIT == 2)
        elif SPLIT == 3:
            _backward_job(grad, h, probs, place, h_targets, output_targets, row_dots, rows, ACTIVATION, WIDTH, PARTS, WARPS, False, False, True)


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
    rows, width = grad.shape
    warps, split = TUNE["b"], TUNE["split"]
    grid = (schedule.capacity * count_blocks(width) * split,)
    targets = as_targets(grad_h), as_targets(output)
    _activate_backward[grid](
        grad, h, probs, schedule.tiles, *targets, row_dots, rows, activation, width, activation.parts, warps, split, num_warps=warps, maxnreg=TUNE["maxnreg"]
    )
