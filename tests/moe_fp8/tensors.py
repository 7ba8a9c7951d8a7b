"""What the tests of QuantizedTensor share."""

import io
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, settings

from moe_fp8 import QuantizedTensor, codec, quantize
from moe_fp8.formats import FORMATS

every_format = pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)


def examples(count):
    return settings(
        max_examples=count, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )


def random_values(*shape, device="cpu", dtype=torch.bfloat16):
    """Magnitudes differ between rows and along them, so that the wrong block's scale gives wrong values."""
    rows = torch.randint(-4, 5, (*shape[:-1], 1)).exp2()
    cols = (torch.arange(shape[-1]) // 16 % 11 - 5).exp2()
    return (torch.randn(shape) * rows * cols).to(device, dtype)


def assert_same(actual, expected):
    actual, expected = (
        t if type(t) in (torch.Tensor, torch.nn.Parameter) else t.dequantize() for t in (actual, expected)
    )
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert torch.equal(actual, expected)


def assert_same_bits(actual, expected):
    assert isinstance(actual, QuantizedTensor)
    assert (actual.format, actual.shape, actual.dtype) == (expected.format, expected.shape, expected.dtype)
    assert torch.equal(actual.codes.view(torch.uint8), expected.codes.view(torch.uint8))
    assert torch.equal(actual.scales.float(), expected.scales.float())
    assert actual.tensor_scale == expected.tensor_scale


@contextmanager
def no_arithmetic():
    refuse = mock.Mock(side_effect=AssertionError("This should only move codes and scales."))
    with mock.patch.multiple(codec, encode=refuse, decode=refuse):
        yield


def saved_and_loaded(tensor, **options):
    file = io.BytesIO()
    torch.save(tensor, file)
    file.seek(0)
    return torch.load(file, weights_only=True, **options)


def block_along(format, dim):
    """A block's length along a dimension counted from the end. `None` is the whole extent."""
    return format.block[dim] if dim >= -2 else None if format.per_tensor else 1


def imported_weight(rows, cols):
    """Its scales are no powers of two, so quantizing its values again would give other codes."""
    weight = quantize(random_values(rows, cols), "blockwise_2d")
    return QuantizedTensor(weight.codes, weight.scales * (1.1 + 0.8 * torch.rand_like(weight.scales)), weight.format)
