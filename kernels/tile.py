"""What every quantizing kernel does with its 128 x 128 tile: find it, load it, scale it and write its copies."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .layout import Copies, Operand, Scaling


class Place(NamedTuple):
    """Where a program's tile lies."""

    tile: tl.tensor
    tiles: tl.tensor
    expert: tl.tensor
    first_row: tl.tensor
    count: tl.tensor
    block: tl.tensor  # Within its part.
    rows: tl.tensor  # Within the tile, in the order of `tile_rows`.
    cols: tl.tensor  # Within the part.
    inside: tl.tensor


class Targets(NamedTuple):
    """`Copies` as one kernel argument. It is flat, since Triton 3.6 loses the constants of a nested tuple."""

    row_codes: Any
    row_scales: Any
    row_per_tile: tl.constexpr
    column_codes: Any
    column_scales: Any
    column_per_tile: tl.constexpr
    column_sums: Any


_FLAGS = {flag: tl.constexpr(flag) for flag in (False, True)}


def as_targets(copies: Copies) -> Targets:
    def fields(operand: Operand | None) -> tuple[Tensor | None, Tensor | None, tl.constexpr]:
        codes, scales, scaling = operand or (None, None, None)
        return codes, scales, _FLAGS[scaling is Scaling.TILE]

    rowwise, columnwise, column_sums = copies
    # An unquantized matrix serves in both roles, and is written once.
    return Targets(*fields(rowwise), *fields(None if columnwise is rowwise else columnwise), column_sums)


