"""Quantized weights in distributed checkpoints, on one rank."""

import tarfile
from pathlib import Path

import pytest
import torch
from megatron.core import dist_checkpointing
from torch.distributed import checkpoint

from moe_fp8 import quantize
from moe_fp8.integrations.megatron import distributed_state_dict

from ...moe_fp8.tensors import assert_same, assert_same_bits, every_format, random_values
from .models import LOADERS, by_grouped_name, load_with_megatron, moe_layer, quantized_experts

OTHER_VALUES = {"init_method": torch.nn.init.ones_, "output_layer_init_method": torch.nn.init.ones_}
SIZES = {"hidden_size": 128, "moe_ffn_hidden_size": 256}


def assert_weights(check, actual, expected):
    for name, weight in by_grouped_name(expected).items():
        check(by_grouped_name(actual)[name], weight)


@pytest.mark.parametrize("load", LOADERS)
@pytest.mark.parametrize(("format", "width"), [("blockwise_2d", 256), ("blockwise", 192), ("mxfp8", 96)])
def test_codes_and_scales_come_back_through_the_swiglu_split(load, format, width, tmp_path):
    source = quantized_experts(format, moe_ffn_hidden_size=width)
    target = quantized_experts(format, moe_ffn_hidden_size=width, **OTHER_VALUES)
    dist_checkpointing.save(source.sharded_state_dict(), str(tmp_path))
    load(target, tmp_path)
    assert_weights(assert_same_bits, target, source)


@pytest.mark.parametrize("load", LOADERS)
def test_checkpoints_go_between_quantized_and_plain_weights(load, tmp_path_factory):
    plain, quantized = moe_layer(None, **SIZES).experts, quantized_experts(**OTHER_VALUES)
    for source, target, check in [
        (plain, quantized, lambda loaded, saved: assert_same_bits(loaded, quantize(saved, "blockwise_2d"))),
        (quantized, plain, assert_same),
    ]:
        folder = tmp_path_factory.mktemp("saved")
        dist_checkpointing.save(source.sharded_state_dict(), str(folder))
        load(target, folder)
        assert_weights(check, target, source)


@pytest.mark.parametrize(("format", "width"), [("blockwise_2d", 192), ("per_tensor", 256)])
def test_a_block_across_gate_and_up_is_refused_before_anything_is_written(format, width, tmp_path):
    experts = quantized_experts(format, moe_ffn_hidden_size=width)
    with pytest.raises(ValueError, match=r"linear_fc1\.weight has a shard boundary inside a block"):
        dist_checkpointing.save(experts.sharded_state_dict(), str(tmp_path))
    with pytest.raises(ValueError, match="inside a block"):
        distributed_state_dict(experts)
    assert not any(tmp_path.iterdir())


@every_format
def test_a_plain_state_dict_keeps_its_bits_and_its_size(format, tmp_path):
    source, target = (quantize(random_values(384, 400).cuda(), format) for _ in range(2))
    checkpoint.save({"w": source}, checkpoint_id=tmp_path)
    checkpoint.load({"w": target}, checkpoint_id=tmp_path)
    assert_same_bits(target, source)
    assert (tmp_path / "__0_0.distcp").stat().st_size < 0.53 * 2 * source.numel()


def test_the_stored_sample_of_version_1_loads(tmp_path):
    """megatron-core 0.16.1 saved it, with every element of expert e set to e + 1."""
    with tarfile.open(Path(__file__).with_name("samples") / "quantized_shards_v1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    experts = quantized_experts()
    load_with_megatron(experts, tmp_path)
    for name, weight in experts.named_parameters():
        assert_same_bits(weight, quantize(torch.full_like(weight, int(name[-1]) + 1), "blockwise_2d"))
