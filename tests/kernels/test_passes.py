"""Each pass against its twin."""

import inspect

import pytest
import torch

from moe_fp8.activations import ACTIVATIONS, Activation
from moe_fp8.formats import FORMATS, Format
from moe_fp8.kernels import passes, twin_passes
from moe_fp8.kernels.groups import Even, Ragged, Schedule, count_blocks
from moe_fp8.kernels.layout import Copies, Delayed, allocate_transpose, allocate_weights
from moe_fp8.kernels.twin_copies import split_members
from moe_fp8.recipes import RECIPES

from ..conftest import KERNEL_DEVICE as DEVICE
from ..reference import UNALIGNED, assert_identical, relative_error

VECTOR, TILE = FORMATS["blockwise"], FORMATS["blockwise_2d"]
BOTH = (passes, twin_passes)
SCALED_RECIPES = [name for name, recipe in RECIPES.items() if recipe.rows and not recipe.delayed]
# Users may combine the fields of a format in other ways than the presets do.
ALL_FORMATS = {
    **FORMATS,
    "exact_64": Format("exact_64", (1, 64), torch.float8_e5m2, "exact"),
    "mxfp4": Format("mxfp4", (1, 32), torch.float4_e2m1fn_x2, "e8m0"),
    "e8m0_tile": Format("e8m0_tile", (128, 128), rule="e8m0"),
}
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


def allocate(x, groups, *arguments, **options):
    """`Copies.allocate`, with ones for scales: a twin writes those where a kernel writes nothing."""
    copies = Copies.allocate(x, x.shape, groups, *arguments, **options)
    for copy in filter(None, copies[:2]):
        for scales in (copy.scales, copy.tensor_scales):
            if scales is not None:
                scales.copy_(torch.ones(()))
    return copies


def assert_same_copies(ours, twins):
    for our_copy, twin_copy in zip(ours[:2], twins[:2], strict=True):
        if twin_copy:
            assert_identical(our_copy.scales, twin_copy.scales)
            assert_identical(our_copy.codes, twin_copy.codes)
            if twin_copy.format.two_level:
                assert_identical(our_copy.tensor_scales, twin_copy.tensor_scales)


def assert_quantize_is_bit_equal(x, groups, rowwise, columnwise):
    ours, twins = (allocate(x, groups, rowwise, columnwise) for _ in BOTH)
    passes.quantize(x, groups, ours)
    twin_passes.quantize(x, groups, twins)
    assert_same_copies(ours, twins)
    for transposed, copy in enumerate(ours[:2]):
        if copy:
            restored = torch.zeros_like(x), torch.zeros_like(x)
            for module, out in zip(BOTH, restored, strict=True):
                module.dequantize(copy, groups, out, bool(transposed))
            assert_identical(*restored)


def make_group(kind):
    if kind == "ragged":
        groups = Ragged((3, 0, 130, 5, 40), (150, 9, 33, 0, 128))
        return torch.cat([wide_ranging(*shape).flatten() for shape in zip(*groups, strict=True)]), groups
    if kind == "aligned ragged":
        return wide_ranging(1, 130 * 32 + 7 * 144).flatten(), Ragged((130, 7), (32, 144))
    if kind in ("even", "flat"):
        height, cols = (130, 160) if kind == "even" else (5, 1100)
        return wide_ranging(2 * height, cols), Even(2, height)
    x = wide_ranging(190, kind)
    x[147:] = torch.nan  # These rows belong to no member.
    return x, plan([17, 0, 130], rows=190)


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


@pytest.mark.parametrize("kind", [7, 160, 256, "even", "ragged", "aligned ragged"])
@pytest.mark.parametrize("name", ALL_FORMATS)
def test_quantize_and_dequantize_are_bit_equal(name, kind):
    assert_quantize_is_bit_equal(*make_group(kind), ALL_FORMATS[name], ALL_FORMATS[name])


