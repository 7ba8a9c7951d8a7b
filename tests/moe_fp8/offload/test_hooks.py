"""What comes back is what was saved, whatever the tensor and whenever the copies run."""

import contextlib
import functools
import gc
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import moe_fp8
from moe_fp8.recipes import RECIPES

everything = functools.partial(moe_fp8.offload_activations, everything=True, min_bytes=1024)
late_and_early = pytest.mark.parametrize("link", ["late", "early"], indirect=True)
SIZE = 64 * 64 * 4


def gradients(function, context, modules=()):
    torch.manual_seed(1)
    x = torch.randn(64, 64, requires_grad=True)
    with context as report:
        loss = function(x).float().sum()
    leaves = [x, *(parameter for module in modules for parameter in module.parameters())]
    for leaf in leaves:
        leaf.grad = None
    loss.backward()
    return [loss, *(leaf.grad for leaf in leaves)], report


def compare(function, *modules, **options):
    expected, _ = gradients(function, contextlib.nullcontext(), modules)
    actual, report = gradients(function, everything(**options), modules)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    return report


class Keep(torch.autograd.Function):
    """Saves any tensors, and hands them to `seen` in backward."""

    @staticmethod
    def forward(ctx, x, seen, tensors):
        ctx.save_for_backward(*tensors)
        ctx.seen = seen
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.seen.extend(ctx.saved_tensors)
        return grad, None, None


def round_trip(make):
    seen = []
    with everything() as report:
        y = Keep.apply(torch.ones((), requires_grad=True), seen, make())
    y.backward()
    return seen, report


@late_and_early
@pytest.mark.parametrize("recipe", [name for name in RECIPES if name != "delayed"])
def test_experts_among_other_layers_are_bit_equal(link, recipe):
    experts, dense = moe_fp8.GroupedExperts(3, 64, 32, bias=True, recipe=recipe), nn.Linear(64, 64)

    def model(x):
        for _ in range(2):
            x = experts(F.layer_norm(dense(x), (64,)), [40, 0, 24], x[:, 0].sigmoid())
        return x

    report = compare(model, experts, dense)
    assert report.moved_bytes >= 2 * 2 * SIZE
    assert report.fetched_bytes >= 2 * 2 * SIZE


