"""PyTorch twins of the kernels in `passes`: their specification, their test oracle and the CPU path."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .activation import Activation
from .layout import FP8, TILE, Copies, Operand, Scaling, Schedule, Weights, count_blocks
from .members import PerExpert

_FP8_MAX = torch.finfo(FP8).max
_EXPONENT_BITS = 0x7F800000


def make_schedule(counts: Tensor, rows: int) -> Schedule:
    schedule = Schedule.allocate(len(counts), rows, counts.device)
    tiles: list[tuple[int, int, int]] = []
    starts, row = [], 0
    for expert, count in enumerate(counts.tolist()):
        starts.append((len(tiles), row))
        tiles += [(expert, row + done, min(TILE, count - done)) for done in range(0, count, TILE)]
        row += count
    starts.append((len(tiles), row))
    tiles += [(len(counts) - 1, row, 0)] * (schedule.capacity - len(tiles))
    schedule.tiles.copy_(torch.tensor(tiles))
    schedule.starts.copy_(torch.tensor(starts))
    return schedule


def zero_tail(out: Tensor, schedule: Schedule) -> None:
    out[int(schedule.starts[-1, 1]) :] = 0


def write_member(target: Tensor, values: Tensor, add: bool) -> None:
    """Add in FP32 and round once, whatever the target's dtype."""
    target.copy_(values + target if add else values)


def sum_tiles(column_sums: Tensor, schedule: Schedule, out: PerExpert, add: bool) -> None:
    for target, (first, end) in zip(out, schedule.spans()[0], strict=True):
        write_member(target, column_sums[first:end].sum(0), add)


def pad_blocks(matrix: Tensor, parts: int = 1) -> Tensor:
    """[..., cols] as [..., blocks, 128], each part padded with zeros."""
    by_part = matrix.unflatten(-1, (parts, -1))
    return F.pad(by_part, (0, -by_part.shape[-1] % TILE)).flatten(-2).unflatten(-1, (-1, TILE))