@triton.jit
def tile_rows(WARPS: tl.constexpr) -> tl.tensor:
    """0 to 127, ordered so that each thread gets consecutive rows and can transpose in its registers.

    Sixteen threads read a row, so a program reads `2 * WARPS` rows at a time. Any order gives the same result.
    """
    index = tl.arange(0, 128)
    return index % (2 * WARPS) * (64 // WARPS) + index // (2 * WARPS)


@triton.jit
def tile_cols(block: tl.tensor) -> tl.tensor:
    # Eight elements a thread, whatever their size, keeps loads and stores in one layout.
    return tl.max_contiguous(block * 128 + tl.arange(0, 128), 8)


@triton.jit
def pack_codes(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Round two FP32 values to E4M3, and return them as the low bytes of a word.

    Written with casts and shifts this takes several times the instructions, and Triton 3.6 gets one byte in 16 wrong.
    """
    ROUND: tl.constexpr = "{ .reg .b16 pair; cvt.rn.satfinite.e4m3x2.f32 pair, $2, $1; cvt.u32.u16 $0, pair; }"
    return tl.inline_asm_elementwise(ROUND, "=r,f,f", [low, high], tl.uint32, is_pure=True, pack=1)


@triton.jit
def store_transposed(slab: tl.tensor, scaled: tl.tensor, real_cols: tl.tensor, WARPS: tl.constexpr) -> None:
    """Round a tile whose rows are in the order of `tile_rows`, and write it as [128 columns, 128 rows]."""
    even, odd = scaled.reshape(16 // WARPS, 2, 2, 2 * WARPS, 128).permute(0, 1, 3, 4, 2).split()
    # Four rows make a word. The compiler moves no change of layout across a sum; without one, it would transpose
    # the input instead, and do all the arithmetic a second time.
    words = tl.sum(pack_codes(even, odd) << (16 * tl.arange(0, 2))[None, :, None, None], 1)
    offsets = tl.arange(0, 128)[:, None] * 32 + tl.arange(0, 32)[None, :]
    tl.store(slab.to(tl.pointer_type(tl.uint32)) + offsets, words.permute(2, 1, 0).reshape(128, 32), real_cols[:, None])


@triton.jit
def locate(index: tl.tensor, total: tl.tensor, tiles: tl.tensor, WIDTH: tl.constexpr, WARPS: tl.constexpr) -> Place:
    """Find tile `index` of `total`, counting along the columns first."""
    BLOCKS: tl.constexpr = (WIDTH + 127) // 128
    tile, block = index // BLOCKS, index % BLOCKS
    record = tiles + 3 * tile
    expert, first_row, count = tl.load(record), tl.load(record + 1).to(tl.int64), tl.load(record + 2)
    rows, cols = tile_rows(WARPS), tile_cols(block)
    inside = (rows < count)[:, None] & within(cols, WIDTH)[None, :]
    return Place(tile.to(tl.int64), total // BLOCKS, expert, first_row, count, block, rows, cols, inside)


@triton.jit
def within(index: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """`index < WIDTH`, at no cost where all blocks are whole."""
    if WIDTH % 128 == 0:
        return tl.full(index.shape, 1, tl.int1)
    else:
        return index < WIDTH


@triton.jit
def tile_pointers(
    matrix: tl.tensor, place: Place, part: tl.tensor, WIDTH: tl.constexpr, PARTS: tl.constexpr
) -> tl.tensor:
    corner = matrix + (place.first_row * PARTS + part) * WIDTH
    return corner + place.rows[:, None] * (PARTS * WIDTH) + place.cols[None, :]


@triton.jit
def load_tile(matrix: tl.tensor, place: Place, part: tl.tensor, WIDTH: tl.constexpr, PARTS: tl.constexpr) -> tl.tensor:
    return tl.load(tile_pointers(matrix, place, part, WIDTH, PARTS), place.inside, other=0.0).to(tl.float32)


@triton.jit
def prefetch(lines: tl.tensor) -> None:
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [lines], tl.int32, False, 1)


@triton.jit
def prefetch_tile(
    matrix: tl.tensor,
    place: Place,
    rows: tl.tensor,
    part: tl.tensor,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    """Bring into L2 about the tile that is `AHEAD` of this one.

    A tile fills the registers, so too few programs run at once to hide memory's latency. About 5 MB ahead is best:
    at twice that, lines are evicted before they are read.
    """
    BLOCKS: tl.constexpr = (WIDTH + 127) // 128
    LINES: tl.constexpr = matrix.dtype.element_ty.primitive_bitwidth // 8  # Of 128 bytes, in one row of a tile.
    index, block = tl.arange(0, 128 * LINES), place.block + AHEAD
    row = tl.minimum(place.first_row + block // BLOCKS * 128 + index // LINES, rows - 1)
    col = tl.minimum(block % BLOCKS * 128 + index % LINES * (128 // LINES), WIDTH - 1)
    prefetch(matrix + (row * PARTS + part) * WIDTH + col)


@triton.jit
def load_per_row(vector: tl.tensor, place: Place) -> tl.tensor:
    """One value a row, as a column."""
    return tl.load(vector + place.rows, place.rows < place.count, other=0.0).to(tl.float32)[:, None]


@triton.jit
def max_or_nan(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@triton.jit
def block_scale(values: tl.tensor, AXIS: tl.constexpr, PER_TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the power of two that brings each block into E4M3's range, and its inverse, which is stored.

    A block is a vector along `AXIS`, or the tile. This equals 448 / amax with the mantissa cleared: 448 is
    1.75 * 2^8, so the addition below carries into the exponent just when amax's mantissa exceeds 1.75.
    """
    if PER_TILE:
        amax = tl.reduce(tl.reduce(tl.abs(values), 0, max_or_nan), 0, max_or_nan)
    else:
        amax = tl.reduce(tl.abs(values), AXIS, max_or_nan, keep_dims=True)
    exponent = (amax.to(tl.int32, bitcast=True) + 0x1FFFFF) & 0x7F800000
    exponent = tl.where(amax == 0, 127 << 23, tl.maximum(exponent - (8 << 23), 0))
    multiplier = ((254 << 23) - exponent).to(tl.float32, bitcast=True)
    scale = tl.maximum(exponent, 1 << 22).to(tl.float32, bitcast=True)  # 2^-127 is subnormal.
    poison = amax * 0.0  # NaN if the block holds a NaN or an infinity.
    return multiplier + poison, scale + poison


@triton.jit
def write_copies(
    values: tl.tensor,
    targets: tl.tuple,
    place: Place,
    part: tl.tensor,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
    WARPS: tl.constexpr,
    row_weights: tl.tensor = None,
) -> None:
    """Write the `Copies` of an FP32 tile that is zero outside the matrix. `row_weights` apply to the column sums."""
    BLOCKS: tl.constexpr = (WIDTH + 127) // 128
    block = part * BLOCKS + place.block
    slab_row = (place.tile * PARTS + part) * WIDTH
    cols = place.cols[None, :]

    if targets.row_codes is not None:
        pointers = tile_pointers(targets.row_codes, place, part, WIDTH, PARTS)
        if targets.row_scales is None:
            tl.store(pointers, values, place.inside)
        else:
            multiplier, scale = block_scale(values, 1, targets.row_per_tile)
            tl.store(pointers, (values * multiplier).to(tl.float8e4nv), place.inside)
            slot = block * place.tiles + place.tile
            if targets.row_per_tile:
                tl.store(targets.row_scales + slot, scale)
            else:
                tl.store(targets.row_scales + slot * 128 + place.rows[:, None], scale)

    if targets.column_sums is not None:
        weighted = values if row_weights is None else values * row_weights
        tl.store(targets.column_sums + slab_row + cols, tl.sum(weighted, 0, keep_dims=True), within(cols, WIDTH))

    if targets.column_codes is not None:
        column_multiplier, column_scale = block_scale(values, 0, targets.column_per_tile)
        store_transposed(
            targets.column_codes + (slab_row + place.block * 128) * 128,
            values * column_multiplier,
            within(place.cols, WIDTH),
            WARPS,
        )
        if targets.column_per_tile:
            tl.store(targets.column_scales + place.tile * (PARTS * BLOCKS) + block, column_scale)
        else:
            tl.store(targets.column_scales + slab_row + cols, column_scale, within(cols, WIDTH))
