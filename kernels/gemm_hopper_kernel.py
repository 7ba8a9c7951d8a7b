"""The block-scaled grouped GEMM on Hopper, in Gluon: one persistent main loop for all three products.

A program computes 128 x 256 outputs at a time. One warp feeds a ring of shared-memory stages by TMA. Two
warpgroups take 64 rows each, and promote every 128-deep product to FP32 while the other's product runs.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

MMA = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32]))
BY_ROW = gl.constexpr(gl.SliceLayout(1, MMA.value))
BY_COLUMN = gl.constexpr(gl.SliceLayout(0, MMA.value))
# Triton 3.9 renamed these.
_tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
_tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global

STAGE_BYTES = gl.constexpr(128 * 128 + 256 * 128 + 128 * 4)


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
def _count_work(schedule: gl.tuple, S: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Return the number of output tiles, and how many lie in one column."""
    _, starts, experts, _ = schedule
    if S.weight_gradient:
        return experts * (S.m_blocks * S.n_tiles), gl.to_tensor(S.m_blocks)
    else:
        row_tiles = gl.load(starts + 2 * experts)
        return row_tiles * S.n_tiles, row_tiles


@gluon.jit
def _locate(index: gl.tensor, m_tiles: gl.tensor, schedule: gl.tuple, S: gl.constexpr) -> Work:
    tiles, starts, _, _ = schedule
    if S.weight_gradient:
        expert, index = index // (S.m_blocks * S.n_tiles), index % (S.m_blocks * S.n_tiles)
    # Go down a band of rows before moving right, so that a wave's operands stay in L2.
    band_top, index = index // (S.band * S.n_tiles) * S.band, index % (S.band * S.n_tiles)
    height = gl.minimum(m_tiles - band_top, S.band)
    m, n = band_top + index % height, index // height
    if S.weight_gradient:
        first_slab = gl.load(starts + 2 * expert)
        steps = gl.load(starts + 2 * expert + 2) - first_slab
        return Work(expert, m, n, m * 128, S.m - m * 128, first_slab, steps)
    else:
        expert, first_row, rows = gl.load(tiles + 3 * m), gl.load(tiles + 3 * m + 1), gl.load(tiles + 3 * m + 2)
        return Work(expert, m, n, first_row, rows, expert * S.k_blocks, gl.to_tensor(S.k_blocks))


