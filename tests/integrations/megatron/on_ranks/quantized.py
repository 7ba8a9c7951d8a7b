"""Quantized weights in other layouts."""

import pytest
import torch
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.strategies.fully_parallel import FullyParallelLoadStrategyWrapper
from megatron.core.dist_checkpointing.strategies.torch import TorchDistLoadShardedStrategy
from torch.distributed import checkpoint
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from moe_fp8 import quantize
from moe_fp8.integrations.megatron import distributed_state_dict

from ....moe_fp8.tensors import assert_same, assert_same_bits, imported_weight, random_values
from ..models import load_with_megatron, load_with_torch, quantized_experts
from .world import EP, ETP, RANK, RANKS, arrange, on, shared

SAVED_IN = {"EP2": {EP: 2}, "expert TP2": {ETP: 2}}
LOADED_IN = {1: {}, 2: {ETP: 2}, 4: {EP: 2, ETP: 2}}


def own_weights(experts):
    first = parallel_state.get_expert_model_parallel_rank() * experts.num_local_experts
    rank, ranks = parallel_state.get_expert_tensor_parallel_rank(), experts.config.expert_tensor_parallel_size
    weights = {}
    for index in range(experts.num_local_experts):
        torch.manual_seed(first + index)
        gate, up, down = (imported_weight(256, 128).chunk(ranks)[rank] for _ in range(3))
        weights |= {f"linear_fc1.weight{index}": torch.cat([gate, up]), f"linear_fc2.weight{index}": down.T}
    return weights


@on(2)
@pytest.mark.parametrize("name", SAVED_IN)
def test_codes_are_saved(name):
    arrange(**SAVED_IN[name])
    experts = quantized_experts(**SAVED_IN[name])
    experts.load_state_dict(own_weights(experts))
    dist_checkpointing.save(experts.sharded_state_dict(), str(shared(f"quantized/{name}/megatron")))
    checkpoint.save(distributed_state_dict(experts), checkpoint_id=shared(f"quantized/{name}/torch"))
    for library in ("megatron", "torch"):
        stored = sum(file.stat().st_size for file in shared(f"quantized/{name}/{library}").glob("*.distcp"))
        assert 0.5 < stored / (4 * 3 * 256 * 128 * 2) < 0.6


@pytest.mark.parametrize("name", SAVED_IN)
def test_every_code_and_scale_lands_in_its_place(name):
    if not any(shared("quantized").iterdir()):
        pytest.skip("two ranks save them first")
    arrange(**LOADED_IN[RANKS])
    for library, load in (("megatron", load_with_megatron), ("torch", load_with_torch)):
        experts = quantized_experts(**LOADED_IN[RANKS])
        load(experts, shared(f"quantized/{name}/{library}"))
        for key, weight in own_weights(experts).items():
            assert_same_bits(experts.get_parameter(key), weight)


@on(2)
def test_dtensors_reshard_or_name_the_block_that_is_cut():
    mesh = init_device_mesh("cpu", (2,))

    def placed(whole, dim):
        return {"w": DTensor.from_local(whole.chunk(2, dim)[RANK].clone(), mesh, [Shard(dim)])}

    weight, by_columns = imported_weight(256, 256), placed(quantize(random_values(256, 256), "blockwise_2d"), 1)
    checkpoint.save(placed(weight, 0), checkpoint_id=shared("dtensor/even"))
    checkpoint.load(by_columns, checkpoint_id=shared("dtensor/even"))
    assert_same_bits(by_columns["w"].to_local(), weight.chunk(2, 1)[RANK])

    weight, plain = imported_weight(384, 256), placed(random_values(384, 256), 0)
    checkpoint.save(placed(weight, 1), checkpoint_id=shared("dtensor/odd"))
    checkpoint.load(plain, checkpoint_id=shared("dtensor/odd"))
    assert_same(plain["w"].to_local(), weight.chunk(2)[RANK])
    by_rows = {"w": DTensor.from_local(imported_weight(192, 256), mesh, [Shard(0)])}
    with pytest.raises(checkpoint.CheckpointException, match="w has a shard boundary inside a block"):
        checkpoint.load(by_rows, checkpoint_id=shared("dtensor/odd"))


@on(2)
def test_replicas_that_share_the_reading_get_the_same_codes():
    arrange()
    experts = quantized_experts()
    strategy = FullyParallelLoadStrategyWrapper(TorchDistLoadShardedStrategy(), torch.distributed.group.WORLD)
    state = dist_checkpointing.load(experts.sharded_state_dict(), str(shared("quantized/EP2/megatron")), strategy)
    experts.load_state_dict(state)
    for key, weight in own_weights(experts).items():
        assert_same_bits(experts.get_parameter(key), weight)
