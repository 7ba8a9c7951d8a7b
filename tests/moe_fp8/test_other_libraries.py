"""The formats give the same codes and scales as other libraries' quantizers."""

import pytest
import torch
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_mx

from moe_fp8.codec import encode
from moe_fp8.formats import FORMATS

from ..reference import assert_identical


@pytest.fixture(params=[torch.bfloat16, torch.float32], ids=str)
def dtype(request):
    return request.param


def varied(dtype, size=1.0, shape=(272, 416)):
    """Rows of many sizes, with blocks of zeros, and tails of 128."""
    x = torch.randn(shape) * 2 ** (12 * torch.rand(shape[0], 1) - 6) * size
    x[5, :256] = 0
    return x.to(dtype)


def assert_same_bytes(ours, theirs):
    assert torch.equal(ours.view(torch.uint8).cpu(), theirs.view(torch.uint8).cpu().view(ours.shape))


@pytest.mark.parametrize("name", ["mxfp8", "mxfp8_e5m2"])
@pytest.mark.parametrize("size", [1e-20, 1.0, 1e20])
def test_mxfp8_is_torchaos(device, dtype, name, size):
    x = varied(dtype, size)
    codes, scales, _ = encode(x.to(device), FORMATS[name])
    their_scales, their_codes = to_mx(x, FORMATS[name].dtype, 32, ScaleCalculationMode.RCEIL)
    assert_same_bytes(scales, their_scales)
    assert_same_bytes(codes, their_codes)


@pytest.fixture
def te():
    return pytest.importorskip("transformer_engine.pytorch")


def te_dtype(name):
    import transformer_engine_torch as tex

    return tex.DType.kFloat8E5M2 if name.endswith("e5m2") else tex.DType.kFloat8E4M3


SIZES = pytest.mark.parametrize("size", [0.0, 1e-39, 1e-9, 1.0, 1e30])


@pytest.mark.gpu
@SIZES
@pytest.mark.parametrize(("name", "dims"), [("blockwise", 1), ("blockwise_2d", 2)])
def test_block_formats_are_transformer_engines(te, dtype, size, name, dims):
    x = varied(dtype, size).cuda()
    codes, scales, _ = encode(x, FORMATS[name])
    theirs = te.Float8BlockQuantizer(te_dtype(name), rowwise=True, columnwise=False, block_scaling_dim=dims)(x)
    their_scales = theirs._rowwise_scale_inv.T if dims == 1 else theirs._rowwise_scale_inv
    assert_identical(scales, their_scales[: scales.shape[0], : scales.shape[1]])
    assert_same_bytes(codes, theirs._rowwise_data)


@pytest.mark.gpu
@SIZES
@pytest.mark.parametrize("name", ["per_tensor", "per_tensor_e5m2"])
def test_per_tensor_is_transformer_engines(te, dtype, size, name):
    x = varied(dtype, size / 1000 if size < 1e-30 else size).cuda()
    codes, scales, _ = encode(x, FORMATS[name])
    theirs = te.Float8CurrentScalingQuantizer(te_dtype(name), x.device, columnwise=False)(x)
    assert_identical(scales.flatten(), theirs._scale_inv)
    assert_same_bytes(codes, theirs._data)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [0.0, 1e-9, 1.0, 1e30])
def test_nvfp4_is_transformer_engines_reference(te, dtype, size):
    from transformer_engine.pytorch.custom_recipes import reference_nvfp4, reference_utils

    x = varied(dtype, size).cuda()
    codes, scales, _ = encode(x, FORMATS["nvfp4"])
    options = {"quant_tile_shape": (1, 16), "pow_2_scales": False, "with_rht": False}
    theirs = reference_nvfp4.NVFP4QuantizerRef(dtype=reference_utils.Fp4Formats.E2M1, **options).quantize(x)
    assert_identical(scales, theirs.scale.view(scales.dtype))
    assert_same_bytes(codes, theirs.data)
