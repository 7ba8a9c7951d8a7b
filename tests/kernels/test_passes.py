"""Each pass against its twin."""

import inspect

import pytest
import torch

from moe_fp8.activations import ACTIVATIONS, Activation
from moe_fp8.kernels import passes, twin_passes
from moe_fp8.kernels.layout import Copies, Scaling, allocate_weights, count_blocks

from ..conftest import KERNEL_DEVICE as DEVICE
from ..reference import UNALIGNED, assert_identical, relative_error

VECTOR, TILE, NONE = Scaling.VECTOR, Scaling.TILE, Scaling.NONE
BOTH = (passes, twin_passes)
ALL_ACTIVATIONS = {
    **ACTIVATIONS,
    "clamped": Activation("quick_gelu", gated=True, offset=1.0, clamp=1.0),
    "situ": Activation("silu", gated=True, soft_clamp=2.0, up_soft_clamp=300.0),
    "soft_squared_relu": Activation("squared_relu", soft_clamp=2.0),
}


def plan(counts, rows=None):
    return twin_passes.make_schedule(torch.tensor(counts, device=DEVICE), rows or sum(counts))


def wide_ranging(rows, cols, dtype=torch.bfloat16):
    """Neighbouring rows and columns differ in size, so that a scale in the wrong place shows."""
    sizes = 2 ** (8 * torch.rand(rows, 1) + 4 * torch.rand(cols) - 6)
    return (torch.randn(rows, cols) * sizes).to(DEVICE, dtype)


def assert_same_copies(ours, twins, schedule):
    tiles, rows = schedule.starts[-1].tolist()
    if twins.rowwise:
        slots = tiles * (1 if twins.rowwise.scaling is TILE else 128)
        assert_identical(ours.rowwise.codes[:rows], twins.rowwise.codes[:rows])
        assert_identical(ours.rowwise.scales[:, :slots], twins.rowwise.scales[:, :slots])
    if twins.columnwise:
        assert_identical(ours.columnwise.codes[:tiles], twins.columnwise.codes[:tiles])
        assert_identical(ours.columnwise.scales[:tiles], twins.columnwise.scales[:tiles])


@pytest.mark.parametrize("name", passes.__all__)
def test_twins_have_the_same_parameters(name):
    assert inspect.signature(getattr(passes, name)) == inspect.signature(getattr(twin_passes, name))


@pytest.mark.parametrize(
    ("counts", "rows"),
    [(UNALIGNED, 633), ([0], 0), ([0, 0, 0], 40), ([100, 200], 512), ([3, 0, 130] * 100, 13300), ([20000, 1], 20001)],
)
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_schedule(counts, rows, dtype):
    ours, twins = (module.make_schedule(torch.tensor(counts, dtype=dtype, device=DEVICE), rows) for module in BOTH)
    assert torch.equal(ours.tiles, twins.tiles)
    assert torch.equal(ours.starts, twins.starts)


@pytest.mark.parametrize("cols", [7, 64, 160, 256])
@pytest.mark.parametrize(("rowwise", "columnwise"), [(VECTOR, VECTOR), (VECTOR, TILE), (TILE, TILE), (None, VECTOR)])
def test_quantize_is_bit_equal(cols, rowwise, columnwise):
    schedule, x = plan(UNALIGNED, rows=700), wide_ranging(700, cols)
    x[633:] = torch.nan
    ours, twins = (Copies.allocate(x, cols, schedule, rowwise, columnwise) for _ in BOTH)
    passes.quantize(x, schedule, ours)
    twin_passes.quantize(x, schedule, twins)
    assert_same_copies(ours, twins, schedule)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_quantize_is_bit_equal_at_the_edges_of_the_range(dtype):
    edge = torch.tensor(448.0)
    amaxes = [0, 1e-44, 1e-39, 1e-37, 1e-36, 1e-23, 1e-9, 1, edge, edge.nextafter(edge * 2), edge.nextafter(edge * 0)]
    amaxes = torch.tensor([*amaxes, 6e4, 3e38, torch.inf, torch.nan])
    x = (2 * torch.rand(len(amaxes), 128) - 1).index_fill_(1, torch.tensor([5]), 1) * amaxes[:, None]
    x, schedule = x.to(DEVICE, dtype), plan([1] * len(amaxes))
    ours, twins = (Copies.allocate(x, 128, schedule, VECTOR, TILE) for _ in BOTH)
    passes.quantize(x, schedule, ours)
    twin_passes.quantize(x, schedule, twins)
    assert_same_copies(ours, twins, schedule)


