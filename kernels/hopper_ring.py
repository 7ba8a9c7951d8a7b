"""The Hopper GEMM's work list, and the warp that feeds a ring of shared-memory stages by TMA.

`S` is the `gemm_hopper.Shape` that the kernel is compiled for.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

_tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared  # Triton 3.9 renamed it.

CODE_BYTES = gl.constexpr(128 * 128 + 256 * 128)


class Plan(NamedTuple):
    """A `Schedule`, with its sizes. See `hopper_merge` for that of a merged weight gradient."""

    tiles: gl.tensor
    starts: gl.tensor
    experts: gl.tensor
    capacity: gl.tensor


class Ring(NamedTuple):
    a: gl.shared_memory_descriptor
    b: gl.shared_memory_descriptor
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
def count_work(plan: Plan, S: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Return the number of output tiles, and how many lie in one column."""
    if S.weight_gradient:
        return plan.experts * (S.m_blocks * S.n_tiles), gl.to_tensor(S.m_blocks)
    else:
        row_tiles = gl.load(plan.starts + 2 * plan.experts)
        return row_tiles * S.n_tiles, row_tiles


@gluon.jit
def locate(index: gl.tensor, m_tiles: gl.tensor, plan: Plan, S: gl.constexpr) -> Work:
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
def advance(stage: gl.tensor, phase: gl.tensor, S: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    last = stage == S.stages - 1
    return gl.where(last, 0, stage + 1), gl.where(last, phase ^ 1, phase)


@gluon.jit
def produce(
    codes: gl.tuple,
    a_scales: tma.tensor_descriptor,
    scale_ring: gl.shared_memory_descriptor,
    ring: Ring,
    plan: Plan,
    S: gl.constexpr,
) -> None:
    total, m_tiles = count_work(plan, S)
    stage, phase = 0, 1
    for index in range(gl.program_id(0), total, gl.num_programs(0)):
        work = locate(index, m_tiles, plan, S)
        for CALL in gl.static_range(gl.constexpr(S.calls)):
            first_slab, steps, skipped = work.first_slab, work.steps, 0
            if S.calls > 1:
                record = plan.tiles + 3 * (work.expert * S.calls + CALL)
                first_slab, steps, skipped = gl.load(record), gl.load(record + 1), gl.load(record + 2)
            for step in range(steps):
                slab = first_slab + step
                if S.weight_gradient:
                    a_row, a_col = slab * S.m + work.first_row, 0
                    scale_at = a_row + skipped * S.m
                else:
                    # A part's last block may run into the next part, where it meets the weights' zero padding.
                    a_row, a_col = work.first_row, step // S.k_part_blocks * S.k + step % S.k_part_blocks * 128
                    scale_at = (step * plan.capacity + work.m) * 128
                mbarrier.wait(ring.empty.index(stage), phase)
                full = ring.full.index(stage)
                mbarrier.expect(full, CODE_BYTES + 128 * 4 if S.block_scaled else CODE_BYTES)
                _tma_load(codes[2 * CALL], [a_row, a_col], full, ring.a.index(stage))
                _tma_load(codes[2 * CALL + 1], [slab * S.slab_rows + work.n * 256, 0], full, ring.b.index(stage))
                if S.block_scaled:
                    _tma_load(a_scales, [scale_at], full, scale_ring.index(stage))
                stage, phase = advance(stage, phase, S)
    if S.block_scaled:  # Its consumers start one product ahead. Their last one reads this stage, and is thrown away.
        mbarrier.wait(ring.empty.index(stage), phase)
        mbarrier.arrive(ring.full.index(stage))
