"""Sharded experts against stock ones, and their checkpoints in other layouts."""

import itertools

import pytest
import torch
from megatron.core import dist_checkpointing, parallel_state
from torch.distributed import checkpoint

from moe_fp8.integrations.megatron import distributed_state_dict

from ....reference import assert_close
from ..models import by_grouped_name, load_with_megatron, load_with_torch, moe_layer
from ..optimizers import OptimizedLayer
from .world import EP, ETP, RANKS, arrange, on, shared

SAVED_IN = {"EP2": {EP: 2}, "expert TP2": {ETP: 2}}
LOADED_IN = {1: [{}], 2: list(SAVED_IN.values()), 4: [{EP: 4}, {EP: 2, ETP: 2}]}
CLASSES = {"ours": "bf16", "stock": None}
FP32 = {"params_dtype": torch.float32, "bf16": False}


def build(layout, **fields):
    arrange(**layout)
    return {name: moe_layer(recipe, **FP32 | layout | fields).experts for name, recipe in CLASSES.items()}


def distinct_values(experts):
    """This rank's part of weights in which no two elements are equal."""
    first = parallel_state.get_expert_model_parallel_rank() * experts.num_local_experts
    rank, ranks = parallel_state.get_expert_tensor_parallel_rank(), experts.config.expert_tensor_parallel_size
    whole = 1 + torch.arange(4 * 3 * 96 * 64.0).view(4, 3, 96, 64)
    values = {}
    for index in range(experts.num_local_experts):
        gate, up, down = whole[first + index].chunk(ranks, dim=1)[rank]
        values |= {f"linear_fc1.weight{index}": torch.cat([gate, up]), f"linear_fc2.weight{index}": down.T}
    return values


def were_saved():
    if not any(shared("saved").iterdir()):
        pytest.skip("two ranks save them first")


@on(2)
@pytest.mark.parametrize("layout", SAVED_IN)
@pytest.mark.parametrize("on_cpu", [False, True])
def test_weights_and_outputs_are_those_of_stock(layout, on_cpu):
    ours, stock = build(SAVED_IN[layout], use_cpu_initialization=on_cpu).values()
    assert_close(by_grouped_name(ours), by_grouped_name(stock), 0)
    assert not any(parameter.allreduce for parameter in ours.parameters())
    counts = torch.full([ours.num_local_experts], 5)
    inputs = torch.randn(int(counts.sum()), 64), counts, torch.rand(int(counts.sum()))
    assert_close({"y": ours(*inputs)[0]}, {"y": stock(*inputs)[0]}, 1e-5)


@on(2)
@pytest.mark.parametrize("layout", SAVED_IN)
def test_both_libraries_save_the_whole_tensors(layout):
    for name, experts in build(SAVED_IN[layout]).items():
        experts.load_state_dict(distinct_values(experts))
        dist_checkpointing.save(experts.sharded_state_dict(), str(shared(f"saved/{layout}/{name}/megatron")))
        checkpoint.save(distributed_state_dict(experts), checkpoint_id=shared(f"saved/{layout}/{name}/torch"))
        for library in ("megatron", "torch"):
            index = checkpoint.FileSystemReader(shared(f"saved/{layout}/{name}/{library}")).read_metadata()
            assert index.state_dict_metadata["experts.linear_fc1.weight"].size == (4, 192, 64)


@pytest.mark.parametrize("layout", LOADED_IN[RANKS], ids=str)
def test_every_element_lands_in_its_place(layout):
    were_saved()
    routes = [("megatron", load_with_megatron), ("megatron", load_with_torch), ("torch", load_with_torch)]
    classes = build(layout)
    for saved_in, (source, target), (library, load) in itertools.product(
        SAVED_IN, [("ours", "ours"), ("ours", "stock"), ("stock", "ours")], routes
    ):
        experts = classes[target]
        for parameter in experts.parameters():
            parameter.data.fill_(torch.nan)
        load(experts, shared(f"saved/{saved_in}/{source}/{library}"))
        assert_close(by_grouped_name(experts), distinct_values(experts), 0)


@on(2)
@pytest.mark.parametrize(("format", "width"), [("fully_reshardable", 16), ("dp_reshardable", 64), (None, 16)])
def test_an_optimizer_with_expert_parallelism_continues(format, width):
    """At width 16, the second rank's share of the router's buffer is all padding."""
    arrange(**{EP: 2})
    first, second = (OptimizedLayer("blockwise", format, hidden_size=width, **{EP: 2}) for _ in range(2))
    first.steps(1, 2).save(shared(f"optimizer/{format}")).steps(3)
    assert_close(second.load(shared(f"optimizer/{format}")).steps(3).weights(), first.weights(), 0)


@pytest.mark.parametrize("recipe", ["blockwise", None])
def test_optimizer_state_goes_between_layouts_with_and_without_expert_parallelism(recipe):
    """One rank has one optimizer, and the others a chain of two. The state goes from 1 to 2, and from 2 to 4 and 1."""
    arrange(**{EP: RANKS})
    loaded, fresh = (OptimizedLayer(recipe, "fully_reshardable", **{EP: RANKS}) for _ in range(2))
    fresh.steps(1, 2)
    source = shared("optimizer/of one rank" if RANKS == 2 else "optimizer/fully_reshardable")
    if not any(source.iterdir()):
        source = shared("optimizer/of one rank")
        fresh.save(source)
    loaded.load(source)
    torch.testing.assert_close(*(run.steps(3).adam_states() for run in (loaded, fresh)), rtol=0, atol=0)
