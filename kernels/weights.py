"""Quantize all experts' weights, for the forward product, the data gradient, or both, in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .codes import store_rows, store_transposed
from .dispatch import run
from .groups import count_blocks
from .layout import Weights, addressable
from .members import PerExpert, address, member
from .places import tile_cols, tile_rows, within
from .scales import block_amax, raise_amax, scales_for, times_blocks

WARPS = 4
RUN = tl.constexpr(64 // WARPS)


@triton.jit
def _scale(
    values: tl.tensor,
    scales: tl.tensor,
    amax: tl.tensor,
    given: tl.tensor,
    expert: tl.tensor,
    index: tl.tensor,
    block: tl.tensor,
    BLOCKS: tl.constexpr,
    FORMAT: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    MEASURING: tl.constexpr,
) -> tl.tensor:
    """Measure tile `index` of a copy, or store its scales and apply them. It is `block` of `BLOCKS` in its slab."""
    lines = tl.arange(0, 128)[None, :] if TRANSPOSED else tile_rows(128, RUN)[:, None]
    if FORMAT.per_tensor:
        slots = expert
    elif FORMAT.per_row:
        slots = (expert * BLOCKS + block) * 128 + lines
    elif FORMAT.per_tile:
        slots = index
    else:
        PER_LINE: tl.constexpr = 128 // FORMAT.span
        along = tl.arange(0, PER_LINE)
        slots = (index * 128 + lines) * PER_LINE + (along[:, None] if TRANSPOSED else along[None, :])
    if MEASURING:
        raise_amax(amax + slots, block_amax(values, FORMAT, TRANSPOSED, RUN))
    elif given is not None:
        tl.store(scales + slots, given)
    else:
        largest = block_amax(values, FORMAT, TRANSPOSED, RUN) if amax is None else tl.load(amax + slots)
        multiplier, stored = scales_for(largest, None, FORMAT)
        tl.store(scales + slots, stored)
        values = times_blocks(values, multiplier, TRANSPOSED, RUN)
    return values


@triton.jit
def _quantize_weights(
    weights: tl.tuple,
    given_scales: tl.tuple,
    codes: tl.tensor,
    scales: tl.tensor,
    amax: tl.tensor,
    transposed_codes: tl.tensor,
    transposed_scales: tl.tensor,
    transposed_amax: tl.tensor,
    FORMAT: tl.constexpr,
    HEIGHT: tl.constexpr,
    K: tl.constexpr,
    PARTS: tl.constexpr,
    MEASURING: tl.constexpr,
) -> None:
    """`HEIGHT` is the number of rows in one part."""
    K_BLOCKS: tl.constexpr = (K + 127) // 128
    PART_BLOCKS: tl.constexpr = (HEIGHT + 127) // 128
    N_BLOCKS: tl.constexpr = PARTS * PART_BLOCKS
    index = tl.program_id(0)
    expert, n, k = index // (N_BLOCKS * K_BLOCKS), index // K_BLOCKS % N_BLOCKS, index % K_BLOCKS
    rows, cols = tile_rows(128, RUN)[:, None], tile_cols(k, 128)[None, :]
    first_row = n % PART_BLOCKS * 128
    corner = member(weights, expert) + (n // PART_BLOCKS * HEIGHT + first_row).to(tl.int64) * K
    inside = within(first_row + rows, HEIGHT, HEIGHT % 128 == 0) & within(cols, K, K % 128 == 0)
    values = tl.load(corner + rows * K + cols, inside, other=0.0).to(tl.float32)
    given = None
    if weights.first.dtype.element_ty == tl.float8e4nv:
        given = tl.load(member(given_scales, expert) + n * K_BLOCKS + k)
    if codes is not None:
        tile = ((expert * K_BLOCKS + k) * N_BLOCKS + n).to(tl.int64)
        scaled = _scale(values, scales, amax, given, expert, tile, n, N_BLOCKS, FORMAT, False, MEASURING)
        if not MEASURING:
            offsets = tl.max_contiguous(rows * 128 + tl.arange(0, 128)[None, :], (1, 8))
            store_rows(codes + tile * (128 * 128) + offsets, scaled, None)
    if transposed_codes is not None:
        tile = index.to(tl.int64)
        scaled = _scale(
            values, transposed_scales, transposed_amax, given, expert, tile, k, K_BLOCKS, FORMAT, True, MEASURING
        )
        if not MEASURING:
            store_transposed(transposed_codes + tile * (128 * 128), scaled, tl.full((128,), 1, tl.int1), RUN)


def quantize_weights(
    weights: PerExpert, parts: int, forward: Weights | None, backward: Weights | None, scales: PerExpert | None = None
) -> None:
    """Fill `forward` with the [n, k] weights, whose rows are in `parts`, and `backward` with their transposes.

    With `scales`, one for each tile, `weights` are codes already, and are only laid out.
    """
    members, given, either = address(weights), None if scales is None else address(scales), forward or backward
    assert either is not None and either.format is not None
    (n, k), wide = members.first.shape[-2:], either.format.span is None
    outputs: list[Tensor | None] = []
    for copy in (forward, backward):
        codes, own = copy[:2] if copy else (None, None)
        outputs += codes, addressable(own), torch.zeros_like(own) if wide and own is not None else None
    grid = (len(weights) * count_blocks(n, parts) * count_blocks(k), 1)
    for measuring in (True, False)[not wide :]:
        arguments = members, given, *outputs, either.format, n // parts, k, parts, measuring
        run(_quantize_weights, either.codes.device, grid, arguments, num_warps=WARPS)
