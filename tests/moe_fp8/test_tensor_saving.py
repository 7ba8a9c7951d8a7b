"""Pickles, checkpoints and deep copies of a QuantizedTensor."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

from moe_fp8 import QuantizedTensor, quantize

from .tensors import assert_same, assert_same_bits, every_format, no_arithmetic, random_values, saved_and_loaded

COPIES = {"deepcopy": copy.deepcopy, "pickle": lambda t: pickle.loads(pickle.dumps(t)), "save": saved_and_loaded}


@every_format
@pytest.mark.parametrize("how", COPIES)
def test_a_parameter_comes_back_as_it_was(native_device, format, how):
    parameter = nn.Parameter(quantize(random_values(3, 45, device=native_device, dtype=torch.float16), format))
    parameter.allreduce = False
    with no_arithmetic():
        result = COPIES[how](parameter)
    assert_same_bits(result, parameter)
    assert isinstance(result, nn.Parameter) and result.requires_grad and result.allreduce is False
    result.data.zero_()
    assert parameter.any()


@every_format
def test_a_state_dict_loads_into_a_module(native_device, format):
    saved, loaded = (
        nn.ParameterList([quantize(random_values(3, 200, device=native_device), format)]) for _ in range(2)
    )
    state = saved_and_loaded(saved.state_dict(), map_location="cpu")
    assert state["0"].is_cpu
    loaded.load_state_dict(state)
    assert_same_bits(loaded[0], saved[0])


@every_format
@pytest.mark.parametrize("rows", [256, 192])
@pytest.mark.parametrize("dim", [0, 1])
def test_each_saved_chunk_is_exactly_its_slice(native_device, format, rows, dim):
    whole = quantize(random_values(rows, 256, device=native_device), format)
    for piece, values in zip(whole.chunk(2, dim), whole.dequantize().chunk(2, dim), strict=True):
        assert_same(piece, values)
        assert_same(saved_and_loaded(piece), values)


def test_a_piece_is_saved_without_the_rest_and_owns_its_scales(native_device):
    piece = quantize(random_values(8, 256, device=native_device), "per_tensor")[:2]
    result = saved_and_loaded(piece)
    assert result.codes.untyped_storage().nbytes() == 2 * 256
    assert not result.zero_().any()


def test_an_unaligned_cut_is_saved_as_a_plain_tensor():
    assert type(saved_and_loaded(quantize(random_values(2, 256))[:, :9])) is torch.Tensor


def test_a_file_of_version_1_loads(native_device):
    """The file holds these values in each format of its day, all of which represent them exactly."""
    values = torch.tensor([[6.0, -3.0, 1.5, 0.0, 3.0], [-1.5, 0.0, 6.0, 3.0, -6.0]], dtype=torch.bfloat16)
    tensors = torch.load(Path(__file__).with_name("tensors_v1.pt"), weights_only=True, map_location=native_device)
    assert len(tensors) == 8
    for name, q in tensors.items():
        assert isinstance(q, QuantizedTensor) and q.format.name == name
        assert q.tolist() == values.tolist()
        assert_same_bits(q, quantize(values.to(native_device), name))


def test_saving_needs_the_buffers():
    q = quantize(random_values(2, 256))
    q.codes = None
    with pytest.raises(RuntimeError, match="needs its codes back"):
        saved_and_loaded(q)


def test_a_later_version_or_a_damaged_state_is_refused():
    rebuild, (version, state) = quantize(random_values(2, 256)).__reduce_ex__(2)
    with pytest.raises(ValueError, match=f"saved in version {version + 1}"):
        rebuild(version + 1, state)
    with pytest.raises(ValueError, match="cols is 128"):
        rebuild(version, state | {"cols": 128})
