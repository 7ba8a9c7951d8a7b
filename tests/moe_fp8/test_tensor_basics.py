"""Making a QuantizedTensor, asking it about itself, moving it, and its gradient."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from moe_fp8 import Format, QuantizedTensor, quantize
from moe_fp8.checks import FLOATS
from moe_fp8.kernels import twin_formats

from ..programs import succeeds
from .tensors import assert_same, assert_same_bits, every_format, no_arithmetic, random_values


@every_format
@pytest.mark.parametrize("dtype", FLOATS)
def test_values_are_the_formats(native_device, format, dtype):
    values = random_values(2, 130, 161, dtype=dtype)
    q = quantize(values.to(native_device), format.name)
    expected = twin_formats.decode(*twin_formats.encode(values, format), format, 161).to(dtype)
    assert (q.format, q.device) == (format, native_device)
    assert type(q.dequantize()) is torch.Tensor
    assert_same(q.dequantize().cpu(), expected)


def test_a_format_outside_the_table_works(native_device):
    q = quantize(random_values(3, 130, device=native_device), Format("mine", (1, 64), torch.float8_e5m2, "exact"))
    assert isinstance(q[:, 64:], QuantizedTensor)
    assert_same(q[:, 64:], q.dequantize()[:, 64:])


@every_format
@pytest.mark.parametrize("shape", [(0,), (0, 40), (3, 0), (0, 2, 128)])
def test_empty_tensors(native_device, format, shape):
    values = torch.ones(shape, device=native_device)
    q = quantize(values, format)
    for result in (q, q.clone(), q[:1], q.mul_(2), torch.cat([q, q])[: shape[0]]):
        assert_same(result, values[: len(result)])


@every_format
def test_the_constructor_copies_codes_and_scales(native_device, format):
    source = quantize(random_values(3, 45, device=native_device), format)
    q = QuantizedTensor(source.codes, source.scales, format.name, tensor_scale=source.tensor_scale, cols=45)
    assert_same_bits(q, source)
    q.zero_()
    assert source.any()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"format": "fp7"}, ValueError, "Unknown format 'fp7'"),
        ({"codes": [1]}, TypeError, "codes must be a tensor"),
        ({"codes": torch.zeros(2, 16)}, TypeError, "codes of torch.uint8"),
        ({"codes": torch.tensor(0).byte()}, ValueError, "at least one dimension"),
        ({"scales": torch.zeros(2, 2)}, TypeError, "scales of torch.float8_e4m3fn"),
        ({"scales": torch.zeros(2, 3).to(torch.float8_e4m3fn)}, ValueError, r"scales of shape \[2, 2\]"),
        ({"tensor_scale": None}, ValueError, "needs a tensor_scale"),
        ({"tensor_scale": torch.ones(1)}, ValueError, r"must have shape \[\]"),
        ({"tensor_scale": torch.ones((), device="meta")}, ValueError, "must be on cpu"),
        ({"format": "mxfp8"}, ValueError, "has no tensor_scale"),
        ({"cols": 30}, ValueError, "cols is 30"),
        ({"dtype": torch.int32}, TypeError, "dtype must be bfloat16"),
    ],
)
def test_the_constructor_names_what_is_wrong(change, error, message):
    q = quantize(torch.ones(2, 32), "nvfp4")
    arguments = {"codes": q.codes, "scales": q.scales, "format": "nvfp4", "tensor_scale": q.tensor_scale}
    with pytest.raises(error, match=message):
        QuantizedTensor(**arguments | change)


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        ([1.0], TypeError, "must be a tensor"),
        (torch.ones(3).long(), TypeError, "not torch.int64"),
        (torch.ones(()), ValueError, "at least one dimension"),
        (torch.eye(2).to_sparse(), TypeError, "must be a dense tensor"),
    ],
)
def test_quantize_names_what_is_wrong(values, error, message):
    with pytest.raises(error, match=message):
        quantize(values)


def test_a_quantized_tensor_can_change_format(native_device):
    q = quantize(random_values(3, 200, device=native_device))
    assert_same_bits(quantize(q[:, 5:], "mxfp8"), quantize(q.dequantize()[:, 5:], "mxfp8"))


TAKE_AWAY = {
    "dropped": lambda q, name: setattr(q, name, None),
    "deleted": delattr,
    "moved": lambda q, name: setattr(q, name, getattr(q, name).to("cpu" if q.is_cuda else "meta")),
    "emptied": lambda q, name: setattr(q, name, getattr(q, name)[:0]),
    "freed": lambda q, name: getattr(q, name).untyped_storage().resize_(0),
}


@every_format
@pytest.mark.parametrize("how", TAKE_AWAY)
def test_a_tensor_describes_itself_without_its_buffers(native_device, format, how):
    def describe(t):
        return t.shape, t.dtype, t.device, t.is_cuda, t.is_cpu, t.numel(), repr(t), torch.zeros_like(t).shape

    q = quantize(random_values(3, 200, device=native_device), format)
    before = describe(q)
    TAKE_AWAY[how](q, "codes")
    TAKE_AWAY[how](q, "scales")
    assert describe(q) == describe(q.detach()) == before
    for read in (q.dequantize, q.sum, q.clone):
        with pytest.raises(RuntimeError, match="needs its codes and scales back"):
            read()


@every_format
def test_contiguous(native_device, format):
    q = quantize(random_values(2, 2, 3, 64, device=native_device), format).requires_grad_()
    assert q.contiguous() is q
    swapped = q.transpose(0, 1)
    assert not swapped.is_contiguous()
    result = swapped.contiguous()
    assert result.is_contiguous() and result.codes.is_contiguous() and result.requires_grad
    assert_same_bits(result, swapped)


@every_format
def test_to(native_device, format):
    q = quantize(random_values(3, 200, device=native_device), format)
    assert q.to(native_device, q.dtype) is q
    with no_arithmetic():
        on_host, on_meta = q.cpu(), q.to("meta")
        assert_same_bits(on_host.to(native_device), q)
    assert on_host.is_cpu and on_host.codes.is_cpu and not on_host.is_cuda
    assert on_meta.scales.is_meta and on_meta.dequantize().shape == q.shape
    assert type(q.float()) is torch.Tensor
    assert_same(q.float(), q.dequantize().float())


@pytest.mark.gpu
@every_format
def test_pin_memory(native_device, format):
    q = quantize(random_values(3, 200, device=native_device), format)
    pinned = q.cpu().pin_memory()
    assert pinned.is_pinned() and pinned.scales.is_pinned() and not q.cpu().is_pinned()
    assert_same_bits(pinned.to(native_device, non_blocking=True), q)
    assert_same_bits(q.clone().zero_().copy_(pinned, non_blocking=True), q)


@every_format
def test_cat_of_unrelated_tensors_is_exact(native_device, format):
    a, b = (quantize(random_values(128, 128, device=native_device) * size, format) for size in (1, 1000))
    for other in (b, quantize(b, "mxfp8"), quantize(b.float(), format)):
        for join, dim in ((torch.cat, 0), (torch.cat, 1), (torch.stack, 0)):
            assert_same(join([a, other], dim), join([a.dequantize(), other.dequantize()], dim))


@every_format
def test_the_gradient_passes_straight_through(native_device, format):
    def loss(t):
        return t[:, 128:].square().sum() + t[1:, 3:9].sum() + torch.cat(t.chunk(2)).t().contiguous()[5].sum()

    x = random_values(4, 200, device=native_device, dtype=torch.float32).requires_grad_()
    q = quantize(x, format)
    plain = q.detach().dequantize().requires_grad_()
    (expected,) = torch.autograd.grad(loss(plain), plain)
    for tensor in (q, q.dequantize()):
        (actual,) = torch.autograd.grad(loss(tensor), x, retain_graph=True)
        assert type(actual) is torch.Tensor
        assert_same(actual, expected)


def test_a_tangent_passes_straight_through(native_device, monkeypatch):
    monkeypatch.setenv("PYTORCH_JIT", "0")  # TorchScript cannot read the factories that the Megatron tests replace.
    x, tangent = torch.randn(2, 3, 200, device=native_device)
    with forward_ad.dual_level():
        result = quantize(forward_ad.make_dual(x.clone(), tangent.clone())).dequantize()
        assert_same(forward_ad.unpack_dual(result).tangent, tangent)


@every_format
def test_a_module_holds_it_as_a_parameter(native_device, format):
    q = quantize(random_values(8, 200), format)
    layer = nn.Linear(200, 8, bias=False)
    layer.weight = nn.Parameter(q)
    layer.to(native_device)
    assert isinstance(layer.weight, nn.Parameter)
    assert_same_bits(layer.weight.cpu(), q)
    x = random_values(1, 200, device=native_device)
    y = layer(x)
    y.sum().backward()
    assert_same(y, nn.functional.linear(x, q.dequantize().to(native_device)))
    assert_same(layer.weight.grad, x.expand(8, 200))
    layer.zero_grad()
    assert_same(layer.float().weight.data.cpu(), q.dequantize().float())


def test_inference_mode_changes_nothing(native_device):
    outside = quantize(random_values(4, 256, device=native_device))
    with torch.inference_mode():
        for q in (outside, outside.clone()):
            assert q.contiguous() is q
            assert_same_bits(q.reshape(8, 128).chunk(4)[1].flatten(), q[1])
            q[1].zero_()
            assert not q[1].any() and q[0].any()


def test_python_values():
    q = quantize(torch.tensor([[1.0, -2.0, 3.0]]))
    assert q.tolist() == q.numpy().tolist() == [[1.0, -2.0, 3.0]]
    assert (q[0, 1].item(), f"{q[0, 2]:.1f}") == (-2.0, "3.0")
    with pytest.raises(TypeError, match="Dequantize it first"):
        q.data_ptr()


def test_importing_does_not_load_the_compiler():
    modules = succeeds("-c", "import sys, moe_fp8; print(*sys.modules)", gpu=False).stdout.split()
    assert "moe_fp8.tensor" in modules and "torch._dynamo" not in modules
