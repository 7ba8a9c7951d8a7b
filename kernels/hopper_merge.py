"""Present several calls' operands of a weight gradient to the Hopper GEMM as those of one.

The scales are copied, each expert's together. The codes, which are 32 times as large, stay where they are: only the
loading warp knows that they lie apart. Scales for a whole tensor differ between calls, so they become block scales.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .dispatch import run
from .groups import Schedule, count_blocks
from .layout import MOST_FACTORS, Factors

RECORDS = tl.constexpr(MOST_FACTORS)
CHUNK = tl.constexpr(2048)


@triton.jit
def _copy_slabs(
    source: tl.tensor,
    target: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    to: tl.tensor,
    WIDTH: tl.constexpr,
    PER_TENSOR: tl.constexpr,
) -> None:
    for chunk in range(tl.program_id(1) * CHUNK, count * WIDTH, tl.num_programs(1) * CHUNK):
        lanes = chunk + tl.arange(0, CHUNK)
        if PER_TENSOR:
            scales = tl.load(source + tl.program_id(0))
        else:
            scales = tl.load(source + first.to(tl.int64) * WIDTH + lanes, lanes < count * WIDTH)
        tl.store(target + to.to(tl.int64) * WIDTH + lanes, scales, lanes < count * WIDTH)


@triton.jit(do_not_specialize=["experts"])
def _merge_scales(
    grad_scales: tl.tuple,
    x_scales: tl.tuple,
    starts: tl.tuple,
    merged_grad_scales: tl.tensor,
    merged_x_scales: tl.tensor,
    records: tl.tensor,
    merged_starts: tl.tensor,
    experts: tl.tensor,
    M: tl.constexpr,
    N_BLOCKS: tl.constexpr,
    USED: tl.constexpr,
    PER_TENSOR: tl.constexpr,
) -> None:
    """One column of programs an expert, and a last one for the total and the GEMM's counter."""
    expert = tl.program_id(0)
    to = tl.zeros((), tl.int32)
    for CALL in tl.static_range(USED):
        to += tl.load(starts[CALL] + 2 * expert)
    tl.store(merged_starts + 2 * expert, to)
    if expert < experts:
        for CALL in tl.static_range(RECORDS):
            first, count = to, tl.zeros((), tl.int32)
            if CALL < USED:
                first = tl.load(starts[CALL] + 2 * expert)
                count = tl.load(starts[CALL] + 2 * expert + 2) - first
                _copy_slabs(grad_scales[CALL], merged_grad_scales, first, count, to, M, PER_TENSOR)
                _copy_slabs(x_scales[CALL], merged_x_scales, first, count, to, N_BLOCKS, PER_TENSOR)
            record = records + 3 * (expert * RECORDS + CALL)
            tl.store(record, first)
            tl.store(record + 1, count)
            tl.store(record + 2, to - first)
            to += count
    else:
        tl.store(records + 3 * experts * RECORDS + 2, 0)


def merge_scales(factors: Sequence[Factors]) -> tuple[tuple[Tensor, Tensor], Schedule]:
    """Return both operands' scales, and a schedule whose `starts` hold each expert's first slab of them.

    Its `tiles` have a record for each expert and call: the first slab of that call's codes, their number, and how far
    on their scales are.
    """
    grad_scales, x_scales, starts = zip(*((f.grad.scales, f.x.scales, f.schedule.starts) for f in factors), strict=True)
    slabs, experts = sum(call.schedule.capacity for call in factors), int(factors[0].schedule.experts)
    grad, x, _ = factors[0]
    assert grad.format is not None
    widths = grad.codes.shape[1], count_blocks(x.codes.shape[1])
    scales = grad_scales[0].new_empty((slabs, widths[0])), x_scales[0].new_empty((slabs, widths[1]))
    schedule = Schedule(
        starts[0].new_empty((experts * MOST_FACTORS + 1, 3), dtype=torch.int32), starts[0].new_empty((experts + 1, 2))
    )
    arguments = (
        grad_scales,
        x_scales,
        starts,
        *scales,
        *schedule,
        experts,
        *widths,
        len(factors),
        grad.format.per_tensor,
    )
    run(_merge_scales, starts[0].device, (experts + 1, -(-512 // experts)), arguments)
    return scales, schedule
