"""What every quantizing kernel does with its 128 x 128 tile: find it, load it, scale it and write its copies."""

from typing import NamedTuple

import triton
import triton.language as tl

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


class Target(NamedTuple):
    """An `Operand` as a kernel argument."""

    codes: object
    scales: object
    per_tile: tl.constexpr


def as_target(operand: Operand | None) -> Target | None:
    return None if operand is None else Target(*operand[:2], tl.constexpr(operand.scaling is Scaling.TILE))


def as_targets(copies: Copies) -> tuple[object, ...]:
    """The arguments of `write_copies`. An unquantized matrix serves in both roles, and is written once."""
    rowwise, columnwise, column_sums = copies
    return as_target(rowwise), as_target(None if columnwise is rowwise else columnwise), column_sums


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
def store_transposed(slab: tl.tensor, scaled: tl.tensor, real_cols: tl.tensor, WARPS: tl.constexpr) -> None:
    """Write a tile whose rows are in the order of `tile_rows` as [128 columns, 128 rows]."""
    # Four rows make a word within one thread. Given bytes, the compiler transposes the input instead,
    # and does all the arithmetic a second time.
    even, odd = scaled.reshape(16 // WARPS, 2, 2, 2 * WARPS, 128).permute(0, 3, 4, 1, 2).split()
    # The hardware converts two neighbouring registers at once, and `join` makes two rows neighbours.
    pairs = tl.join(even, odd).to(tl.float8e4nv).to(tl.uint8, bitcast=True).to(tl.uint32)
    words = tl.sum(pairs.reshape(16 // WARPS, 2 * WARPS, 128, 4) << (8 * tl.arange(0, 4))[None, None, None, :], 3)
    offsets = tl.arange(0, 128)[:, None] * 32 + tl.arange(0, 32)[None, :]
    tl.store(slab.to(tl.pointer_type(tl.uint32)) + offsets, words.permute(2, 1, 0).reshape(128, 32), real_cols[:, None])


@triton.jit
def locate(tiles: tl.tensor, WIDTH: tl.constexpr, WARPS: tl.constexpr, SPLIT: tl.constexpr = 1) -> Place:
    BLOCKS: tl.constexpr = (WIDTH + 127) // 128
    tile, block = tl.program_id(0) // SPLIT // BLOCKS, tl.program_id(0) // SPLIT % BLOCKS
    expert, first_row, count = tl.load(tiles + 3 * tile), tl.load(tiles + 3 * tile + 1), tl.load(tiles + 3 * tile + 2)
    rows, cols = tile_rows(WARPS), tile_cols(block)
    inside = (rows < count)[:, None] & within(cols, WIDTH)[None, :]
    return Place(
        tile.to(tl.int64), tl.num_programs(0) // SPLIT // BLOCKS, expert, first_row.to(tl.int64), count, block, rows, cols, inside
    )


@triton.jit
def within(index: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """`index < WIDTH`, at no cost where all blocks are whole."""
    if WIDTH % 128 == 0:
        return tl.full(index.shape, 1, tl.int1)
    else:
        return index < WIDTH


@triton.jit
def tile_pointers(matrix: tl.tensor, place: Place, part: tl.tensor, WIDTH: tl.constexpr, PARTS: tl.constexpr) -> tl.tensor:
    corner = matrix + (place.first_row * PARTS + part) * WIDTH
    return corner + place.rows[:, None] * (PARTS * WIDTH) + place.cols[None, :]


@triton.jit
def load_tile(matrix: tl.tensor, place: Place, part: tl.tensor, WIDTH: tl.constexpr, PARTS: tl.constexpr) -> tl.tensor:
    return tl.load(tile_pointers(matrix, place, part, WIDTH, PARTS), place.inside, other=0.0).to(tl.float32)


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

    if targets[0] is not None:
        pointers = tile_pointers(targets[0].codes, place, part, WIDTH, PARTS)
        if targets[0].scales is None:
            tl.store(pointers, values, place.inside)
        else:
            multiplier, scale = block_scale(values, 1, targets[0].per_tile)
            tl.store(pointers, (values * multiplier).to(tl.float8e4nv), place.inside)
            slot = block * place.tiles + place.tile
            if targets[0].per_tile:
                tl.store(targets[0].scales + slot, scale)
            else:
                tl.store(targets[0].scales + slot * 128 + place.rows[:, None], scale)

    if targets[2] is not None:
        weighted = values if row_weights is None else values * row_weights
        tl.store(targets[2] + slab_row + cols, tl.sum(weighted, 0, keep_dims=True), within(cols, WIDTH))

    if targets[1] is not None:
        column_multiplier, column_scale = block_scale(values, 0, targets[1].per_tile)
        store_transposed(targets[1].codes + (slab_row + place.block * 128) * 128, values * column_multiplier, within(place.cols, WIDTH), WARPS)
        if targets[1].per_tile:
            tl.store(targets[1].scales + place.tile * (PARTS * BLOCKS) + block, column_scale)
        else:
            tl.store(targets[1].scales + slab_row + cols, column_scale, within(cols, WIDTH))
