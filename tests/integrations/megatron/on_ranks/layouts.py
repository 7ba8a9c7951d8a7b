"""Every layout goes on from one rank's checkpoint as that rank does."""

import json

import pytest
import torch
from megatron.core.utils import init_method_normal

from moe_fp8.integrations.megatron.trainer import parallel_sizes
from moe_fp8.training.checkpoints import Checkpoint

from ....reference import relative_error
from ..models import small_job, trainer
from .world import EP, ETP, PP, RANKS, TP, arrange, on, shared

# Whole products give the same bits on any rank, and only the order of FP32 sums differs.
WHOLE_PRODUCTS = {"loss": 1e-4, "grad_norm": 1e-4, "moments": 0.02}
# Tensor parallelism rounds partial sums to BF16, which sends a few tokens to another expert.
SPLIT_PRODUCTS = {"loss": 3e-3, "grad_norm": 5e-3, "moments": 0.35}
MODEL = {"num_layers": 4, "seq_length": 16, "micro_batch_size": 2}
MICRO_BATCHES = 4
# With Megatron's small initial weights, the experts' gradients would be too little of the norm to show in it.
WEIGHTS = dict.fromkeys(["init_method", "output_layer_init_method"], init_method_normal(0.1)) | {
    "embedding_init_method": init_method_normal(1.0)
}

OVERLAP = {"overlap_grad_reduce": True, "overlap_param_gather": True}
ALLGATHER = {"moe_token_dispatcher_type": "allgather"}
INTERLEAVED = {PP: 2, "virtual_pipeline_model_parallel_size": 2}
LAYOUTS = {
    "EP2": (2, {EP: 2}),
    "EP2, allgather, overlap": (2, {EP: 2} | ALLGATHER | OVERLAP),
    "EP2 x TP2": (2, {EP: 2, TP: 2}),
    "EP2 x expert TP2": (4, {EP: 2, ETP: 2}),
    "EP2 x expert TP2 x TP2, allgather, overlap": (4, {EP: 2, ETP: 2, TP: 2} | ALLGATHER | OVERLAP),
    "EP2 x PP2": (4, {EP: 2, PP: 2}),
    "EP2 x PP2, interleaved, overlap": (4, {EP: 2} | INTERLEAVED | OVERLAP),
    "EP2 x DP2, overlap": (4, {EP: 2} | OVERLAP),
}


def build(**fields):
    replicas = RANKS // fields.get(TP, 1) // fields.get(PP, 1)
    fields |= MODEL | {"micro_batches": MICRO_BATCHES // replicas}
    arrange(**parallel_sizes(small_job("blockwise", **fields)))
    return trainer("blockwise", WEIGHTS, **fields)


def moments(run):
    """Adam's mean gradient shows a wrong scale in one parameter, which would vanish in the norm of all."""
    states = (optimizer.optimizer.state for optimizer in run.optimizer.chained_optimizers)
    return [entry["exp_avg"].clone() for state in states for entry in state.values()]


def errors(run):
    """Against one rank, over steps 2 and 3."""
    run.resume(Checkpoint(shared("step 1"), 1, same_ranks=False))
    steps = torch.tensor([run.step(number)[:4] for number in (2, 3)], dtype=torch.float64)
    expected = torch.tensor(json.loads((shared("steps") / "log").read_text()), dtype=torch.float64)
    _, loss, grad_norm, tokens = (steps / expected - 1).abs().amax(0).tolist()
    assert tokens == 0
    found = moments(run)
    run.resume(Checkpoint(shared("step 3"), 3, same_ranks=False))
    worst = torch.tensor(max(map(relative_error, found, moments(run))))
    torch.distributed.all_reduce(worst, torch.distributed.ReduceOp.MAX)
    return {"loss": loss, "grad_norm": grad_norm, "moments": worst.item()}


def exceeded(run, tolerance):
    return {name: error for name, error in errors(run).items() if not error <= tolerance[name]}


@on(1)
def test_one_rank_repeats_itself():
    run = build()
    run.step(1)
    run.save(shared("step 1"))
    (shared("steps") / "log").write_text(json.dumps([run.step(2)[:4], run.step(3)[:4]]))
    run.save(shared("step 3"))
    assert not any(errors(build()).values())


@pytest.mark.parametrize("name", [pytest.param(name, marks=on(ranks)) for name, (ranks, _) in LAYOUTS.items()])
def test_a_layout_matches_one_rank(name):
    _, fields = LAYOUTS[name]
    assert not exceeded(build(**fields), SPLIT_PRODUCTS if fields.keys() & {TP, ETP} else WHOLE_PRODUCTS)


@on(2)
@pytest.mark.parametrize("factor", [0.5, 2])
def test_the_wider_tolerance_catches_a_wrong_scale_of_expert_gradients(factor):
    run = build(**{EP: 2})
    for bucket in run.chunks[0].expert_parallel_buffers[0].buckets:
        bucket.gradient_scaling_factor *= factor
    assert exceeded(run, SPLIT_PRODUCTS).keys() >= {"grad_norm", "moments"}