@pytest.mark.parametrize("kind", [160, "flat", "ragged"])
@pytest.mark.parametrize("name", ALL_FORMATS)
def test_a_rowwise_copy_alone_is_bit_equal(name, kind):
    """It may take tiles of other shapes."""
    assert_quantize_is_bit_equal(*make_group(kind), ALL_FORMATS[name], None)


@pytest.mark.parametrize(
    ("rowwise", "columnwise"),
    [("blockwise", "blockwise_2d"), (None, "blockwise"), ("per_row", "nvfp4"), ("per_tensor", "per_tensor_e5m2")],
)
def test_copies_in_different_formats(rowwise, columnwise):
    assert_quantize_is_bit_equal(wide_ranging(633, 64), plan(UNALIGNED), FORMATS.get(rowwise), FORMATS[columnwise])


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(5000, 2880), (300, 40000), (70, 14336)], ids=str)
@pytest.mark.parametrize("name", FORMATS)
def test_large_inputs_are_bit_equal(name, shape):
    x, schedule = wide_ranging(*shape), plan([shape[0] - 33, 0, 33])
    assert_quantize_is_bit_equal(x, schedule, FORMATS[name], None)
    assert_quantize_is_bit_equal(x, schedule, FORMATS[name], FORMATS[name])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("name", FORMATS)
def test_quantize_is_bit_equal_at_the_edges_of_the_range(name, dtype):
    edge = torch.tensor(FORMATS[name].largest)
    amaxes = [0, 1e-44, 1e-39, 1e-37, 1e-36, 1e-23, 1e-9, 1, edge, edge.nextafter(edge * 2), edge.nextafter(edge * 0)]
    amaxes = torch.tensor([*amaxes, 6e4, 3e38, torch.inf, torch.nan])
    x = (2 * torch.rand(len(amaxes), 128) - 1).index_fill_(1, torch.tensor([5]), 1) * amaxes[:, None]
    assert_quantize_is_bit_equal(x.to(DEVICE, dtype), plan([1] * len(amaxes)), FORMATS[name], FORMATS[name])


@pytest.mark.parametrize("known", [[0.0, 0.0, 0.0], [0.5, 0.0, 0.0], [0.5, 1.0, 1e4]], ids=str)
def test_known_amaxes(known):
    x, schedule = make_group(160)
    x[20, 3] = torch.inf if all(known) else 1
    results = []
    for module in BOTH:
        delayed = Delayed(torch.tensor(known, device=DEVICE), torch.zeros(3, device=DEVICE), all(known))
        results.append(allocate(x, schedule, FORMATS["per_tensor"], FORMATS["per_tensor"], delayed=delayed))
        module.quantize(x, schedule, results[-1])
        assert_identical(delayed.observed, torch.stack([x[:17].abs().max(), x.new_zeros(()), x[17:147].abs().max()]))
    for copy in results[0][:2]:
        copy.scales[1] = results[1].rowwise.scales[1]  # No kernel writes the empty member's.
    assert_same_copies(*results)


def test_column_sums_and_row_dots():
    schedule, x = plan(UNALIGNED), wide_ranging(633, 160)
    probs, bias = torch.rand(633, device=DEVICE), wide_ranging(8, 160)
    results = []
    for module in BOTH:
        out, dots = allocate(x, schedule, column_sums=True), torch.full((2, 633), torch.nan, device=DEVICE)
        module.quantize(x, schedule, out, probs, bias, dots)
        sums = torch.ones(8, 160, device=DEVICE)
        module.sum_tiles(out.column_sums, schedule, sums, True)
        results.append((sums, dots))
    for ours, twins in zip(*results, strict=True):
        assert relative_error(ours, twins) < 1e-6


