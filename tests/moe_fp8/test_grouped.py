import pytest
import torch
import torch.nn.functional as F

from moe_fp8 import GroupedTensor, grouped_quantize
from moe_fp8.activations import ACTIVATIONS
from moe_fp8.formats import FORMATS
from moe_fp8.kernels.twin_formats import decode, encode

from ..reference import UNALIGNED, assert_identical, relative_error

SHAPES = {
    "equal": [(40, 48)] * 2,
    "varying first": [(3, 150), (0, 150), (130, 150)],
    "varying last": [(20, 150), (20, 0), (20, 33)],
    "varying both": [(130, 18), (0, 5), (1, 257)],
}


def round_trip(member, block):
    """Quantize and dequantize one block at a time, as the docs define it."""
    out = torch.empty_like(member)
    for row in range(0, member.shape[0], block[0]):
        for col in range(0, member.shape[1], block[1]):
            window = slice(row, row + block[0]), slice(col, col + block[1])
            values = member[window].double()
            multiplier = 2 ** (448 / values.abs().max()).log2().floor()
            out[window] = (values * multiplier).to(torch.float8_e4m3fn).double() / multiplier
    return out


@pytest.mark.parametrize(
    ("format", "columnwise", "blocks"),
    [
        ("blockwise", True, [(1, 128), (128, 1)]),
        ("blockwise", "blockwise_2d", [(1, 128), (128, 128)]),
        ("blockwise_2d", True, [(128, 128), (128, 128)]),
    ],
)
def test_blocks_restart_in_every_member(device, format, columnwise, blocks):
    members = [torch.randn(rows, 150).bfloat16() * 3.0**index for index, rows in enumerate(UNALIGNED)]
    group = GroupedTensor.from_tensors([member.to(device) for member in members])
    out = grouped_quantize(group, format, columnwise=columnwise, dbias=True)
    for copy, block in zip((out.rowwise, out.columnwise), blocks, strict=True):
        for restored, member in zip(copy.dequantize().unbind(), members, strict=True):
            assert restored.dtype == torch.bfloat16
            assert_identical(restored, round_trip(member, block))
    sums = torch.stack([member.double().sum(0) for member in members])
    torch.testing.assert_close(out.dbias.cpu(), sums.float(), rtol=1e-5, atol=1e-2)


def alone(member, format):
    """What a matrix stands for after it is quantized by itself."""
    return decode(*encode(member, FORMATS[format]), FORMATS[format], member.shape[1]).to(member.dtype)


def members_of(shapes, device, parts=1):
    members = [torch.randn(rows, parts * cols).to(device) * 3.0**index for index, (rows, cols) in enumerate(shapes)]
    return members, GroupedTensor.from_tensors(members)


