"""A write to a QuantizedTensor takes effect or raises."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from moe_fp8 import quantize

from .tensors import assert_same, assert_same_bits, block_along, every_format, no_arithmetic, random_values

WRITES = {
    "mul_": lambda t, other: t.mul_(3),
    "+=": lambda t, other: t.__iadd__(other),
    "copy_": lambda t, other: t.copy_(other[0]),
    "out": lambda t, other: torch.add(t, other, out=t),
    "foreach": lambda t, other: torch._foreach_add_([t], [other]),
    "mask": lambda t, other: t.__setitem__(other > 0, 7),
    "data": lambda t, other: t.data.sub_(other),
    "transposed": lambda t, other: t.t().add_(other.t()),
    "flat": lambda t, other: t.view(-1).add_(other.view(-1)),
}


@every_format
@pytest.mark.parametrize("name", WRITES)
def test_a_write_to_the_whole_quantizes_the_result(native_device, format, name):
    q = quantize(random_values(4, 200, device=native_device), format)
    values, other, earlier_view = q.dequantize(), random_values(4, 200, device=native_device), q[1:, 5:9]
    result = WRITES[name](q, other)
    assert (result is q) == (WRITES[name](values, other) is values)
    assert_same_bits(q, quantize(values, format))
    assert_same(earlier_view, q.dequantize()[1:, 5:9])


@every_format
@pytest.mark.parametrize("dim", [-1, -2, -3])
@pytest.mark.parametrize("aligned", [True, False])
def test_a_write_to_a_part_needs_scales_of_its_own(native_device, format, dim, aligned):
    block = block_along(format, dim)
    shape, start = [2, 2, 40], (block or 1) + (not aligned)
    shape[dim] = start + 3
    q = quantize(random_values(*shape, device=native_device), format)
    values = q.dequantize()
    part = q.narrow(dim, start, 3)
    new = random_values(*part.shape, device=native_device) * 100
    if block is not None and start % block == 0 and not format.two_level:
        part.copy_(new)
        values.narrow(dim, start, 3).copy_(quantize(new, format))
    else:
        for source in (new, quantize(new, format)):
            with pytest.raises(RuntimeError, match="could change elements outside it"):
                part.copy_(source)
    assert_same(q, values)


@every_format
def test_copy_within_a_format_keeps_the_bits(native_device, format):
    target, source = (quantize(random_values(3, 200, device=native_device), format) for _ in range(2))
    with no_arithmetic():
        assert target.copy_(source) is target
    assert_same_bits(target, source)


@every_format
def test_copies_share_nothing(native_device, format):
    q = quantize(random_values(4, 256, device=native_device), format)
    values = q.dequantize()
    for copy in (q.clone(), q[:2].clone(), q[:, 3:9].clone(), q[[0, 1]], torch.cat([q]), q.t().reshape(-1)):
        assert not copy.zero_().any()
    assert_same(q, values)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda q: q.t_(), "cannot reshape or share"),
        (lambda q: q.resize_(2, 256), "cannot reshape or share"),
        (lambda q: torch.zeros_like(q).set_(q), "cannot reshape or share"),
        (lambda q: torch.cat([q + 1, q + 2], out=q), "cannot resize"),
        (lambda q: torch._foreach_add_([q, q[1]], 1), "overlap"),
        (lambda q: torch._foreach_add_([q[0], q[1, 3:]], 1), "Cannot write"),
        (lambda q: q[0, :64].expand(2, 64).zero_(), "Cannot write"),
        (lambda q: q.__setitem__((0, 0), 1), "Cannot write"),
        (lambda q: q[1].as_strided((256,), (1,), 0).zero_(), "may reach outside"),
        (lambda q: q.apply_(abs), "Dequantize it first"),
        (lambda q: q.cpu().numpy().fill(0), "read-only"),
        (lambda q: setattr(q, "data", torch.zeros_like(q)), "incompatible tensor type"),
        (lambda q: setattr(torch.zeros_like(q), "data", q), "incompatible tensor type"),
    ],
)
@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_a_write_that_cannot_land_raises_and_changes_nothing(native_device, write, message):
    q = quantize(random_values(4, 256, device=native_device, dtype=torch.float32))
    before = q.clone()
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        write(q)
    assert_same_bits(q, before)


@pytest.mark.parametrize("dim", [0, 1])
def test_one_operation_writes_to_several_pieces(native_device, dim):
    q = quantize(random_values(4, 256, device=native_device))
    expected = quantize(q + 1)
    torch._foreach_add_(q.chunk(2, dim), 1)
    assert_same_bits(q, expected)


def test_data_can_be_rebound_to_another_quantized_tensor(native_device):
    parameter = nn.Parameter(quantize(random_values(4, 256, device=native_device)))
    other = quantize(random_values(2, 40, device=native_device), "nvfp4")
    parameter.data = other
    assert_same_bits(parameter, other)


@every_format
@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adam])
def test_an_optimizer_step_lands(native_device, format, optimizer, options):
    q = quantize(random_values(4, 200, device=native_device, dtype=torch.float32), format)
    quantized, plain, grad = nn.Parameter(q), nn.Parameter(q.dequantize()), torch.randn_like(q)
    for parameter in (quantized, plain):
        parameter.grad = grad.clone()
        optimizer([parameter], lr=0.5, **options).step()
    assert_same_bits(quantized, quantize(plain, format))


@pytest.mark.parametrize("write", [lambda q: q[1].mul_(2), lambda q: torch._foreach_mul_([q], 2)])
def test_autograd_sees_a_write_to_what_it_saved(native_device, write):
    q = nn.Parameter(quantize(random_values(4, 256, device=native_device)))
    loss = q.square().sum()
    with torch.no_grad():
        write(q)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_write_through_a_view_has_a_gradient(native_device):
    x = random_values(3, 256, device=native_device).requires_grad_()
    q = quantize(x)
    q[1].mul_(2)
    q.sum().backward()
    assert x.grad.tolist() == [[1] * 256, [2] * 256, [1] * 256]


def test_a_collective_reads_it_but_refuses_to_write(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        q, gathered = quantize(random_values(4, 256)), torch.zeros(4, 256, dtype=torch.bfloat16)
        dist.all_gather([gathered], q)
        assert_same(q, gathered)
        with pytest.raises(RuntimeError, match="cannot write to a quantized tensor"):
            dist.all_reduce(q)
        with pytest.raises(RuntimeError, match="cannot write to a quantized tensor"):
            torch.ops._c10d_functional.all_reduce_(q, "sum", dist.group.WORLD.group_name)
    finally:
        dist.destroy_process_group()