@pytest.mark.parametrize("name", SCALED_RECIPES)
def test_requantize_is_bit_equal(name):
    recipe, schedule, x = RECIPES[name], plan([17, 130]), wide_ranging(147, 160)
    saved = allocate(x, schedule, recipe.rows)
    twin_passes.quantize(x, schedule, saved)
    for format in {recipe.activation_columns, VECTOR}:
        ours, twins = (allocate_transpose(saved.rowwise, schedule, format) for _ in BOTH)
        passes.requantize(saved.rowwise, schedule, ours)
        twin_passes.requantize(saved.rowwise, schedule, twins)
        assert_same_copies(ours, twins)


def activation_results(module, activation, h, grad, probs, groups, format):
    """The values of the four copies, then what is summed before quantization."""
    sums = isinstance(groups, Schedule)
    forward, output = allocate(grad, groups, format), allocate(grad, groups, None, format)
    grad_h = allocate(h, groups, format, format, sums, activation.parts)
    if format is None:
        forward, output, grad_h = (
            c.unquantized(torch.zeros_like(x)) for c, x in ((forward, grad), (output, grad), (grad_h, h))
        )
    dots = h.new_empty(count_blocks(grad.shape[1]), len(grad)).float() if sums else None
    module.activate(h, probs, activation, groups, forward)
    module.activate_backward(grad, h, probs, activation, groups, grad_h, output, dots)
    values = []
    for copies, like, transposed in (
        (forward, grad, False),
        (output, grad, True),
        (grad_h, h, False),
        (grad_h, h, True),
    ):
        values.append(torch.zeros_like(like, dtype=torch.float32) if format else copies[transposed].codes)
        if format:
            module.dequantize(copies[transposed], groups, values[-1], transposed, copies.parts)
    return values, [dots.sum(0), grad_h.column_sums[: groups.starts[-1, 0]]] if sums else []


def assert_activation_matches(activation, dtype, format, groups, shape, tolerance):
    *rows, cols = shape
    h, grad = (3 * torch.randn(*rows, cols * parts).to(DEVICE, dtype) for parts in (activation.parts, 1))
    split_members(h, groups, activation.parts)[0][0, :2] = torch.tensor([-200.0, -1e4])
    probs = torch.rand(rows, device=DEVICE) if rows else None
    ours, twins = (activation_results(module, activation, h, grad, probs, groups, format) for module in BOTH)
    assert max(map(relative_error, ours[0], twins[0])) < tolerance
    assert max(map(relative_error, ours[1], twins[1]), default=0) < 2e-5


# The kernels' exponential is approximate, which now and then moves a value to the next FP8 code.
@pytest.mark.parametrize("name", ALL_ACTIVATIONS)
@pytest.mark.parametrize(
    ("dtype", "format", "tolerance"), [(torch.float32, None, 2e-5), (torch.bfloat16, VECTOR, 3e-3)]
)
def test_activation_and_its_gradient(name, dtype, format, tolerance):
    assert_activation_matches(ALL_ACTIVATIONS[name], dtype, format, plan([130, 0, 9]), (139, 160), tolerance)


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_is_bit_equal_after_an_exact_activation(name, ragged):
    groups, shape = (
        (Ragged((130, 0, 9), (21, 5, 144)), (130 * 21 + 9 * 144,)) if ragged else (plan([130, 0, 9]), (139, 144))
    )
    assert_activation_matches(ACTIVATIONS["reglu"], torch.bfloat16, FORMATS[name], groups, shape, 1e-30)


@pytest.mark.parametrize("name", ["reglu", "relu"])
@pytest.mark.parametrize(
    "cols", [144, pytest.param(14336, marks=pytest.mark.gpu), pytest.param(20000, marks=pytest.mark.gpu)]
)
def test_whole_rows_of_an_activations_gradient_are_bit_equal(name, cols):
    activation, schedule, probs = ACTIVATIONS[name], plan([13, 0, 9]), torch.rand(22, device=DEVICE)
    h, grad = wide_ranging(22, activation.parts * cols), wide_ranging(22, cols)
    results = []
    for module in BOTH:
        copies = (
            allocate(h, schedule, FORMATS["per_row"], parts=activation.parts),
            allocate(grad, schedule, FORMATS["per_row"]),
        )
        dots = torch.full((count_blocks(cols), 22), torch.nan, device=DEVICE)
        module.activate_backward(grad, h, probs, activation, schedule, *copies, dots)
        results.append((*copies, dots.sum(0)))
    for ours, twins in zip(*(result[:2] for result in results), strict=True):
        assert_same_copies(ours, twins)
    assert relative_error(results[0][2], results[1][2]) < 2e-5