@pytest.mark.parametrize("shapes", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("format", FORMATS)
def test_each_member_is_quantized_as_it_would_be_alone(device, format, shapes):
    members, group = members_of(shapes, device)
    out = grouped_quantize(group, format, columnwise=True)
    for member, by_row, by_column in zip(members, *(copy.dequantize().unbind() for copy in out[:2]), strict=True):
        assert_identical(by_row, alone(member, format))
        assert_identical(by_column, alone(member.T, format).T)
    for copy in out[:2]:
        per_member = copy.scales if copy.format.per_tensor else copy.tensor_scales
        assert per_member is None or per_member.isfinite().all()


@pytest.mark.parametrize("shapes", ["varying first", "varying both"])
@pytest.mark.parametrize(
    ("name", "format"),
    [*((name, "mxfp8") for name in ACTIVATIONS), *(("swiglu", name) for name in FORMATS if name != "mxfp8")],
)
def test_fused_activation_and_gradient(native_device, name, format, shapes):
    activation, dbias = ACTIVATIONS[name], shapes == "varying first"
    inputs, h = members_of(SHAPES[shapes], native_device, activation.parts)
    gradients, grad = members_of(SHAPES[shapes], native_device)
    forward = grouped_quantize(h, format, activation=name)
    backward = grouped_quantize(grad, format, columnwise=True, dbias=dbias, activation=name, preactivation=h)
    results = (copy.dequantize().unbind() for copy in (forward.rowwise, backward.rowwise, backward.columnwise))
    for index, (member, incoming, output, by_row, by_column) in enumerate(
        zip(inputs, gradients, *results, strict=True)
    ):
        exact = activation(member.requires_grad_())
        (exact_grad,) = torch.autograd.grad(exact, member, incoming)
        # Blocks restart between gate and up. Zeros up to the next tile have the same effect.
        width = incoming.shape[1]
        spaced = F.pad(exact_grad.unflatten(1, (activation.parts, width)), (0, -width % 128))
        # The kernels' exponential is approximate, which now and then moves a value to the next code.
        assert relative_error(output, alone(exact.detach(), format)) < 3e-3
        for ours, expected in (
            (by_row, alone(spaced.flatten(1), format)),
            (by_column, alone(spaced.flatten(1).T, format).T),
        ):
            assert relative_error(ours, expected.reshape(spaced.shape)[..., :width].flatten(1)) < 3e-3
        if dbias:
            assert relative_error(backward.dbias[index], exact_grad.sum(0)) < 2e-5


@pytest.mark.parametrize("counts", [[3, 0, 130, 4096], [3, 0, 130, 1, 2] * 13, [2, 0, 1, 5] * 64], ids=len)
def test_dbias_of_ones_is_the_counts(device, counts):
    ones = torch.ones(sum(counts), 160, dtype=torch.bfloat16, device=device)
    out = grouped_quantize(GroupedTensor(ones, torch.tensor(counts, device=device)), rowwise=False, dbias=True)
    assert out.rowwise is out.columnwise is None
    assert out.dbias.dtype == torch.float32
    assert_identical(out.dbias, torch.tensor(counts)[:, None].expand(-1, 160))


def test_a_group_with_no_rows(device):
    out = grouped_quantize(GroupedTensor(torch.zeros(0, 32, device=device), [0, 0]), columnwise=True, dbias=True)
    assert [member.shape for member in out.columnwise.dequantize().unbind()] == [(0, 32)] * 2
    assert out.rowwise.dequantize().values.shape == (0, 32)
    assert not out.dbias.any()


@pytest.mark.gpu
def test_first_dims_stay_on_the_device_and_may_leave_rows_over():
    values, first_dims = torch.ones(512, 64, device="cuda"), torch.tensor([100, 200], device="cuda")
    values[300:] = torch.nan
    out = grouped_quantize(GroupedTensor(values, first_dims), columnwise=True, dbias=True)
    for copy in (out.rowwise, out.columnwise):
        assert copy.first_dims.is_cuda
        assert_identical(copy.dequantize().values, values.nan_to_num(0))
    assert_identical(out.dbias[:, 0], first_dims)


RAGGED, PLAIN = GroupedTensor(torch.zeros(8), [1, 2], [2, 3]), GroupedTensor(torch.zeros(4, 8), [1, 3])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: GroupedTensor(torch.zeros(4, 8), [1, 2]), "first_dims adds up to 3, but there are 4 rows"),
        (lambda: GroupedTensor(torch.zeros(0, 8), []), "first_dims must hold one count a member"),
        (lambda: GroupedTensor.from_tensors([torch.zeros(4, 8), torch.zeros(4)]), "one or more matrices"),
        (lambda: GroupedTensor(torch.zeros(9), [1, 2], [2, 3]), "must be flat and hold 8 elements"),
        (lambda: GroupedTensor(torch.zeros(8), [1, 2], [8]), "last_dims must hold one count for each of the 2 members"),
        (lambda: GroupedTensor(torch.zeros(8), [1, 2], [12, -2]), "last_dims holds a negative count"),
        (lambda: grouped_quantize(RAGGED, dbias=True), r"dbias needs members of one width, .* \[2, 3\]"),
        (lambda: grouped_quantize(RAGGED, activation="swiglu"), r"even number of columns, not \[2, 3\]"),
        (lambda: grouped_quantize(RAGGED, preactivation=RAGGED), "needs the activation"),
        (lambda: grouped_quantize(PLAIN, activation="swiglu", preactivation=PLAIN), r"as wide .* \[4\], not \[8\]"),
        (
            lambda: grouped_quantize(PLAIN, activation="relu", preactivation=GroupedTensor(PLAIN.values, [3, 1])),
            "same rows",
        ),
        (lambda: grouped_quantize(GroupedTensor(torch.zeros(4, 8), [4]), "fp8"), "Unknown format 'fp8'"),
    ],
)
def test_bad_groups(call, message):
    with pytest.raises(ValueError, match=message):
        call()
