"""The Hopper GEMM's consumers under block scales.

Two warpgroups take 64 rows each, and promote every 128-deep product to FP32 while the other's product runs.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from .hopper_epilogue import BY_ROW, MMA, bias_block, store_block
from .hopper_ring import Ring, advance, operands
from .hopper_work import NO_MORE, Work, count_stages, receive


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
    a, b = operands(ring, stage, HALF)
    _await_turn(HALF)
    pending = hopper.warpgroup_mma(a, b.slice(SIDE * 128, 128).permute((1, 0)), scratch, use_acc=False, is_async=True)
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
    return gl.load(at, exists, other=0.0), gl.load(at + 1, exists & (2 * work.n + 1 < S.n_blocks), other=0.0)


@gluon.jit
def consume(
    a_scales: gl.shared_memory_descriptor,
    b_scales: gl.tensor,
    bias: gl.tensor,
    probs: gl.tensor,
    out: gl.tuple,
    staging: gl.shared_memory_descriptor,
    ring: Ring,
    HALF: gl.constexpr,
    S: gl.constexpr,
) -> None:
    """One warpgroup's 64 rows, as a left and a right block of 128 columns.

    Between a product's end and the next one's start there is only the promotion. All else, the epilogue included,
    happens while a product runs, so the loop begins and ends with one in flight.
    """
    stage, phase = gl.to_tensor(0), gl.to_tensor(0)
    if HALF == 1:
        _pass_turn(HALF)
    mbarrier.wait(ring.full.index(stage), phase)
    pending = _start_product(ring, stage, gl.zeros((64, 128), gl.float32, MMA), 0, HALF)
    left_scale, right_scale = _load_b_scales(b_scales, receive(ring.board, stage), 0, S)
    while receive(ring.board, stage).steps != NO_MORE:
        work = receive(ring.board, stage)
        left = bias_block(bias, probs, work, 2 * work.n, HALF, S)
        right = bias_block(bias, probs, work, 2 * work.n + 1, HALF, S)
        for step in range(count_stages(work, S)):
            row_scales = a_scales.index(stage).slice(HALF * 64, 64).load(BY_ROW)
            left_scales, right_scales = row_scales * left_scale, row_scales * right_scale
            left_scale, right_scale = _load_b_scales(b_scales, work, step + 1, S)
            partial = hopper.warpgroup_mma_wait(0, (pending,))
            left = _promote(left, partial, left_scales)
            pending = _start_product(ring, stage, partial, 1, HALF)
            finished = stage
            stage, phase = advance(stage, phase, S)
            mbarrier.wait(ring.full.index(stage), phase)
            partial = hopper.warpgroup_mma_wait(0, (pending,))
            right = _promote(right, partial, right_scales)
            pending = _start_product(ring, stage, partial, 0, HALF)
            mbarrier.arrive(ring.empty.index(finished))
        left_scale, right_scale = _load_b_scales(b_scales, receive(ring.board, stage), 0, S)
        store_block(out, staging, left, work, 2 * work.n, HALF, S)
        store_block(out, staging, right, work, 2 * work.n + 1, HALF, S)
    hopper.warpgroup_mma_wait(0, (pending,))
    if HALF == 0:
        _await_turn(HALF)
    tma.store_wait(0)
