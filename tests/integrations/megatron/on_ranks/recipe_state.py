"""The `delayed` recipe on several ranks, and its history in other layouts."""

import pytest
import torch
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.strategies.fully_parallel import FullyParallelLoadStrategyWrapper
from megatron.core.dist_checkpointing.strategies.torch import TorchDistLoadShardedStrategy
from torch.distributed import checkpoint

from moe_fp8.integrations.megatron import distributed_state_dict
from moe_fp8.integrations.megatron.trainer import parallel_sizes
from moe_fp8.training.checkpoints import Checkpoint

from ..models import experts_of, histories, moe_layer, small_job, trainer
from .flags import RECOMPUTE
from .world import EP, ETP, PP, RANK, RANKS, arrange, on, shared

LOADED_IN = {1: [{}], 2: [{ETP: 2}], 4: [{EP: 2, PP: 2}]}


def build(layout, config=None, recipe="delayed"):
    arrange(**parallel_sizes(small_job(recipe, **layout)))
    return trainer(recipe, config, seq_length=16, micro_batches=2, **layout)


def places(run):
    """The layer and the experts of each of this rank's histories."""
    rank = parallel_state.get_expert_model_parallel_rank()
    for layer in run.chunks[0].module.module.decoder.layers:
        count = layer.mlp.num_local_experts
        yield layer.layer_number - 1, slice(rank * count, (rank + 1) * count)


def distinct_histories(run):
    whole = 1 + torch.arange(2 * 4 * 4 * 1024.0).view(2, 4, 4, 1024)
    return torch.stack([whole[place] for place in places(run)])


@on(2)
def test_the_history_is_saved_whole():
    run = build({EP: 2})
    for experts, window in zip(experts_of(run.chunks[0]), distinct_histories(run), strict=True):
        experts.history.load(window)
    run.save(shared("history/megatron"))
    checkpoint.save(distributed_state_dict(run.chunks[0].module), checkpoint_id=shared("history/torch"))
    index = checkpoint.FileSystemReader(shared("history/torch")).read_metadata().state_dict_metadata
    assert index["decoder.layers.mlp.experts.amax_history_v1"].size == (2, 4, 4, 1024)


@pytest.mark.parametrize("layout", LOADED_IN[RANKS], ids=str)
def test_every_amax_lands_in_its_place(layout):
    if not any(shared("history").iterdir()):
        pytest.skip("two ranks save it first")
    run = build(layout)
    run.resume(Checkpoint(shared("history/megatron"), 1, same_ranks=False))
    assert torch.equal(histories(run), distinct_histories(run))
    for experts in experts_of(run.chunks[0]):
        experts.history.window.zero_()
    checkpoint.load(distributed_state_dict(run.chunks[0].module), checkpoint_id=shared("history/torch"))
    assert torch.equal(histories(run), distinct_histories(run))


@on(4)
def test_ranks_that_share_an_expert_agree_and_recompute_and_resuming_are_bit_equal():
    """Two replicas, each of two expert-tensor ranks."""
    run = build({ETP: 2})
    steps = [run.step(1), run.step(2)]
    run.save(shared("delayed"))
    steps.append(run.step(3))
    largest = histories(run)
    torch.distributed.all_reduce(largest, torch.distributed.ReduceOp.MAX)
    assert torch.equal(histories(run), largest)
    assert largest[..., :3].all()
    assert steps[2].loss < steps[0].loss

    recomputed = build({ETP: 2}, RECOMPUTE)
    assert recomputed.step(1) == steps[0]
    recomputed.resume(Checkpoint(shared("delayed"), 2, same_ranks=True))
    assert recomputed.step(3) == steps[2]
    assert torch.equal(histories(recomputed), largest)


@on(2)
def test_a_replica_that_gets_no_token_takes_part_in_the_update():
    arrange()
    experts, counts = moe_layer("delayed").experts, torch.tensor([0 if RANK else 3] * 4)
    x = torch.full((int(counts.sum()), 64), 2.0, dtype=torch.bfloat16, requires_grad=True)
    experts(x, counts, torch.ones(len(x)))[0].sum().backward()
    torch.optim.SGD(experts.parameters()).step()
    assert experts.history.window[:, 0, 0].tolist() == [2] * 4


@on(2)
def test_replicas_that_share_the_reading_load_a_checkpoint_without_a_history():
    arrange()
    stock, experts, folder = moe_layer(None).experts, moe_layer("delayed").experts, str(shared("no history"))
    dist_checkpointing.save(stock.sharded_state_dict(), folder)
    experts.history.window.fill_(1)
    strategy = FullyParallelLoadStrategyWrapper(TorchDistLoadShardedStrategy(), torch.distributed.group.WORLD)
    experts.load_state_dict(dist_checkpointing.load(experts.sharded_state_dict(), folder, strategy))
    assert not experts.history.window.any()