def test_column_sums_and_row_dots():
    schedule, x = plan(UNALIGNED), wide_ranging(633, 160)
    probs, bias = torch.rand(633, device=DEVICE), wide_ranging(8, 160)
    results = []
    for module in BOTH:
        out, dots = Copies.allocate(x, 160, schedule, column_sums=True), torch.zeros(2, 633, device=DEVICE)
        module.quantize(x, schedule, out, probs, bias, dots)
        sums = torch.ones(8, 160, device=DEVICE)
        module.sum_tiles(out.column_sums, schedule, sums, True)
        results.append((sums, dots))
    for ours, twins in zip(*results, strict=True):
        assert relative_error(ours, twins) < 1e-6


def test_requantize_is_bit_equal():
    schedule, x = plan(UNALIGNED), wide_ranging(633, 160)
    saved = Copies.allocate(x, 160, schedule, VECTOR)
    twin_passes.quantize(x, schedule, saved)
    ours, twins = (Copies.allocate(x, 160, schedule, columnwise=TILE) for _ in BOTH)
    passes.requantize(saved.rowwise, schedule, ours)
    twin_passes.requantize(saved.rowwise, schedule, twins)
    assert_same_copies(ours, twins, schedule)


def activation_results(module, activation, h, grad, probs, schedule, vector, tile):
    (rows, width), parts = grad.shape, activation.parts
    forward = Copies.allocate(h, width, schedule, vector)
    module.activate(h, probs, activation, schedule, forward)
    grad_h = Copies.allocate(h, parts * width, schedule, vector, vector, True, parts)
    output, dots = Copies.allocate(h, width, schedule, None, tile), h.new_zeros(count_blocks(width), rows).float()
    module.activate_backward(grad, h, probs, activation, schedule, grad_h, output, dots)
    operands = [(forward.rowwise, 1), (output.columnwise, 1), (grad_h.rowwise, parts), (grad_h.columnwise, parts)]
    values = [x.codes if x.scales is None else twin_passes.dequantize(x, schedule, rows, n) for x, n in operands]
    return values, [dots, grad_h.column_sums[: schedule.starts[-1, 0]]]


@pytest.mark.parametrize("name", ALL_ACTIVATIONS)
@pytest.mark.parametrize(
    # The kernels' exponential is approximate, which now and then moves a value to the next FP8 code.
    ("dtype", "scalings", "tolerance"),
    [(torch.float32, (NONE, NONE), 2e-5), (torch.bfloat16, (VECTOR, TILE), 3e-3)],
)
def test_activation_and_its_gradient(name, dtype, scalings, tolerance):
    activation, schedule = ALL_ACTIVATIONS[name], plan([130, 0, 9])
    h, grad = (3 * torch.randn(139, 160 * parts).to(DEVICE, dtype) for parts in (activation.parts, 1))
    h[0, :2] = torch.tensor([-200.0, -1e4])
    probs = torch.rand(139, device=DEVICE)
    ours, twins = (activation_results(module, activation, h, grad, probs, schedule, *scalings) for module in BOTH)
    assert max(map(relative_error, ours[0], twins[0])) < tolerance
    assert max(map(relative_error, ours[1], twins[1])) < 2e-5


@pytest.mark.parametrize(("n", "k", "parts"), [(256, 128, 1), (320, 144, 2), (32, 16, 2)])
@pytest.mark.parametrize("layout", ["stacked", "reversed", "scattered"])
def test_weight_quantize_is_bit_equal(n, k, parts, layout):
    buffer = wide_ranging(5 * n, k).flatten()
    starts = {"reversed": [2 * n * k, n * k, 0], "scattered": [3, 3 * n * k, n * k + 10]}
    weights = buffer[: 3 * n * k].view(3, n, k)
    if layout in starts:
        weights = [buffer[start : start + n * k].view(n, k) for start in starts[layout]]
    results = []
    for module in BOTH:
        results.append([allocate_weights(buffer, 3, n, k, parts, 1), allocate_weights(buffer, 3, k, n, 1, parts)])
        module.quantize_weights(weights, parts, *results[-1])
    for ours, twins in zip(*results, strict=True):
        assert_identical(ours.codes, twins.codes)
        assert_identical(ours.scales, twins.scales)


def test_zero_tail():
    out = torch.ones(2000, 2064, device=DEVICE)
    passes.zero_tail(out, plan([100, 200], rows=2000))
    assert out[:300].eq(1).all()
    assert not out[300:].any()
