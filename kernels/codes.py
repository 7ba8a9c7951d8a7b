"""Inside a kernel: scaled values to codes in either direction, and codes to values. Bytes hold two E2M1 codes."""

import triton
import triton.language as tl


@triton.jit
def _nibbles(scaled: tl.tensor) -> tl.tensor:
    """Round to E2M1, whose values lie 0.5 apart up to 2, then 1 apart up to 4, and then 2 apart."""
    WHOLE: tl.constexpr = 8388608.0  # Adding 2^23 rounds to the nearest even integer, and leaves it in the low bits.
    size = tl.where(scaled == scaled, tl.abs(scaled), 0.0)
    steps = tl.minimum(tl.minimum(size * 2.0 + WHOLE, size + (WHOLE + 2)), size * 0.5 + (WHOLE + 4))
    return tl.minimum(steps, WHOLE + 7).to(tl.uint32, bitcast=True) & 7 | tl.where(scaled < 0, 8, 0).to(tl.uint32)


@triton.jit
def pack_fp8(low: tl.tensor, high: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round two FP32 values, and return them as the low bytes of a word.

    Written with casts and shifts this takes several times the instructions, and Triton 3.6 gets one byte in 16 wrong.
    """
    KIND: tl.constexpr = "e4m3x2" if tl.float8e4nv == DTYPE else "e5m2x2"
    ROUND: tl.constexpr = "{ .reg .b16 pair; cvt.rn.satfinite." + KIND + ".f32 pair, $2, $1; cvt.u32.u16 $0, pair; }"
    return tl.inline_asm_elementwise(ROUND, "=r,f,f", [low, high], tl.uint32, is_pure=True, pack=1)


@triton.jit
def store_rows(pointers: tl.tensor, scaled: tl.tensor, inside: tl.tensor) -> None:
    if pointers.dtype.element_ty == tl.uint8:
        even, odd = scaled.reshape(scaled.shape[0], scaled.shape[1] // 2, 2).split()
        tl.store(pointers, (_nibbles(even) | _nibbles(odd) << 4).to(tl.uint8), inside)
    else:
        tl.store(pointers, scaled.to(pointers.dtype.element_ty), inside)


@triton.jit
def store_transposed(slab: tl.tensor, scaled: tl.tensor, real_cols: tl.tensor, RUN: tl.constexpr) -> None:
    """Round a tile whose rows are in the order of `tile_rows`, and write it as [128 columns, 128 rows]."""
    even, odd = scaled.reshape(RUN // 4, 2, 2, 128 // RUN, 128).permute(0, 1, 3, 4, 2).split()
    if slab.dtype.element_ty == tl.uint8:
        pairs, shift, slab = _nibbles(even) | _nibbles(odd) << 4, 8, slab.to(tl.pointer_type(tl.uint16))
    else:
        pairs, shift, slab = pack_fp8(even, odd, slab.dtype.element_ty), 16, slab.to(tl.pointer_type(tl.uint32))
    # Four rows make a word. The compiler moves no change of layout across a sum; without one, it would transpose
    # the input instead, and do all the arithmetic a second time.
    words = tl.sum(pairs << (shift * tl.arange(0, 2))[None, :, None, None], 1)
    offsets = tl.arange(0, 128)[:, None] * 32 + tl.arange(0, 32)[None, :]
    tl.store(slab + offsets, words.permute(2, 1, 0).reshape(128, 32), real_cols[:, None])


@triton.jit
def load_codes(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """The FP32 values of codes that run along the second dimension."""
    if pointers.dtype.element_ty == tl.uint8:
        pairs = tl.load(pointers, inside, other=0).to(tl.int32)
        nibbles = tl.interleave(pairs & 15, pairs >> 4)
        steps = (nibbles & 7).to(tl.float32)
        size = tl.maximum(tl.maximum(steps * 0.5, steps - 2.0), steps * 2.0 - 8.0)
        return (size.to(tl.int32, bitcast=True) | nibbles >> 3 << 31).to(tl.float32, bitcast=True)
    else:
        return tl.load(pointers, inside, other=0.0).to(tl.float32)
