"""Quantize all experts' weights, for the forward product, the data gradient, or both, in one pass."""

import triton
import triton.language as tl

from .layout import Weights, count_blocks
from .members import PerExpert, address, member
from .tile import block_scale, store_transposed, tile_cols, tile_rows, within

WARPS = tl.constexpr(4)


@triton.jit
def _quantize_weights(
    weights: tl.tuple,
    codes: tl.tensor,
    scales: tl.tensor,
    transposed_codes: tl.tensor,
    transposed_scales: tl.tensor,
    HEIGHT: tl.constexpr,
    K: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """`HEIGHT` is the number of rows in one part."""
    K_BLOCKS: tl.constexpr = (K + 127) // 128
    PART_BLOCKS: tl.constexpr = (HEIGHT + 127) // 128
    N_BLOCKS: tl.constexpr = PARTS * PART_BLOCKS
    index = tl.program_id(0)
    expert, n, k = index // (N_BLOCKS * K_BLOCKS), index // K_BLOCKS % N_BLOCKS, index % K_BLOCKS
    rows, cols = tile_rows(WARPS)[:, None], tile_cols(k)[None, :]
    first_row = n % PART_BLOCKS * 128
    corner = member(weights, expert) + (n // PART_BLOCKS * HEIGHT + first_row).to(tl.int64) * K
    inside = within(first_row + rows, HEIGHT) & within(cols, K)
    values = tl.load(corner + rows * K + cols, inside, other=0.0).to(tl.float32)
    multiplier, scale = block_scale(values, 0, True)
    scaled = values * multiplier
    if codes is not None:
        block = ((expert * K_BLOCKS + k) * N_BLOCKS + n).to(tl.int64)
        tl.store(
            codes + block * (128 * 128) + tl.max_contiguous(rows * 128 + tl.arange(0, 128)[None, :], (1, 8)),
            scaled.to(tl.float8e4nv),
        )
        tl.store(scales + block, scale)
    if transposed_codes is not None:
        store_transposed(
            transposed_codes + index.to(tl.int64) * (128 * 128), scaled, tl.full((128,), 1, tl.int1), WARPS
        )
        tl.store(transposed_scales + index, scale)


def quantize_weights(weights: PerExpert, parts: int, forward: Weights | None, backward: Weights | None) -> None:
    """Fill `forward` with the [n, k] weights, whose rows are in `parts`, and `backward` with their transposes."""
    members = address(weights)
    n, k = members.first.shape[-2:]
    outputs = [field for copy in (forward, backward) for field in (copy[:2] if copy else (None, None))]
    grid = (len(weights) * count_blocks(n, parts) * count_blocks(k),)
    _quantize_weights[grid](members, *outputs, n // parts, k, parts, num_warps=WARPS.value)
