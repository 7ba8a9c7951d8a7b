"""Sort the (token, expert) pairs of a batch into rows, and add the rows of each token up again."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .dispatch import run
from .groups import Routes, Schedule

PAIRS = tl.constexpr(128)  # That one program sorts.
COMBINED_COLS = tl.constexpr(1024)


@triton.jit
def _load_ids(expert_ids: tl.tensor, pairs: tl.tensor, experts: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This program's pairs, and their experts: -1 past the last pair."""
    own = tl.program_id(0) * PAIRS + tl.arange(0, PAIRS)
    ids = tl.load(expert_ids + own, own < pairs, other=0).to(tl.int64)
    known = (ids >= 0) & (ids <= experts)
    tl.device_assert(known, "expert_ids must lie between 0 and the number of experts")
    # Kernels that are already queued may run before the assertion stops them, so keep them in bounds.
    return own, tl.where(own < pairs, tl.where(known, ids, experts), -1).to(tl.int32)


# Without `debug`, Triton drops the assertion.
@triton.jit(debug=True, do_not_specialize=["pairs", "experts"], do_not_specialize_on_alignment=["expert_ids"])
def _count_pairs(expert_ids: tl.tensor, tallies: tl.tensor, pairs: tl.tensor, experts: tl.tensor) -> None:
    ids = _load_ids(expert_ids, pairs, experts)[1]
    for first in range(0, experts + 1, 32):
        bins = first + tl.arange(0, 32)
        found = tl.sum((bins[:, None] == ids[None, :]).to(tl.int32), 1)
        tl.store(tallies + bins.to(tl.int64) * tl.num_programs(0) + tl.program_id(0), found, bins <= experts)


@triton.jit(do_not_specialize=["pairs", "experts"], do_not_specialize_on_alignment=["expert_ids", "weights"])
def _place_pairs(
    expert_ids: tl.tensor,
    weights: tl.tensor,
    ends: tl.tensor,
    counts: tl.tensor,
    sources: tl.tensor,
    slots: tl.tensor,
    probs: tl.tensor,
    pairs: tl.tensor,
    experts: tl.tensor,
    K: tl.constexpr,
) -> None:
    """`ends` is [experts + 1, programs]: where the rows end that each program has for each expert."""
    programs = tl.num_programs(0)
    own, ids = _load_ids(expert_ids, pairs, experts)
    real = own < pairs
    from_here = tl.sum(((ids[:, None] == ids[None, :]) & (own[:, None] <= own[None, :])).to(tl.int32), 1)
    row = tl.load(ends + ids.to(tl.int64) * programs + tl.program_id(0), real) - from_here
    tl.store(slots + own, row, real)
    tl.store(sources + row, own // K, real)
    if weights is not None:
        tl.store(probs + row, tl.load(weights + own, real), real)
    for expert in range(tl.program_id(0), experts, programs):
        last = ends + tl.cast(expert + 1, tl.int64) * programs - 1
        tl.store(counts + expert, tl.load(last) - tl.load(last - programs, expert > 0, other=0))


def sort_pairs(expert_ids: Tensor, weights: Tensor | None, experts: int) -> tuple[Routes, Tensor, Tensor | None]:
    """Sort [tokens, k] pairs by expert, keeping their order otherwise. The id `experts` goes last, to no expert.

    Returns the routes, each expert's number of rows, and each row's weight.
    """
    pairs, device = expert_ids.numel(), expert_ids.device
    grid = max(1, -(-pairs // PAIRS.value)), 1
    tallies = expert_ids.new_empty((experts + 1) * grid[0], dtype=torch.int32)
    run(_count_pairs, device, grid, (expert_ids, tallies, pairs, experts))
    routes, counts = Routes(tallies.new_empty(pairs), tallies.new_empty(expert_ids.shape)), tallies.new_empty(experts)
    probs = None if weights is None else weights.new_empty(pairs)
    outputs = counts, *routes, probs
    run(
        _place_pairs,
        device,
        grid,
        (expert_ids, weights, tallies.cumsum_(0), *outputs, pairs, experts, expert_ids.shape[1]),
    )
    return routes, counts, probs


@triton.jit(do_not_specialize=["experts"])
def _combine(
    rows: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    experts: tl.tensor,
    K: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (COLS + COMBINED_COLS - 1) // COMBINED_COLS
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    cols = tl.program_id(0) % BLOCKS * COMBINED_COLS + tl.arange(0, COMBINED_COLS)
    owned = tl.load(starts + 2 * experts + 1)
    total = tl.zeros((COMBINED_COLS,), tl.float32)
    for choice in tl.static_range(K):
        row = tl.load(slots + token * K + choice)
        total += tl.load(rows + row.to(tl.int64) * COLS + cols, (cols < COLS) & (row < owned), other=0.0).to(tl.float32)
    tl.store(out + token * COLS + cols, total, cols < COLS)


def combine(rows: Tensor, slots: Tensor, schedule: Schedule) -> Tensor:
    """Each token's sum over those of its rows that an expert owns, taken in FP32 in the order of `slots`."""
    (tokens, k), cols = slots.shape, rows.shape[1]
    out = rows.new_empty((tokens, cols))
    grid = tokens * -(-cols // COMBINED_COLS.value), 1
    run(_combine, out.device, grid, (rows, slots, schedule.starts, out, schedule.experts, k, cols))
    return out
