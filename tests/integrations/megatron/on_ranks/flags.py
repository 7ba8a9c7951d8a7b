"""The flags and the hard cases that take two ranks."""

from unittest import mock

import pytest
import torch
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.moe import token_dispatcher

from ....reference import TOLERANCE, assert_close
from ..flags import assert_trains_like, flagged, steps
from ..models import experts_of, gradients
from .world import CP, EP, RANK, arrange, on

pytestmark = on(2)
OVERLAP = {"overlap_grad_reduce": True}
RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
WHOLE_OPTIMIZER = {part: {"use_distributed_optimizer": False} for part in ("ddp", "optimizer")}


def build(recipe="blockwise", **flags):
    return flagged(recipe, **{EP: 2, "seq_length": 16} | flags)


@pytest.fixture(scope="module", autouse=True)
def expert_parallel(one_rank):
    arrange(**{EP: 2})


def expert_gradients(run):
    return {name: gradient for name, gradient in gradients(run).items() if ".experts." in name}


def test_expert_parallelism_trains_as_stock_does():
    shared = {"moe_shared_expert_intermediate_size": 64, "moe_shared_expert_overlap": True}
    ours, stock = (
        build(recipe, config=shared, moe_router_topk=4, lr=1e-4, **OVERLAP) for recipe in ("blockwise", "off")
    )
    assert_trains_like(ours, stock, loss=1e-3, grad_norm=1e-2)
    assert_close(expert_gradients(ours), expert_gradients(stock), TOLERANCE["blockwise"])


@pytest.mark.parametrize("optimizer", [{"overlap_param_gather": True}, WHOLE_OPTIMIZER], ids=["distributed", "whole"])
def test_overlap_and_recompute_together_change_nothing(optimizer):
    assert_trains_like(build(config=RECOMPUTE, **OVERLAP | optimizer), build(), loss=1e-4, grad_norm=1e-4)


@pytest.mark.parametrize("delayed", [False, True])
@pytest.mark.parametrize(("recipe", "count"), [("blockwise", 4), ("bf16", 2)])
def test_overlapped_expert_communication_counts_each_gradient_once(recipe, count, delayed, monkeypatch):
    """This schedule may free the experts' input after forward. With one local expert, nothing has copied it."""
    monkeypatch.setattr(SelfAttention, "backward_dw", lambda _: None)  # Only Transformer Engine's layers delay theirs.
    late = {"overlap_moe_expert_parallel_comm": True, "delay_wgrad_compute": delayed}
    job = {"num_experts": count, "bias": True, "lr": 1e-9}
    runs = build(recipe, late=late, **job, **OVERLAP), build(recipe, **job)
    experts = experts_of(runs[0].chunks[0])[0]
    with mock.patch.object(experts, "backward_dw", wraps=experts.backward_dw) as backward_dw:
        for run in runs:
            steps(run, 1, 2)
    assert backward_dw.call_count == (2 * 3 if delayed else 0)
    assert_close(*map(expert_gradients, runs), 1e-5)


def test_router_padding_changes_nothing(monkeypatch):
    # Megatron takes this from the dense layers' FP8 recipe.
    monkeypatch.setattr(token_dispatcher, "get_align_size_for_quantization", lambda config: 16)
    padded, plain = build(late={"moe_router_padding_for_quantization": True}), build()
    counts = []
    experts_of(padded.chunks[0])[0].register_forward_pre_hook(lambda _, args: counts.extend(args[1].tolist()))
    assert_trains_like(padded, plain, loss=1e-3, grad_norm=1e-2)
    assert {count % 16 for count in counts} == {0}


def test_a_rank_that_gets_no_token_takes_part_with_zero_gradients():
    run, rows = build(bias=True, overlap_param_gather=True, **OVERLAP), []
    steps(run, 1)
    assert all(gradient.any() for gradient in expert_gradients(run).values())
    for layer in run.chunks[0].module.module.decoder.layers:
        router = layer.mlp.router
        router.gating = lambda x, gating=router.gating: gating(x) + torch.tensor([20.0, 20.0, 0.0, 0.0])
    for experts in experts_of(run.chunks[0]):
        experts.register_forward_hook(lambda module, args, out: rows.append((*out[0].shape, out[0].requires_grad)))
    assert all(0 < step.grad_norm < 100 for step in steps(run, 2, 3))
    assert set(rows) == {(0 if RANK else 2 * 2 * 32, 64, True)}
    assert {bool(gradient.any()) for gradient in expert_gradients(run).values()} == {RANK == 0}


@pytest.mark.parametrize("merge_gib", [0, 1])
def test_replicas_reduce_whole_gradients_when_a_projection_spans_buckets(merge_gib):
    """Only a projection's first parameter tells DDP that it is ready, and a merged gradient is written late."""
    arrange()
    job = {"seq_length": 16, "lr": 1e-9, "bias": True}
    ours = flagged("blockwise", ddp={"bucket_size": 5000}, moe_fp8_merge_gib=merge_gib, **job, **OVERLAP)
    plain = flagged("blockwise", **job)
    assert len(ours.chunks[0].bucket_groups) > 8
    assert_trains_like(ours, plain, loss=1e-5, grad_norm=1e-5)


def test_context_parallel_ranks_sum_their_gradients_as_with_stock():
    """Attention across ranks is Transformer Engine's. Here, each rank attends to its own tokens."""
    arrange(**{CP: 2})
    ours, stock = (
        flagged(recipe, {CP: 2}, moe_router_topk=4, lr=1e-4, seq_length=16) for recipe in ("blockwise", "off")
    )
    assert_trains_like(ours, stock, loss=1e-3, grad_norm=1e-2)
    assert_close(expert_gradients(ours), expert_gradients(stock), TOLERANCE["blockwise"])
