"""Turn row counts into the tile schedule on the device, and the small passes that read it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .dispatch import run
from .groups import Schedule
from .members import PerExpert, address, member

CHUNK = tl.constexpr(128)


# Without `debug`, Triton drops the assertions.
@triton.jit(debug=True, do_not_specialize=["experts", "rows", "capacity"], do_not_specialize_on_alignment=["counts"])
def _schedule(
    counts: tl.tensor, tiles: tl.tensor, starts: tl.tensor, experts: tl.tensor, rows: tl.tensor, capacity: tl.tensor
) -> None:
    """One program an expert, and a last one for the totals and the unused tiles."""
    expert = tl.program_id(0)
    lanes = tl.arange(0, CHUNK)
    asked = tl.zeros((), tl.int64)
    first_tile = tl.zeros((), tl.int32)
    for chunk in range(0, expert, CHUNK):
        earlier = tl.load(counts + chunk + lanes, chunk + lanes < expert, other=0).to(tl.int64)
        tl.device_assert(earlier >= 0, "tokens_per_expert holds a negative count")
        # Kernels that are already queued may run before the assertion stops them, so keep them in bounds.
        earlier = tl.minimum(tl.maximum(earlier, 0), rows.to(tl.int64) + 1)
        ends = asked + tl.cumsum(earlier, 0)
        granted = tl.minimum(ends, rows) - tl.minimum(ends - earlier, rows)
        first_tile += tl.sum(tl.cdiv(granted, 128)).to(tl.int32)
        asked += tl.sum(earlier)
    tl.device_assert(asked <= rows, "tokens_per_expert adds up to more than the row count")
    first_row = tl.minimum(asked, rows).to(tl.int32)
    tl.store(starts + 2 * expert, first_tile)
    tl.store(starts + 2 * expert + 1, first_row)

    count = tl.load(counts + expert, expert < experts, other=0).to(tl.int64)
    count = tl.minimum(tl.maximum(count, 0), rows - first_row).to(tl.int32)
    own_tiles = tl.where(expert < experts, tl.cdiv(count, 128), capacity - first_tile)
    for chunk in range(0, own_tiles, CHUNK):
        tile = chunk + lanes
        record = tiles + 3 * (first_tile + tile)
        skipped = tl.minimum(tile * 128, count)
        tl.store(record, tl.minimum(expert, experts - 1), tile < own_tiles)
        tl.store(record + 1, first_row + skipped, tile < own_tiles)
        tl.store(record + 2, tl.minimum(count - skipped, 128), tile < own_tiles)


def make_schedule(counts: Tensor, rows: int) -> Schedule:
    experts = counts.shape[0]
    schedule = Schedule.allocate(counts, rows)
    run(_schedule, counts.device, (experts + 1, 1), (counts, *schedule, experts, rows, schedule.capacity), num_warps=1)
    return schedule


@triton.jit(do_not_specialize=["experts", "rows"])
def _zero_tail(out: tl.tensor, starts: tl.tensor, experts: tl.tensor, rows: tl.tensor, COLS: tl.constexpr) -> None:
    lanes = tl.arange(0, 2048)
    for row in range(tl.load(starts + 2 * experts + 1) + tl.program_id(0), rows, tl.num_programs(0)):
        for col in range(0, COLS, 2048):
            tl.store(out + tl.cast(row, tl.int64) * COLS + col + lanes, 0.0, col + lanes < COLS)


def zero_tail(out: Tensor, schedule: Schedule) -> None:
    """Zero the rows that belong to no expert."""
    run(_zero_tail, out.device, (512, 1), (out, schedule.starts, schedule.experts, *out.shape))


@triton.jit
def _sum_tiles(sums: tl.tensor, starts: tl.tensor, out: tl.tuple, COLS: tl.constexpr, ADD: tl.constexpr) -> None:
    expert = tl.program_id(0)
    cols = tl.program_id(1) * 32 + tl.arange(0, 32)
    end = tl.load(starts + 2 * expert + 2)
    running = tl.zeros((64, 32), tl.float32)
    for chunk in range(tl.load(starts + 2 * expert), end, 64):
        tile = (chunk + tl.arange(0, 64))[:, None].to(tl.int64)
        running += tl.load(sums + tile * COLS + cols[None, :], (tile < end) & (cols < COLS)[None, :], other=0.0)
    total = tl.sum(running, 0)
    target = member(out, expert) + cols
    if ADD:
        total += tl.load(target, cols < COLS).to(tl.float32)
    tl.store(target, total, cols < COLS)


def sum_tiles(column_sums: Tensor, schedule: Schedule, out: PerExpert, add: bool) -> None:
    """Add up each expert's per-tile column sums. A second launch, where atomics would not be reproducible."""
    cols = column_sums.shape[1]
    arguments = column_sums, schedule.starts, address(out), cols, add
    run(_sum_tiles, column_sums.device, (schedule.experts, -(-cols // 32)), arguments)


@triton.jit(do_not_specialize=["experts", "rows"])
def _sum_dots(
    dots: tl.tensor,
    more_dots: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    experts: tl.tensor,
    rows: tl.tensor,
    BLOCKS: tl.constexpr,
    MORE_BLOCKS: tl.constexpr,
) -> None:
    own = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    row = own if slots is None else tl.load(slots + own, own < rows, other=rows)
    owned = row < tl.load(starts + 2 * experts + 1)
    total = tl.zeros((CHUNK,), tl.float32)
    for block in tl.range(BLOCKS, loop_unroll_factor=8):
        total += tl.load(dots + block * rows.to(tl.int64) + row, owned, other=0.0)
    if more_dots is not None:
        for block in tl.range(MORE_BLOCKS, loop_unroll_factor=8):
            total += tl.load(more_dots + block * rows.to(tl.int64) + row, owned, other=0.0)
    tl.store(out + own, total, own < rows)


def sum_dots(
    dots: Tensor, more_dots: Tensor | None, schedule: Schedule, dtype: torch.dtype, slots: Tensor | None = None
) -> Tensor:
    """Add up each row's `row_dots`, in the order and shape of `slots` if given. An unowned row's sum is zero."""
    blocks, rows = dots.shape
    out = dots.new_empty(rows if slots is None else slots.shape, dtype=dtype)
    sizes = schedule.experts, rows, blocks, 0 if more_dots is None else more_dots.shape[0]
    run(_sum_dots, out.device, (-(-rows // CHUNK.value), 1), (dots, more_dots, slots, schedule.starts, out, *sizes))
    return out
