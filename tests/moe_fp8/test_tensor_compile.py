"""QuantizedTensor under torch.compile."""

import pytest
import torch
from torch import nn

from moe_fp8 import QuantizedTensor, codec, quantize

from .tensors import assert_same, assert_same_bits, every_format, random_values


@pytest.fixture(autouse=True)
def untraceable_codec(monkeypatch):
    """The GPU's codec launches kernels, so no tracer may enter it on any device."""

    def guarded(function):
        def call(tensor, *arguments):
            if torch.compiler.is_dynamo_compiling():
                traced.append(function)
            assert type(tensor) in (torch.Tensor, nn.Parameter) and not tensor.is_meta
            return function(tensor, *arguments)

        return call

    traced = []
    monkeypatch.setattr(codec, "encode", guarded(codec.encode))
    monkeypatch.setattr(codec, "decode", guarded(codec.decode))
    torch.compiler.reset()
    yield
    assert not traced


def compiled(function, backend="aot_eager", fullgraph=True, **options):
    return torch.compile(function, backend=backend, fullgraph=fullgraph, **options)


@every_format
def test_one_graph_takes_makes_and_returns_them(native_device, format):
    def function(x, weight):
        q = quantize(x, format)
        return q, weight[:, 128:], weight[:, 3:9], q.dequantize() * weight

    x = random_values(4, 200, device=native_device).requires_grad_()
    weight = nn.Parameter(quantize(random_values(4, 200, device=native_device), format))
    runs = []
    for run in (compiled(function), function):
        results = run(x, weight)
        runs.append([*results, *torch.autograd.grad(sum(result.sum() for result in results), (x, weight))])
    for actual, expected in zip(*runs, strict=True):
        assert type(actual) is type(expected)
        assert_same(actual, expected)


def test_writes_in_a_graph_and_through_its_results_land(native_device):
    def function(q):
        q[1].mul_(2)
        return q[2]

    q = quantize(random_values(4, 200, device=native_device))
    expected = q.clone()
    compiled(function)(q).zero_()
    function(expected).zero_()
    assert_same_bits(q, expected)


def test_views_of_a_parameter_come_back_as_views(native_device):
    def function(q):
        return q[1], q[:, 128:], q.view(-1, 128)[2:4], q[2:].t()

    q = nn.Parameter(quantize(random_values(4, 256, device=native_device)))
    for actual, expected in zip(compiled(function)(q), function(q), strict=True):
        assert type(actual) is type(expected)
        with torch.no_grad():
            actual.fill_(torch.randint(1, 9, ()).exp2())
        assert_same(actual, expected)
        assert expected.unique().numel() == 1


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_views_of_an_input_that_is_a_view_start_in_the_right_place(native_device, mode):
    def function(q):
        return q[1], q[:2, 3:9]

    with mode():
        piece = quantize(random_values(8, 256, device=native_device))[2:]
        for actual, expected in zip(compiled(function)(piece), function(piece), strict=True):
            assert type(actual) is type(expected)
            assert_same(actual, expected)


def test_dynamic_shapes_compile_once(native_device):
    function = compiled(lambda q: quantize(torch.cat([q, q]) * 2, "mxfp8"), dynamic=True)
    for rows, stance in ((5, "default"), (9, "fail_on_recompile")):
        q = quantize(random_values(rows, 256, device=native_device))
        with torch.compiler.set_stance(stance):
            result = function(q)
        assert_same_bits(result, quantize(q.dequantize().repeat(2, 1) * 2, "mxfp8"))


def test_another_format_is_another_graph(native_device):
    function = compiled(lambda q: q[:, 32:].clone())
    values = random_values(4, 200, device=native_device)
    for name, stays in (("mxfp8", True), ("blockwise", False), ("per_row", True)):
        q = quantize(values, name)
        assert isinstance(function(q), QuantizedTensor) == stays
        assert_same(function(q), q.dequantize()[:, 32:])


def test_the_key_of_a_cached_graph_tells_layouts_and_formats_apart():
    values = random_values(4, 4, 4)
    q = quantize(values)
    tensors = q, q.transpose(0, 1), q.transpose(0, 2), q.transpose(1, 2), quantize(values, "per_row")
    assert len({tensor._stable_hash_for_caching() for tensor in tensors}) == len(tensors)
    assert q._stable_hash_for_caching() == quantize(values + 1)._stable_hash_for_caching()


def test_graph_breaks_keep_the_tracer_out_of_the_codec(native_device):
    @torch.compiler.disable(recursive=False)
    def untraced(x):
        return quantize(x).dequantize().tolist()

    def function(x):
        q = quantize(x)
        return untraced(x), q.tolist(), repr(q[:, 1:3]), f"{q[0, 0]:.3f}"

    x = random_values(2, 8, device=native_device)
    assert compiled(function, fullgraph=False)(x) == function(x)
