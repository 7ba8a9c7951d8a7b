import pytest
import torch

from moe_fp8 import GroupedTensor, grouped_quantize

from ..reference import UNALIGNED, assert_identical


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


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: GroupedTensor(torch.zeros(4, 8), [1, 2]), "first_dims adds up to 3, but there are 4 rows"),
        (lambda: GroupedTensor(torch.zeros(0, 8), []), "first_dims must hold one count a member"),
        (lambda: GroupedTensor.from_tensors([torch.zeros(4, 8), torch.zeros(4, 9)]), "same width"),
        (lambda: grouped_quantize(GroupedTensor(torch.zeros(4, 8), [4]), "fp8"), "Unknown format 'fp8'"),
    ],
)
def test_bad_groups(call, message):
    with pytest.raises(ValueError, match=message):
        call()