def unpad_blocks(blocks: Tensor, cols: int, parts: int = 1) -> Tensor:
    return blocks.flatten(-2).unflatten(-1, (parts, -1))[..., : cols // parts].flatten(-2)


def _scale(blocks: Tensor, dims: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Return FP32 blocks divided by their scales, and the scales. A block spans `dims`."""
    amax = blocks.abs().amax(dims, keepdim=True)
    # A Python number divided by a tensor is not correctly rounded.
    multiplier = (torch.full_like(amax, _FP8_MAX) / amax).clamp(max=torch.finfo(torch.float32).max)
    multiplier = (multiplier.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    multiplier = multiplier.where(amax != 0, 1.0).where(amax.isfinite(), torch.nan)
    return blocks * multiplier, multiplier.reciprocal()


def _write_copies(matrix: Tensor, schedule: Schedule, out: Copies, parts: int = 1, probs: Tensor | None = None) -> None:
    (rows, cols), capacity = matrix.shape, schedule.capacity
    slots, used = schedule.locate_rows(rows)[0], int(schedule.starts[-1, 1])

    def tiled(values: Tensor) -> Tensor:
        padded = values.new_zeros((capacity * TILE, cols), dtype=torch.float32)
        return padded.index_copy_(0, slots[:used], values[:used].float()).view(capacity, TILE, cols)

    if out.column_sums is not None:
        out.column_sums.copy_(tiled(matrix if probs is None else matrix.float() * probs.float()[:, None]).sum(1))
    if out.rowwise is not None and out.rowwise.scales is None:
        out.rowwise.codes.copy_(matrix)
        return
    blocks = pad_blocks(tiled(matrix), parts)  # [tile, row, block, column]
    if out.rowwise is not None:
        assert out.rowwise.scales is not None
        scaled, scales = _scale(blocks, (1, 3) if out.rowwise.scaling is Scaling.TILE else (3,))
        out.rowwise.codes[:used] = unpad_blocks(scaled, cols, parts).flatten(0, 1)[slots[:used]].to(FP8)
        out.rowwise.scales.copy_(scales.flatten(0, 1)[..., 0].T)
    if out.columnwise is not None:
        assert out.columnwise.scales is not None
        per_tile = out.columnwise.scaling is Scaling.TILE
        scaled, scales = _scale(blocks, (1, 3) if per_tile else (1,))
        out.columnwise.codes.copy_(unpad_blocks(scaled, cols, parts).to(FP8).mT)
        out.columnwise.scales.copy_(scales[:, 0, :, 0] if per_tile else unpad_blocks(scales[:, 0], cols, parts))


def _write_row_dots(row_dots: Tensor | None, products: Tensor, schedule: Schedule) -> None:
    if row_dots is not None:
        used = int(schedule.starts[-1, 1])
        row_dots[:, :used] = pad_blocks(products[:used]).sum(-1).T


def quantize(
    x: Tensor,
    schedule: Schedule,
    out: Copies,
    probs: Tensor | None = None,
    bias: Tensor | None = None,
    row_dots: Tensor | None = None,
) -> None:
    _write_copies(x, schedule, out, probs=probs)
    if bias is not None:
        _write_row_dots(row_dots, x.float() * bias.float()[schedule.locate_rows(len(x))[1]], schedule)


def dequantize(x: Operand, schedule: Schedule, rows: int, parts: int = 1) -> Tensor:
    """The FP32 [rows, cols] matrix that a row-wise or column-wise operand stands for. Unowned rows are zero."""
    assert x.scales is not None
    slots, cols = schedule.locate_rows(rows)[0], x.codes.shape[1]
    if x.codes.ndim == 2:
        values, scales = x.codes.float(), x.scales.T[slots // TILE if x.scaling is Scaling.TILE else slots]
    else:
        values, scales = x.codes.mT.float().flatten(0, 1)[slots], x.scales[slots // TILE]
    if x.codes.ndim == 2 or x.scaling is Scaling.TILE:
        scales = unpad_blocks(scales[..., None].expand(-1, -1, TILE), cols, parts)
    owned = torch.arange(rows, device=slots.device) < schedule.starts[-1, 1]
    return (values * scales).where(owned[:, None], 0.0)


def requantize(x: Operand, schedule: Schedule, out: Copies) -> None:
    _write_copies(dequantize(x, schedule, len(x.codes)), schedule, out)


def _times_probs(values: Tensor, probs: Tensor | None) -> Tensor:
    return values if probs is None else values * probs.float()[:, None]


def activate(h: Tensor, probs: Tensor | None, activation: Activation, schedule: Schedule, out: Copies) -> None:
    _write_copies(_times_probs(activation(h.float()), probs), schedule, out)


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
    with torch.enable_grad():
        h = h.detach().float().requires_grad_()
        activated = activation(h)
    (gradient,) = torch.autograd.grad(activated, h, _times_probs(grad.float(), probs))
    _write_copies(gradient, schedule, grad_h, activation.parts)
    _write_copies(_times_probs(activated.detach(), probs), schedule, output)
    _write_row_dots(row_dots, grad.float() * activated.detach(), schedule)


def quantize_weights(weights: PerExpert, parts: int, forward: Weights | None, backward: Weights | None) -> None:
    for expert, weight in enumerate(weights):
        n, k = weight.shape
        by_row = pad_blocks(weight.detach().float().T, parts).flatten(1).T
        blocks = pad_blocks(by_row).view(count_blocks(n, parts), TILE, count_blocks(k), TILE)
        scaled, scales = _scale(blocks, (1, 3))
        for copy, order in ((forward, (2, 0, 1, 3)), (backward, (0, 2, 3, 1))):
            if copy is not None:
                assert copy.scales is not None
                copy.codes[expert] = scaled.permute(order).flatten(1, 2).to(FP8)
                copy.scales[expert] = scales.permute(order)[:, :, 0, 0]