VIEWS = {
    "transposed": (lambda t: [t.T], SIZE),
    "twice": (lambda t: [t, t, t.view(-1), t[3:40]], SIZE),
    "columns": (lambda t: t.chunk(4, dim=1), SIZE),
    "rows": (lambda t: t.chunk(4), SIZE),
    "unaligned rows": (lambda t: [t.view(-1)[133:1133]], 4 * 1005),
    "expanded": (lambda t: [t[:8].expand(100, 8, 64)], SIZE // 8),
    "expanded and small": (lambda t: [t[0].expand(1000, 64)], 0),
    "FP8": (lambda t: [t.to(torch.float8_e4m3fn)], SIZE // 4),
    "bool": (lambda t: [t > 0], SIZE // 4),
    "complex": (lambda t: [t.view(torch.complex64)], SIZE),
    "conjugate": (lambda t: [t.view(torch.complex64).conj()], 0),
    "empty": (lambda t: [t[:0]], 0),
}


@pytest.mark.parametrize("name", VIEWS)
def test_views_keep_their_layout_and_move_once(link, name):
    (make, size), source = VIEWS[name], torch.randn(64, 64)
    seen, report = round_trip(lambda: make(source.clone()))
    assert report.moved_bytes == report.fetched_bytes == size
    for actual, expected in zip(seen, make(source), strict=True):
        assert (actual.dtype, actual.stride()) == (expected.dtype, expected.stride())
        assert actual.data_ptr() % 64 == expected.data_ptr() % 64
        assert actual.tolist() == expected.tolist()


def test_halves_saved_by_different_operations_move_once(link):
    def swiglu(x):
        gate, up = (2 * x).chunk(2, dim=1)
        return F.silu(gate) * up

    assert compare(swiglu).moved_bytes == SIZE + SIZE // 2


@pytest.mark.parametrize("link", ["early"], indirect=True)
def test_columns_that_are_written_one_after_another_are_not_taken_for_one_tensor(link):
    def gates(x):
        first, second = (2 * x).unsafe_chunk(2, dim=1)
        return first.sigmoid_() + second.sigmoid_()

    assert compare(gates).moved_bytes


def test_a_quantized_tensor_moves_as_codes_and_scales(link):
    source = torch.randn(512, 128)
    (seen,), report = round_trip(lambda: [moe_fp8.quantize(source, "blockwise")])
    assert report.moved_bytes == report.fetched_bytes == 512 * (128 + 4)
    assert isinstance(seen, moe_fp8.QuantizedTensor)
    assert torch.equal(seen.dequantize(), moe_fp8.quantize(source, "blockwise").dequantize())


def test_other_subclasses_and_layouts_stay(link):
    class Special(torch.Tensor):
        pass

    source = torch.randn(64, 64)
    seen, report = round_trip(lambda: [source.clone().as_subclass(Special), source.to_sparse(), source.to_mkldnn()])
    assert report.sent_bytes == 0
    assert all(torch.equal(tensor.to_dense(), source) for tensor in seen)


@pytest.mark.parametrize("frozen", [False, True])
def test_parameters_and_their_views_stay(link, frozen):
    weight = nn.Parameter(torch.randn(64, 64), requires_grad=not frozen)
    assert round_trip(lambda: [weight, weight.T, weight[:32]])[1].sent_bytes == 0


def test_the_weights_that_autocast_caches_stay(link):
    dense = nn.Linear(64, 256)
    report = compare(torch.autocast("cpu")(dense), dense)
    assert report.moved_bytes == SIZE // 2


def test_a_tensor_that_its_owner_keeps_is_not_fetched_nor_sent_again(link):
    table = torch.randn(64, 64)
    reports = [round_trip(lambda: [table.T])[1] for _ in range(2)]
    assert [(report.sent_bytes, report.fetched_bytes) for report in reports] == [(SIZE, 0), (0, 0)]


@pytest.mark.parametrize("kind", ["moved", "small", "quantized"])
@pytest.mark.parametrize("when", ["inside", "after"])
def test_a_change_in_place_is_an_error_as_without_offloading(link, kind, when):
    saved = torch.randn(4 if kind == "small" else 128, 16)
    saved = moe_fp8.quantize(saved, "blockwise") if kind == "quantized" else saved
    with everything():
        y = Keep.apply(torch.ones((), requires_grad=True), [], [saved])
        if when == "inside":
            saved.mul_(2)
    if when == "after":
        saved.mul_(2)
    del saved
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


def test_a_storage_that_its_owner_frees_and_fills_again_is_read_in_place(link):
    source, seen = torch.randn(64, 64), []
    saved = source.clone()
    with everything():
        y = Keep.apply(torch.ones((), requires_grad=True), seen, [saved])
        saved.untyped_storage().resize_(0)
    saved.untyped_storage().resize_(SIZE)
    saved.data.copy_(source)
    del saved
    y.backward()
    assert torch.equal(seen[0], source)


def chain(x, layers=4):
    for _ in range(layers):
        x = (x + 1).sin()
    return x


@late_and_early
def test_micro_batches_of_changing_sizes_in_any_order_and_the_pool_levels_off(link):
    chance, flying, sizes = random.Random(0), [], []
    for _ in range(100):
        x = torch.randn(chance.randint(100, 200), 16, requires_grad=True)
        with everything() as report:
            flying.append((x, chain(x).sum()))
        if len(flying) == 3:
            x, loss = flying.pop(chance.randrange(3))
            if chance.random() < 0.8:  # Otherwise the graph is dropped.
                assert torch.equal(*(torch.autograd.grad(y, x)[0] for y in (loss, chain(x).sum())))
            del loss
        sizes.append(report.pinned_bytes)
    assert sizes[40] == sizes[-1] == sum(link.pinned) <= 3 * 4 * 16384


def test_backward_inside_the_block_and_micro_batches_in_one_block(link):
    inputs = [torch.randn(64, 64, requires_grad=True) for _ in range(3)]
    with everything() as report:
        losses = [chain(x).sum() for x in inputs[:2]]
        losses[0].backward()
        assert report.fetched_bytes == 4 * SIZE
        chain(inputs[2]).sum().backward()
        losses[1].backward()
    assert report.moved_bytes == 12 * SIZE
    assert all(torch.equal(x.grad, torch.autograd.grad(chain(x).sum(), x)[0]) for x in inputs)


def test_a_retained_graph_and_second_derivatives(link):
    def penalty(x):
        y = chain(x).sum()
        first, again = (torch.autograd.grad(y, x, create_graph=True)[0] for _ in range(2))
        return first * again

    assert compare(penalty).fetched_bytes >= 4 * SIZE


@pytest.mark.parametrize("reentrant", [False, True])
def test_recompute_moves_its_inputs_only(link, reentrant):
    recomputed = functools.partial(checkpoint, chain, use_reentrant=reentrant)
    report = compare(lambda x: recomputed(recomputed(2 * x)))
    assert report.moved_bytes == 2 * SIZE


def test_memory_is_freed_by_the_end_of_the_block_and_with_a_dropped_graph(link):
    storages = []

    def model(x):
        for _ in range(4):
            x = x.tanh()
            storages.append(weakref.ref(x.untyped_storage()))
        return x.sum()

    gc.disable()
    try:
        with everything():
            loss = model(torch.randn(64, 64, requires_grad=True))
        assert all(storage() is None for storage in storages)
        size = link.pool.size
        del loss
        assert link.pool.take(size, cap=size)
    finally:
        gc.enable()


def test_a_compiled_model(link):
    compiled = torch.compile(lambda x: chain(x, 2), backend="aot_eager")
    with torch.compiler.set_stance("default"):
        assert compare(lambda x: compiled(2 * x)).fetched_bytes >= SIZE


def test_at_the_cap_tensors_stay(link):
    report = compare(chain, max_pinned_bytes=2 * SIZE + 5000)
    assert (report.moved_bytes, report.kept_bytes, report.capped_bytes) == (2 * SIZE,) * 3
    assert sum(link.pinned) <= 2 * SIZE + 5000
    assert "at the cap" in repr(report)


def test_an_error_in_forward_leaves_no_hook_behind(link):
    with pytest.raises(ZeroDivisionError), everything() as report:
        chain(torch.randn(64, 64, requires_grad=True))
        raise ZeroDivisionError
    chain(torch.randn(64, 64, requires_grad=True))
    assert report.sent_bytes == 4 * SIZE


@pytest.mark.parametrize(
    "option", [{"everything": "no"}, {"max_pinned_bytes": -1}, {"max_pinned_bytes": "4GB"}, {"min_bytes": None}]
)
def test_a_bad_option_is_named(option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))), moe_fp8.offload_activations(**option):
        pass