@pytest.mark.parametrize(("n", "k", "parts"), [(256, 128, 1), (320, 144, 2), (32, 16, 2)])
@pytest.mark.parametrize(
    ("recipe", "layout"),
    [("blockwise", "reversed"), ("blockwise", "scattered"), *((name, "stacked") for name in SCALED_RECIPES)],
)
def test_weight_quantize_is_bit_equal(n, k, parts, recipe, layout):
    buffer = wide_ranging(5 * n, k).flatten()
    starts = {"reversed": [2 * n * k, n * k, 0], "scattered": [3, 3 * n * k, n * k + 10]}
    weights = buffer[: 3 * n * k].view(3, n, k)
    if layout in starts:
        weights = [buffer[start : start + n * k].view(n, k) for start in starts[layout]]
    results = []
    for module in BOTH:
        results.append(
            [
                allocate_weights(buffer, RECIPES[recipe].weights, 3, *shape)
                for shape in ((n, k, parts, 1), (k, n, 1, parts))
            ]
        )
        module.quantize_weights(weights, parts, *results[-1])
    for ours, twins in zip(*results, strict=True):
        assert_identical(ours.codes, twins.codes)
        assert_identical(ours.scales, twins.scales)


@pytest.mark.parametrize(
    ("tokens", "k", "experts"), [(0, 2, 3), (1, 1, 1), (150, 3, 70), pytest.param(20001, 8, 384, marks=pytest.mark.gpu)]
)
def test_sorting_and_combining_are_bit_equal(tokens, k, experts):
    ids, weights = torch.randint(experts + 1, (tokens, k), device=DEVICE), torch.rand(tokens, k, device=DEVICE)
    ours, twins = ([*routes, *rest] for routes, *rest in (module.sort_pairs(ids, weights, experts) for module in BOTH))
    assert all(map(torch.equal, ours, twins))
    schedule, rows = twin_passes.make_schedule(twins[2], tokens * k), wide_ranging(tokens * k, 1040)
    rows[twins[2].sum() :] = torch.nan
    assert_identical(*(module.combine(rows, twins[1], schedule) for module in BOTH))


@pytest.mark.parametrize("name", ["blockwise", "per_row", "mxfp8"])
def test_gathering_is_bit_equal(name):
    x, schedule, format = wide_ranging(40, 160), plan([17, 0, 130]), FORMATS[name]
    sources, tokens = torch.randint(40, (147,), device=DEVICE).int(), allocate(x, Even(1, 40), format)
    twin_passes.quantize(x, Even(1, 40), tokens)
    expected, transposed = allocate(x[sources], schedule, format), allocate(x[sources], schedule, None, TILE)
    twin_passes.quantize(x[sources], schedule, expected)
    twin_passes.requantize(expected.rowwise, schedule, transposed)
    for module in BOTH:
        fused, moved, columns = (
            allocate(x[sources], schedule, *formats) for formats in ([format], [format], [None, TILE])
        )
        module.quantize(x, schedule, fused, sources=sources)
        module.gather(tokens.rowwise, sources, schedule, moved)
        module.requantize(tokens.rowwise, schedule, columns, sources)
        for ours, twins in ((fused, expected), (moved, expected), (columns, transposed)):
            assert_same_copies(ours, twins)


def test_zero_tail():
    out = torch.ones(2000, 2064, device=DEVICE)
    passes.zero_tail(out, plan([100, 200], rows=2000))
    assert out[:300].eq(1).all()
    assert not out[300:].any()