@gluon.jit
def _advance(stage: gl.tensor, phase: gl.tensor, S: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    last = stage == S.stages - 1
    return gl.where(last, 0, stage + 1), gl.where(last, phase ^ 1, phase)


@gluon.jit
def _sink(out: gl.tuple, expert: gl.tensor) -> gl.tensor:
    """`members.member`, which Gluon cannot call."""
    if out.table is None:
        offset = expert.to(gl.int64) * out.stride
    else:
        offset = gl.multiple_of(gl.load(out.table + expert), out.alignment)
    return out.first + offset


@gluon.jit
def _prefetch_sink(out: gl.tuple, work: Work, quarter: gl.tensor, S: gl.constexpr) -> None:
    """Bring 32 rows of the tile's sink into L2, so that the epilogue does not wait for memory."""
    lanes = gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0]))
    corner = _sink(out, work.expert) + work.first_row.to(gl.int64) * S.n + work.n * 256
    SIZE: gl.constexpr = out.first.dtype.element_ty.primitive_bitwidth // 8
    if S.prefetch == 1:
        rows = gl.minimum(quarter * 32 + lanes, work.rows - 1)
        size = gl.minimum(S.n - work.n * 256, 256) * SIZE
        gl.inline_asm_elementwise("cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0;", "=r,l,r", [corner + rows * S.n, size], gl.int32, False, 1)
    else:
        LINES: gl.constexpr = 2 * SIZE
        cols = gl.minimum(lanes % LINES * (128 // SIZE), S.n - work.n * 256 - 1)
        for step in range(LINES):
            rows = gl.minimum(quarter * 32 + step * (32 // LINES) + lanes // LINES, work.rows - 1)
            gl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [corner + rows * S.n + cols], gl.int32, False, 1)


@gluon.jit
def _produce(operands: gl.tuple, out: gl.tuple, ring: Ring, schedule: gl.tuple, S: gl.constexpr) -> None:
    a, a_scales, b = operands
    total, m_tiles = _count_work(schedule, S)
    stage, phase = 0, 1
    for index in range(gl.program_id(0), total, gl.num_programs(0)):
        work = _locate(index, m_tiles, schedule, S)
        for step in range(work.steps):
            slab = work.first_slab + step
            if S.weight_gradient:
                a_row, a_col = slab * S.m + work.first_row, 0
                scale_at = a_row
            else:
                # A part's last block may run into the next part, where it meets the weights' zero padding.
                a_row, a_col = work.first_row, step // S.k_part_blocks * S.k + step % S.k_part_blocks * 128
                scale_at = (step * schedule[3] + work.m) * 128
            mbarrier.wait(ring.empty.index(stage), phase)
            full = ring.full.index(stage)
            mbarrier.expect(full, STAGE_BYTES)
            _tma_load(a, [a_row, a_col], full, ring.a.index(stage))
            _tma_load(b, [slab * S.slab_rows + work.n * 256, 0], full, ring.b.index(stage))
            _tma_load(a_scales, [scale_at], full, ring.a_scales.index(stage))
            stage, phase = _advance(stage, phase, S)
            if S.add and S.prefetch > 0:
                quarter = step - gl.maximum(work.steps - S.lead, 0)
                if (quarter >= 0) & (quarter < 4):
                    _prefetch_sink(out, work, quarter, S)
    if S.rotate:
        mbarrier.wait(ring.empty.index(stage), phase)
        mbarrier.arrive(ring.full.index(stage))


@gluon.jit
def _named_barrier(INSTRUCTION: gl.constexpr, S: gl.constexpr) -> None:
    if S.turns:
        gl.inline_asm_elementwise(INSTRUCTION + " mov.b32 $0, 0;", "=r", [], gl.int32, False, 1)


@gluon.jit
def _await_turn(HALF: gl.constexpr, S: gl.constexpr) -> None:
    # Triton numbers its own barriers from 0, one a partition.
    _named_barrier("bar.sync 14, 256;" if HALF == 0 else "bar.sync 15, 256;", S)


@gluon.jit
def _pass_turn(HALF: gl.constexpr, S: gl.constexpr) -> None:
    _named_barrier("bar.arrive 15, 256;" if HALF == 0 else "bar.arrive 14, 256;", S)


@gluon.jit
def _multiply(a: gl.tensor, b: gl.shared_memory_descriptor, scratch: gl.tensor, HALF: gl.constexpr, S: gl.constexpr, TURN: gl.constexpr) -> gl.tensor:
    """Start a product. Issued together, both warpgroups' products would end together and leave a gap."""
    if TURN:
        _await_turn(HALF, S)
    pending = hopper.warpgroup_mma(a, b.permute((1, 0)), scratch, use_acc=False, is_async=True)
    if TURN:
        _pass_turn(HALF, S)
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
def _initial(extras: gl.tuple, work: Work, block: gl.tensor, HALF: gl.constexpr, S: gl.constexpr) -> gl.tensor:
    """An accumulator's first value: zero, or the bias."""
    total = gl.zeros((64, 128), gl.float32, MMA)
    if extras[0] is not None:
        cols = block % S.n_part_blocks * 128 + gl.arange(0, 128, BY_COLUMN)
        own = extras[0] + (work.expert * S.n_parts + block // S.n_part_blocks) * S.n
        total += gl.load(own + cols, (cols < S.n) & (block < S.n_blocks), other=0.0).to(gl.float32)[None, :]
        if extras[1] is not None:
            rows = HALF * 64 + gl.arange(0, 64, BY_ROW)
            total *= gl.load(extras[1] + work.first_row + rows, rows < work.rows, other=0.0).to(gl.float32)[:, None]
    return total


@gluon.jit
def _store_rows(out: gl.tuple, staging: gl.shared_memory_descriptor, values: gl.tensor, work: Work, block: gl.tensor, HALF: gl.constexpr, S: gl.constexpr) -> None:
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
def _store_gradient(out: gl.tuple, values: gl.tensor, work: Work, block: gl.tensor, HALF: gl.constexpr, S: gl.constexpr) -> None:
    if S.wide == 1:
        LAYOUT: gl.constexpr = gl.DistributedLinearLayout([[0, 1], [0, 2], [8, 0], [0, 16], [0, 32], [0, 64]], [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]], [], [64, 128])
    elif S.wide == 2:
        LAYOUT: gl.constexpr = gl.DistributedLinearLayout([[0, 1], [0, 2], [4, 0], [8, 0], [0, 32], [0, 64]], [[0, 4], [0, 8], [0, 16], [1, 0], [2, 0]], [[16, 0], [32, 0]], [], [64, 128])
    else:
        LAYOUT: gl.constexpr = MMA
    values = gl.convert_layout(values, LAYOUT)
    rows = HALF * 64 + gl.arange(0, 64, gl.SliceLayout(1, LAYOUT))[:, None]
    cols = block * 128 + gl.arange(0, 128, gl.SliceLayout(0, LAYOUT))[None, :]
    target = _sink(out, work.expert) + (work.first_row + rows).to(gl.int64) * S.n + cols
    inside = None if S.m % 128 == 0 and S.n % 256 == 0 else (rows < work.rows) & (cols < S.n)
    if not S.add:
        gl.store(target, values, inside)
    elif out.first.dtype.element_ty == gl.float32:
        # Each element has one writer, so this is reproducible. Unlike a load, it is not waited for.
        gl.atomic_add(target, values, inside, sem="relaxed")
    else:
        gl.store(target, values + gl.load(target, inside).to(gl.float32), inside)


@gluon.jit
def _consume(b_scales: gl.tensor, extras: gl.tuple, out: gl.tuple, staging: gl.shared_memory_descriptor, ring: Ring, schedule: gl.tuple, HALF: gl.constexpr, S: gl.constexpr) -> None:
    total, m_tiles = _count_work(schedule, S)
    stage, phase = 0, 0
    if HALF == 1:
        _pass_turn(HALF, S)
    for index in range(gl.program_id(0), total, gl.num_programs(0)):
        work = _locate(index, m_tiles, schedule, S)
        left_scale, right_scale = _load_b_scales(b_scales, work, 0, S)
        left = _initial(extras, work, 2 * work.n, HALF, S)
        right = _initial(extras, work, 2 * work.n + 1, HALF, S)
        partial = gl.zeros((64, 128), gl.float32, MMA)
        for step in range(work.steps):
            mbarrier.wait(ring.full.index(stage), phase)
            a, b = ring.a.index(stage).slice(HALF * 64, 64), ring.b.index(stage)
            if S.a_regs:
                a_op = a.load(gl.DotOperandLayout(0, MMA, 4))
            else:
                a_op = a
            pending = _multiply(a_op, b.slice(0, 128), partial, HALF, S, True)
            row_scales = ring.a_scales.index(stage).slice(HALF * 64, 64).load(BY_ROW)
            left_scales, right_scales = row_scales * left_scale, row_scales * right_scale
            left_scale, right_scale = _load_b_scales(b_scales, work, step + 1, S)
            partial = hopper.warpgroup_mma_wait(0, (pending,))
            left = _promote(left, partial, left_scales)
            pending = _multiply(a_op, b.slice(128, 128), partial, HALF, S, S.turns == 1)
            partial = hopper.warpgroup_mma_wait(0, (pending,))
            mbarrier.arrive(ring.empty.index(stage))
            right = _promote(right, partial, right_scales)
            stage, phase = _advance(stage, phase, S)
        if not S.weight_gradient:
            _store_rows(out, staging, left, work, 2 * work.n, HALF, S)
            _store_rows(out, staging, right, work, 2 * work.n + 1, HALF, S)
        elif not S.add or work.steps > 0:
            _store_gradient(out, left, work, 2 * work.n, HALF, S)
            _store_gradient(out, right, work, 2 * work.n + 1, HALF, S)
    if HALF == 0:
        _await_turn(HALF, S)
    tma.store_wait(0)


@gluon.jit
def _start(ring, stage, scratch, SIDE: gl.constexpr, HALF: gl.constexpr, S: gl.constexpr):
    a, b = ring.a.index(stage).slice(HALF * 64, 64), ring.b.index(stage).slice(SIDE * 128, 128)
    return _multiply(a, b, scratch, HALF, S, SIDE == 0 or S.turns == 1)


@gluon.jit
def _consume_rotated(b_scales: gl.tensor, extras: gl.tuple, out: gl.tuple, staging: gl.shared_memory_descriptor, ring: Ring, schedule: gl.tuple, HALF: gl.constexpr, S: gl.constexpr) -> None:
    total, m_tiles = _count_work(schedule, S)
    stage, phase = gl.to_tensor(0), gl.to_tensor(0)
    if HALF == 1:
        _pass_turn(HALF, S)
    mbarrier.wait(ring.full.index(stage), phase)
    pending = _start(ring, stage, gl.zeros((64, 128), gl.float32, MMA), 0, HALF, S)
    for index in range(gl.program_id(0), total, gl.num_programs(0)):
        work = _locate(index, m_tiles, schedule, S)
        left_scale, right_scale = _load_b_scales(b_scales, work, 0, S)
        left = _initial(extras, work, 2 * work.n, HALF, S)
        right = _initial(extras, work, 2 * work.n + 1, HALF, S)
        for step in range(work.steps):
            row_scales = ring.a_scales.index(stage).slice(HALF * 64, 64).load(BY_ROW)
            left_scales, right_scales = row_scales * left_scale, row_scales * right_scale
            left_scale, right_scale = _load_b_scales(b_scales, work, step + 1, S)
            partial = hopper.warpgroup_mma_wait(0, (pending,))
            left = _promote(left, partial, left_scales)
            pending = _start(ring, stage, partial, 1, HALF, S)
            done = stage
            stage, phase = _advance(stage, phase, S)
            mbarrier.wait(ring.full.index(stage), phase)
            partial = hopper.warpgroup_mma_wait(0, (pending,))
            right = _promote(right, partial, right_scales)
            pending = _start(ring, stage, partial, 0, HALF, S)
            mbarrier.arrive(ring.empty.index(done))
        if not S.weight_gradient:
            _store_rows(out, staging, left, work, 2 * work.n, HALF, S)
            _store_rows(out, staging, right, work, 2 * work.n + 1, HALF, S)
        elif not S.add or work.steps > 0:
            _store_gradient(out, left, work, 2 * work.n, HALF, S)
            _store_gradient(out, right, work, 2 * work.n + 1, HALF, S)
    hopper.warpgroup_mma_wait(0, (pending,))
    if HALF == 0:
        _await_turn(HALF, S)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["experts", "capacity"], do_not_specialize_on_alignment=["probs"])
def gemm(a, a_scales, b, b_scales, bias, probs, out, tiles, starts, experts, capacity, S: gl.constexpr) -> None:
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
    schedule = (tiles, starts, experts, capacity)
    gl.warp_specialize(
        [
            (_consume_rotated if S.rotate else _consume, (b_scales, (bias, probs), out, upper, ring, schedule, gl.constexpr(0), S)),
            (_consume_rotated if S.rotate else _consume, (b_scales, (bias, probs), out, lower, ring, schedule, gl.constexpr(1), S)),
            (_produce, ((a, a_scales, b), out, ring, schedule, S)),
        ],
        [4, 1],
        [232 if S.prefetch else 240, 40 if S.prefetch else 24],
    )
