"""FP8 dispatch against Megatron's own all-to-all."""

from unittest import mock

import pytest
import torch

from ....reference import assert_close
from ..flags import assert_trains_like, flagged
from ..models import moe_layer
from ..test_layer import results
from .world import EP, RANK, arrange, on

pytestmark = on(2)
CASES = {
    "plain": {},
    "top-4 with bias": {"moe_router_topk": 4, "add_bias_linear": True},
    "one local expert": {"num_moe_experts": 2},
    "dropped tokens": {"moe_expert_capacity_factor": 0.8},
    "padded to capacity": {"moe_expert_capacity_factor": 1.5, "moe_pad_expert_input_to_capacity": True},
}


@pytest.fixture(scope="module", autouse=True)
def expert_parallel(one_rank):
    arrange(**{EP: 2})


def layers(recipe, **fields):
    return (moe_layer(recipe, moe_fp8_dispatch=dispatch, **{EP: 2} | fields) for dispatch in (True, False))


@pytest.mark.parametrize(
    ("recipe", "case"), [*(("blockwise", case) for case in CASES), ("rowwise", "plain"), ("mxfp8", "plain")]
)
def test_forward_is_bit_equal_and_backward_close(recipe, case):
    ours, plain = (results(layer, seed=RANK) for layer in layers(recipe, **CASES[case]))
    assert torch.equal(ours["y"], plain["y"])
    # Only what is made from the gradient's codes differs. In MXFP8 and for a bias, that is one more rounding.
    assert_close(ours, plain, 0.04 if recipe == "mxfp8" or "bias" in case else 1e-3)


@pytest.mark.parametrize("recipe", ["blockwise", "rowwise", "mxfp8"])
def test_tokens_and_their_gradients_take_half_the_bytes(recipe):
    sent = []
    for layer in layers(recipe, hidden_size=256):
        x = torch.randn(50, 2, 256, generator=torch.Generator().manual_seed(RANK)).bfloat16().requires_grad_()
        with mock.patch.object(
            torch.distributed, "all_to_all_single", wraps=torch.distributed.all_to_all_single
        ) as swap:
            y = layer(x)[0]
            forward = len(swap.call_args_list)
            y.sum().backward()
        for calls in (swap.call_args_list[:forward], swap.call_args_list[forward:]):
            # The probabilities are vectors, and the last matrix holds the partial sums that come back.
            *tokens, _ = (call.args[1].nbytes for call in calls if call.args[1].ndim == 2)
            sent.append(sum(tokens))
    assert sent[2] == sent[3] == 2 * x.nbytes
    assert max(sent[:2]) <= 0.53 * sent[2]


@pytest.mark.parametrize("bias", [False, True])
def test_a_rank_that_gets_no_token(bias):
    found = []
    for layer in layers("blockwise", add_bias_linear=bias):
        layer.router.gating = lambda x, gating=layer.router.gating: gating(x) + torch.tensor([20.0, 20.0, 0.0, 0.0])
        found.append(results(layer, seed=RANK))
    assert torch.equal(found[0]["y"], found[1]["y"])
    assert {bool(value.any()) for name, value in found[0].items() if "experts" in name} == {RANK == 0}


@pytest.mark.parametrize(
    "flags",
    [
        {
            "overlap_grad_reduce": True,
            "overlap_param_gather": True,
            "config": {"recompute_granularity": "selective", "recompute_modules": ["moe"]},
        },
        {
            "config": {"moe_shared_expert_intermediate_size": 64, "moe_shared_expert_overlap": True},
            "optimizer": {"use_distributed_optimizer": False},
            "ddp": {"use_distributed_optimizer": False},
        },
        {"config": {"first_last_layers_bf16": True, "num_layers_at_end_in_bf16": 0}},
    ],
    ids=["overlap and recompute", "shared experts", "a bf16 layer"],
)
def test_it_trains_like_bf16_dispatch(flags):
    runs = (
        flagged("blockwise", moe_fp8_dispatch=dispatch, seq_length=16, lr=1e-4, **{EP: 2} | flags)
        for dispatch in (True, False)
    )
    assert_trains_like(*runs, loss=1e-3, grad_norm=1e-2)
