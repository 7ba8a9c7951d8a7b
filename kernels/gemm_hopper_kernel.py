"""The block-scaled grouped GEMM on Hopper, in Gluon: one persistent main loop for all three products.

A program computes 128 x 256 outputs at a time. One warp feeds a ring of shared-memory stages by TMA. Two
warpgroups take 64 rows each, and promote every 128-deep product to FP32 while the other's product runs.
`S` is the `gemm_hopper.Shape` that the kernel is compiled for.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

# Triton 3.9 renamed these.
_tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
_tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global

STAGE_BYTES = gl.constexpr(128 * 128 + 256 * 128 + 128 * 4)
MMA = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32]))
BY_ROW = gl.constexpr(gl.SliceLayout(1, MMA.value))
BY_COLUMN = gl.constexpr(gl.SliceLayout(0, MMA.value))
# Each warp keeps its 16 rows, but writes whole 128-byte lines. Small experts are bound by this traffic.
WHOLE_LINES = gl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 2], [0, 32], [0, 64], [4, 0], [8, 0]],
        lane_bases=[[0, 4], [0, 8], [0, 16], [1, 0], [2, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[64, 128],
    )
)


class Plan(NamedTuple):
    """A `Schedule`, with its sizes."""

    tiles: gl.tensor
    starts: gl.tensor
    experts: gl.tensor
    capacity: gl.tensor


class Ring(NamedTuple):
    a: gl.shared_memory_descriptor
    b: gl.shared_memory_descriptor
    a_scales: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


class Work(NamedTuple):
    """One output tile. Its reduction runs over `steps` slabs of the right operand."""

    expert: gl.tensor
    m: gl.tensor
    n: gl.tensor
    first_row: gl.tensor
    rows: gl.tensor
    first_slab: gl.tensor
    steps: gl.tensor


@gluon.jit
def _count_work(plan: Plan, S: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Return the number of output tiles, and how many lie in one column."""
    if S.weight_gradient:
        return plan.experts * (S.m_blocks * S.n_tiles), gl.to_tensor(S.m_blocks)
    else:
        row_tiles = gl.load(plan.starts + 2 * plan.experts)
        return row_tiles * S.n_tiles, row_tiles


@gluon.jit
def _locate(index: gl.tensor, m_tiles: gl.tensor, plan: Plan, S: gl.constexpr) -> Work:
    if S.weight_gradient:
        expert, index = index // (S.m_blocks * S.n_tiles), index % (S.m_blocks * S.n_tiles)
    # Go down a band of rows before moving right, so that a wave's operands stay in L2.
    band_top, index = index // (S.band * S.n_tiles) * S.band, index % (S.band * S.n_tiles)
    height = gl.minimum(m_tiles - band_top, S.band)
    m, n = band_top + index % height, index // height
    if S.weight_gradient:
        first_slab = gl.load(plan.starts + 2 * expert)
        steps = gl.load(plan.starts + 2 * expert + 2) - first_slab
        return Work(expert, m, n, m * 128, S.m - m * 128, first_slab, steps)
    else:
        record = plan.tiles + 3 * m
        expert, first_row, rows = gl.load(record), gl.load(record + 1), gl.load(record + 2)
        return Work(expert, m, n, first_row, rows, expert * S.k_blocks, gl.to_tensor(S.k_blocks))


