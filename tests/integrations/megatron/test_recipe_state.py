"""The `delayed` recipe's history in checkpoints, on one rank."""

import tarfile
from pathlib import Path

import pytest
import torch
from megatron.core import dist_checkpointing
from torch.distributed import checkpoint

from moe_fp8.integrations.megatron import distributed_state_dict
from moe_fp8.training.checkpoints import Checkpoint

from ...reference import assert_close
from .models import LOADERS, by_grouped_name, histories, load_with_megatron, load_with_torch, moe_layer, trainer

FIRST_IN_BF16 = {"first_last_layers_bf16": True, "num_layers_at_start_in_bf16": 1, "num_layers_at_end_in_bf16": 0}


def experts_with(recipe, amax=None, **fields):
    experts = moe_layer(recipe, **fields).experts
    if amax is not None:
        experts.history.load(torch.full_like(experts.history.window, amax))
    return experts


def output(experts):
    x = torch.linspace(-1, 1, 12 * 64).view(12, 64).cuda().bfloat16()
    return experts(x, torch.tensor([3] * 4), torch.ones(12).cuda())[0]


def test_a_run_with_a_layer_in_bf16_resumes_bit_equal(tmp_path):
    first, second, forgetful = (trainer("delayed", FIRST_IN_BF16, micro_batches=1) for _ in range(3))
    first.step(1)
    first.save(tmp_path)
    assert [bool(window.any()) for window in histories(first)] == [False, True]
    for run in (second, forgetful):
        run.resume(Checkpoint(tmp_path, 1, same_ranks=True))
    history = forgetful.chunks[0].module.module.decoder.layers[1].mlp.experts.history
    history.load(torch.zeros_like(history.window))
    assert first.step(2) == second.step(2) != forgetful.step(2)
    assert torch.equal(histories(first), histories(second))


@pytest.mark.parametrize("load", LOADERS)
def test_a_loaded_history_takes_effect(load, tmp_path):
    source, target = experts_with("delayed", 3.3), experts_with("delayed", 70.0)
    dist_checkpointing.save(source.sharded_state_dict(), str(tmp_path))
    assert not torch.equal(output(target), output(source))
    load(target, tmp_path)
    assert torch.equal(output(target), output(source))


@pytest.mark.parametrize("load", LOADERS)
@pytest.mark.parametrize("other", [None, "blockwise"])
def test_checkpoints_go_to_and_from_models_without_a_history(load, other, tmp_path_factory):
    for source, target in [
        (experts_with("delayed", 3.3), experts_with(other, init_method=torch.nn.init.ones_)),
        (experts_with(other), experts_with("delayed", 3.3, init_method=torch.nn.init.ones_)),
    ]:
        folder = tmp_path_factory.mktemp("saved")
        dist_checkpointing.save(source.sharded_state_dict(), str(folder))
        load(target, folder)
        assert_close(by_grouped_name(target), by_grouped_name(source), 0)
    assert not target.history.window.any()
    assert torch.equal(output(target), output(experts_with("tensorwise")))


def test_missing_weights_are_still_an_error(tmp_path):
    state = distributed_state_dict(experts_with("blockwise"))
    del state["experts.linear_fc2.weight"]
    checkpoint.save(state, checkpoint_id=tmp_path)
    with pytest.raises(checkpoint.CheckpointException, match=r"Missing key.*linear_fc2"):
        load_with_torch(experts_with("delayed"), tmp_path)


def test_stock_experts_take_a_plain_state_dict_with_a_history():
    source, target = experts_with("delayed", 3.3), experts_with(None, init_method=torch.nn.init.ones_)
    target.load_state_dict(source.state_dict())
    assert_close(by_grouped_name(target), by_grouped_name(source), 0)


def test_the_stored_sample_of_version_1_loads(tmp_path):
    """megatron-core 0.16.1 saved it."""
    with tarfile.open(Path(__file__).with_name("samples") / "amax_history_v1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    experts = experts_with("delayed", 3.3, hidden_size=16, moe_ffn_hidden_size=16)
    load_with_megatron(experts, tmp_path)
    assert experts.history.window[..., :2].flatten().tolist() == list(range(1, 33))
    assert not experts.history.window[..., 2:].any()
