"""Each GEMM against its twin, on the same codes and scales."""

import pytest
import torch

from moe_fp8.backends import select_backend
from moe_fp8.kernels import twin_gemm, twin_passes
from moe_fp8.kernels.layout import Copies, Factors, allocate_weights
from moe_fp8.recipes import RECIPES

from ..reference import UNALIGNED, relative_error
from .test_passes import SCALED_RECIPES, plan, wide_ranging

# Hopper's FP8 tensor cores keep about 14 bits while they sum one block. BF16 outputs round at 2e-3.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-3, torch.bfloat16: 3e-3}
LARGE = [2100, 0, 3000, 700, 1, 5000]  # More tiles than multiprocessors, so that programs loop.
MERGED = "blockwise", "tensorwise", "mxfp8"


@pytest.fixture(params=SCALED_RECIPES)
def recipe(request):
    return RECIPES[request.param]


@pytest.fixture
def gemm(kernel_device, recipe):
    return select_backend(recipe, kernel_device).gemm


def perturb(scales):
    """Any FP32 scale must do, not only powers of two."""
    if scales.dtype == torch.float32:
        scales.mul_(torch.rand_like(scales) + 0.5)


def operand(schedule, rows, cols, rowwise=None, columnwise=None, parts=1):
    x = wide_ranging(rows, cols)
    copies = Copies.allocate(x, x.shape, schedule, rowwise, columnwise, parts=parts)
    twin_passes.quantize(x, schedule, copies)
    result = copies.rowwise or copies.columnwise
    perturb(result.scales)
    if result.format.per_tensor:
        result.scales[schedule.starts[:, 1].diff() == 0] = torch.nan  # No kernel writes those of an empty expert.
    return result


@pytest.mark.parametrize(
    ("counts", "n", "k", "n_parts", "k_parts", "dtype", "bias"),
    [
        (UNALIGNED, 256, 256, 1, 1, torch.bfloat16, None),
        (UNALIGNED, 320, 64, 2, 1, torch.float32, "plain"),
        (UNALIGNED, 272, 320, 1, 2, torch.float16, "weighted"),
        ([1], 16, 16, 1, 1, torch.bfloat16, "weighted"),
        pytest.param(LARGE, 2880, 1408, 2, 1, torch.bfloat16, "plain", marks=pytest.mark.gpu),
        pytest.param(LARGE, 1856, 5760, 1, 2, torch.bfloat16, None, marks=pytest.mark.gpu),
    ],
)
def test_product(gemm, recipe, counts, n, k, n_parts, k_parts, dtype, bias):
    schedule, rows, experts = plan(counts), sum(counts), len(counts)
    a = operand(schedule, rows, k, (k_parts == 2 and recipe.gradient_rows) or recipe.rows, parts=k_parts)
    weights = allocate_weights(a.codes, recipe.weights, experts, n, k, n_parts, k_parts)
    if k_parts == 1:
        twin_passes.quantize_weights(wide_ranging(experts * n, k).view(-1, n, k) / 64, n_parts, weights, None)
    else:
        twin_passes.quantize_weights(wide_ranging(experts * k, n).view(-1, k, n) / 64, k_parts, None, weights)
    perturb(weights.scales)
    probs = torch.rand(rows, device=a.codes.device) if bias == "weighted" else None
    arguments = a, weights, schedule, dtype, wide_ranging(experts, n) if bias else None, probs
    ours, twins = gemm.product(*arguments), twin_gemm.product(*arguments)
    assert ours.dtype == dtype
    assert max(map(relative_error, ours.split(counts), twins.split(counts))) < TOLERANCE[dtype]
    assert torch.equal(ours, gemm.product(*arguments))


def columnwise_operands(recipe, schedule, rows, m, n):
    return operand(schedule, rows, m, None, recipe.gradient_columns), operand(
        schedule, rows, n, None, recipe.activation_columns
    )


@pytest.mark.parametrize(
    ("counts", "m", "n"),
    [(UNALIGNED, 128, 256), (UNALIGNED, 160, 272), pytest.param(LARGE, 2880, 1408, marks=pytest.mark.gpu)],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("add", [False, True])
def test_weight_gradient(gemm, recipe, counts, m, n, dtype, add):
    schedule, rows, experts = plan(counts), sum(counts), len(counts)
    grad, x = columnwise_operands(recipe, schedule, rows, m, n)
    buffers = []
    for module in (gemm, twin_gemm):
        # Unevenly spaced, with gaps that must stay as they are.
        buffer = torch.full((experts, m * n + 64), 7, dtype=dtype, device=x.codes.device)
        sinks = [buffer[e, e % 3 * 16 :][: m * n].view(m, n) for e in range(experts)]
        module.weight_gradient([Factors(grad, x, schedule)], sinks, add)
        assert sinks[counts.index(0)].eq(7 if add else 0).all()
        buffers.append(buffer)
    assert max(map(relative_error, *buffers)) < TOLERANCE[dtype]
    assert buffers[0][:, -32:].eq(7).all()


@pytest.mark.parametrize("recipe", [RECIPES["blockwise"]], ids=["blockwise"])
def test_sinks_of_any_alignment_and_spacing(gemm, recipe):
    """Each needs a kernel of its own, though the shapes are the same."""
    schedule = plan([5, 9, 130])
    grad, x = columnwise_operands(recipe, schedule, 144, 32, 16)
    expected = torch.empty(3, 32, 16, device=x.codes.device)
    twin_gemm.weight_gradient([Factors(grad, x, schedule)], expected, False)
    for starts in ([0, 512, 1024], [1024, 512, 0], [1, 513, 1025], [0, 515, 1030], [0, 1024, 512], [0, 1027, 512]):
        buffer = torch.zeros(1600, device=x.codes.device)
        sinks = [buffer[start:][:512].view(32, 16) for start in starts]
        gemm.weight_gradient([Factors(grad, x, schedule)], sinks, True)
        assert relative_error(torch.stack(sinks), expected) < TOLERANCE[torch.float32]


@pytest.mark.parametrize("recipe", map(RECIPES.get, MERGED), ids=MERGED)
@pytest.mark.parametrize(
    ("splits", "m", "n"),
    [
        ([[130, 0, 0], [1, 0, 9], [0, 0, 0]], 48, 144),
        pytest.param([LARGE, LARGE[::-1], [0, 0, 0, 0, 0, 9], LARGE], 2880, 1408, marks=pytest.mark.gpu),
    ],
)
def test_merged_weight_gradient(gemm, recipe, splits, m, n):
    factors = [Factors(*columnwise_operands(recipe, own := plan(counts), sum(counts), m, n), own) for counts in splits]
    ours, twins = torch.full((2, len(splits[0]), m, n), torch.nan, device=factors[0].x.codes.device)
    for add, calls in ((False, factors), (True, factors[:2])):
        gemm.weight_gradient(calls, ours, add)
        twin_gemm.weight_gradient(calls, twins, add)
        assert max(map(relative_error, ours, twins)) < TOLERANCE[torch.float32]