@gluon.jit
def _advance(stage: gl.tensor, phase: gl.tensor, S: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    last = stage == S.stages - 1
    return gl.where(last, 0, stage + 1), gl.where(last, phase ^ 1, phase)


@gluon.jit
def _produce(descriptors: gl.tuple, ring: Ring, plan: Plan, S: gl.constexpr) -> None:
    a, a_scales, b = descriptors
    total, m_tiles = _count_work(plan, S)
    stage, phase = 0, 1
    for index in range(gl.program_id(0), total, gl.num_programs(0)):
        work = _locate(index, m_tiles, plan, S)
        for step in range(work.steps):
            slab = work.first_slab + step
            if S.weight_gradient:
                a_row, a_col = slab * S.m + work.first_row, 0
                scale_at = a_row
            else:
                # A part's last block may run into the next part, where it meets the weights' zero padding.
                a_row, a_col = work.first_row, step // S.k_part_blocks * S.k + step % S.k_part_blocks * 128
                scale_at = (step * plan.capacity + work.m) * 128
            mbarrier.wait(ring.empty.index(stage), phase)
            full = ring.full.index(stage)
            mbarrier.expect(full, STAGE_BYTES)
            _tma_load(a, [a_row, a_col], full, ring.a.index(stage))
            _tma_load(b, [slab * S.slab_rows + work.n * 256, 0], full, ring.b.index(stage))
            _tma_load(a_scales, [scale_at], full, ring.a_scales.index(stage))
            stage, phase = _advance(stage, phase, S)
    # The consumers always start one product ahead. Their last one reads this stage, and is thrown away.
    mbarrier.wait(ring.empty.index(stage), phase)
    mbarrier.arrive(ring.full.index(stage))


@gluon.jit
def _execute(INSTRUCTION: gl.constexpr) -> None:
    gl.inline_asm_elementwise(INSTRUCTION + " mov.b32 $0, 0;", "=r", [], gl.int32, False, 1)


@gluon.jit
def _await_turn(HALF: gl.constexpr) -> None:
    # Triton numbers its own barriers from 0, one a partition.
    _execute("bar.sync 14, 256;" if HALF == 0 else "bar.sync 15, 256;")


@gluon.jit
def _pass_turn(HALF: gl.constexpr) -> None:
    _execute("bar.arrive 15, 256;" if HALF == 0 else "bar.arrive 14, 256;")


@gluon.jit
def _start_product(
    ring: Ring, stage: gl.tensor, scratch: gl.tensor, SIDE: gl.constexpr, HALF: gl.constexpr
) -> gl.tensor:
    """The warpgroups take turns. Started together, their products would end together and leave a gap."""
    a, b = ring.a.index(stage).slice(HALF * 64, 64), ring.b.index(stage).slice(SIDE * 128, 128)
    _await_turn(HALF)
    pending = hopper.warpgroup_mma(a, b.permute((1, 0)), scratch, use_acc=False, is_async=True)
    _pass_turn(HALF)
    return pending


@gluon.jit
def _promote(total: gl.tensor, partial: gl.tensor, scales: gl.tensor) -> gl.tensor:
    # As plain arithmetic this sinks below the next product, which then needs 64 more registers and spills.
    operands = [partial, scales[:, None], total]
    return gl.inline_asm_elementwise("fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", operands, gl.float32, False, 1)


@gluon.jit
def _load_b_scales(b_scales: gl.tensor, work: Work, step: gl.tensor, S: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    at = b_scales + (work.first_slab + step) * S.n_blocks + 2 * work.n
    exists = step < work.steps
    return gl.load(at, exists), gl.load(at + 1, exists & (2 * work.n + 1 < S.n_blocks))


@gluon.jit
def _initial(
    bias: gl.tensor, probs: gl.tensor, work: Work, block: gl.tensor, HALF: gl.constexpr, S: gl.constexpr
) -> gl.tensor:
    """An accumulator's first value: zero, or the bias."""
    total = gl.zeros((64, 128), gl.float32, MMA)
    if bias is not None:
        cols = block % S.n_part_blocks * 128 + gl.arange(0, 128, BY_COLUMN)
        own = bias + (work.expert * S.n_parts + block // S.n_part_blocks) * S.n
        total += gl.load(own + cols, (cols < S.n) & (block < S.n_blocks), other=0.0).to(gl.float32)[None, :]
        if probs is not None:
            rows = HALF * 64 + gl.arange(0, 64, BY_ROW)
            total *= gl.load(probs + work.first_row + rows, rows < work.rows, other=0.0).to(gl.float32)[:, None]
    return total


@gluon.jit
def _store_rows(
    out: gl.tuple,
    staging: gl.shared_memory_descriptor,
    values: gl.tensor,
    work: Work,
    block: gl.tensor,
    HALF: gl.constexpr,
    S: gl.constexpr,
) -> None:
    if S.n_blocks % 2 == 0 or block < S.n_blocks:
        rounded = values.to(staging.dtype)
        tma.store_wait(0)
        staging.reshape((64, 128)).store(rounded)
        hopper.fence_async_shared()
        # See `_row_window`: the rows that belong to the next expert fall outside the middle dimension.
        rows = gl.minimum(gl.maximum(work.rows - HALF * 64, 0), 64)
        end = (work.first_row + HALF * 64 + rows) * S.n_parts + block // S.n_part_blocks
        _tma_store(out, [end, 64 - rows, block % S.n_part_blocks * 128], staging)


@gluon.jit
def _store_gradient(
    out: gl.tuple, values: gl.tensor, work: Work, block: gl.tensor, HALF: gl.constexpr, S: gl.constexpr
) -> None:
    if out.table is None:  # As in `members.member`, which Gluon cannot call.
        offset = work.expert.to(gl.int64) * out.stride
    else:
        offset = gl.multiple_of(gl.load(out.table + work.expert), out.alignment)
    rows = HALF * 64 + gl.arange(0, 64, gl.SliceLayout(1, WHOLE_LINES))[:, None]
    cols = gl.arange(0, 128, gl.SliceLayout(0, WHOLE_LINES))[None, :]
    target = out.first + (offset + work.first_row.to(gl.int64) * S.n + block * 128) + rows * S.n + cols
    inside = None if S.m % 128 == 0 and S.n % 256 == 0 else (rows < work.rows) & (cols < S.n - block * 128)
    values = gl.convert_layout(values, WHOLE_LINES)
    if not S.add:
        gl.store(target, values, inside)
    elif out.first.dtype.element_ty == gl.float32:
        # Each element has one writer, so this is reproducible. Unlike a load, it is not waited for.
        gl.atomic_add(target, values, inside, sem="relaxed")
    else:
        gl.store(target, values + gl.load(target, inside).to(gl.float32), inside)


@gluon.jit
def _consume(
    b_scales: gl.tensor,
    bias: gl.tensor,
    probs: gl.tensor,
    out: gl.tuple,
    staging: gl.shared_memory_descriptor,
    ring: Ring,
    plan: Plan,
    HALF: gl.constexpr,
    S: gl.constexpr,
) -> None:
    """One warpgroup's 64 rows, as a left and a right block of 128 columns.

    Between a product's end and the next one's start there is only the promotion. All else, the epilogue included,
    happens while a product runs, so the loop begins and ends with one in flight.
    """
    total, m_tiles = _count_work(plan, S)
    stage, phase = gl.to_tensor(0), gl.to_tensor(0)
    if HALF == 1:
        _pass_turn(HALF)
    mbarrier.wait(ring.full.index(stage), phase)
    pending = _start_product(ring, stage, gl.zeros((64, 128), gl.float32, MMA), 0, HALF)
    for index in range(gl.program_id(0), total, gl.num_programs(0)):
        work = _locate(index, m_tiles, plan, S)
        left_scale, right_scale = _load_b_scales(b_scales, work, 0, S)
        left = _initial(bias, probs, work, 2 * work.n, HALF, S)
        right = _initial(bias, probs, work, 2 * work.n + 1, HALF, S)
        for step in range(work.steps):
            row_scales = ring.a_scales.index(stage).slice(HALF * 64, 64).load(BY_ROW)
            left_scales, right_scales = row_scales * left_scale, row_scales * right_scale
            left_scale, right_scale = _load_b_scales(b_scales, work, step + 1, S)
            partial = hopper.warpgroup_mma_wait(0, (pending,))
            left = _promote(left, partial, left_scales)
            pending = _start_product(ring, stage, partial, 1, HALF)
            finished = stage
            stage, phase = _advance(stage, phase, S)
            mbarrier.wait(ring.full.index(stage), phase)
            partial = hopper.warpgroup_mma_wait(0, (pending,))
            right = _promote(right, partial, right_scales)
            pending = _start_product(ring, stage, partial, 0, HALF)
            mbarrier.arrive(ring.empty.index(finished))
        if not S.weight_gradient:
            _store_rows(out, staging, left, work, 2 * work.n, HALF, S)
            _store_rows(out, staging, right, work, 2 * work.n + 1, HALF, S)
        elif not S.add or work.steps > 0:
            _store_gradient(out, left, work, 2 * work.n, HALF, S)
            _store_gradient(out, right, work, 2 * work.n + 1, HALF, S)
    hopper.warpgroup_mma_wait(0, (pending,))
    if HALF == 0:
        _await_turn(HALF)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["experts", "capacity"], do_not_specialize_on_alignment=["probs"])
def gemm(
    a: tma.tensor_descriptor,
    a_scales: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    b_scales: gl.tensor,
    bias: gl.tensor,
    probs: gl.tensor,
    out: gl.tuple,
    tiles: gl.tensor,
    starts: gl.tensor,
    experts: gl.tensor,
    capacity: gl.tensor,
    S: gl.constexpr,
) -> None:
    """`out` is the output's descriptor or, for the weight gradient, the `Members` of its sink."""
    ring = Ring(
        gl.allocate_shared_memory(gl.float8e4nv, [S.stages, 128, 128], a.layout),
        gl.allocate_shared_memory(gl.float8e4nv, [S.stages, 256, 128], b.layout),
        gl.allocate_shared_memory(gl.float32, [S.stages, 128], a_scales.layout),
        gl.allocate_shared_memory(gl.int64, [S.stages, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [S.stages, 1], mbarrier.MBarrierLayout()),
    )
    for stage in gl.static_range(gl.constexpr(S.stages)):
        mbarrier.init(ring.full.index(stage), count=1)
        mbarrier.init(ring.empty.index(stage), count=2)
    if S.weight_gradient:
        upper: gl.constexpr = None
        lower: gl.constexpr = None
    else:
        upper = gl.allocate_shared_memory(out.dtype, [1, 64, 128], out.layout)
        lower = gl.allocate_shared_memory(out.dtype, [1, 64, 128], out.layout)
    plan = Plan(tiles, starts, experts, capacity)
    gl.warp_specialize(
        [
            (_consume, (b_scales, bias, probs, out, upper, ring, plan, gl.constexpr(0), S)),
            (_consume, (b_scales, bias, probs, out, lower, ring, plan, gl.constexpr(1), S)),
            (_produce, ((a, a_scales, b), ring, plan, S)),
        ],
        [4, 1],
        [240, 24],
    )
