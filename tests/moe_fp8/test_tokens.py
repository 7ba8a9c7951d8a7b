"""`forward_tokens` against sorting the rows by hand."""

import pytest
import torch

from moe_fp8 import GroupedExperts

from ..reference import TOLERANCE, assert_close, build, run
from .test_experts import saved_bytes

EXPERTS = 5


def make_case(device, tokens=70, k=3, **options):
    """Expert 1 gets no token, one token is skipped altogether, and another names an expert twice."""
    experts, _ = build(device, [0] * EXPERTS, 144, 64, **options)
    ids = torch.tensor([0, 0, 0, 0, 2, 3, 4, EXPERTS])[torch.randint(8, (tokens, k))]
    ids[:1], ids[1:2] = EXPERTS, 2
    x, grad = torch.randn(2, tokens, 144).to(experts.fc1_weight)
    return experts, ids.to(device), (x.clone(), torch.rand(tokens, k).to(device) + 0.1, grad.clone())


def by_hand(experts):
    def forward(tokens, ids, weights):
        counts = ids.flatten().bincount(minlength=EXPERTS)[:EXPERTS].tolist()
        pairs = ids.flatten().argsort(stable=True)[: sum(counts)]
        # In FP64, where these sums are exact.
        rows = tokens.double()[pairs // ids.shape[1]].to(tokens.dtype)
        y = experts(rows, counts, None if weights is None else weights.flatten()[pairs])
        return torch.zeros_like(tokens).double().index_add(0, pairs // ids.shape[1], y.double()).to(tokens.dtype)

    return forward


@pytest.mark.parametrize("recipe", TOLERANCE)
def test_it_equals_sorted_rows(device, recipe):
    experts, ids, (x, weights, grad) = make_case(device, recipe=recipe)
    x[0], weights[0], grad[0] = torch.nan, torch.nan, torch.nan
    results = run(experts, ids, x, weights, grad, experts.forward_tokens)
    assert_close(results, run(experts, ids, x, weights, grad, by_hand(experts)), 1e-4)
    assert_close(results, run(experts, ids, x, weights, grad, experts.forward_tokens), 0)
    assert not any(results[name][0].any() for name in ("y", "x", "probs"))


@pytest.mark.parametrize(("tokens", "k"), [(0, 2), (1, 1), (3, 8), (200, 1)])
def test_sizes_without_weights(device, tokens, k):
    experts, ids, (x, _, grad) = make_case(device, tokens, k, bias=False)
    inputs = ids.int().T.contiguous().T, x, None, grad
    assert_close(run(experts, *inputs, experts.forward_tokens), run(experts, *inputs, by_hand(experts)), 1e-4)


@pytest.mark.parametrize("frozen", ["fc1", "fc2", "fc"])
def test_frozen_projections(native_device, frozen):
    experts, ids, inputs = make_case(native_device)
    for name, parameter in experts.named_parameters():
        parameter.requires_grad_(not name.startswith(frozen))
    assert_close(run(experts, ids, *inputs, experts.forward_tokens), run(experts, ids, *inputs, by_hand(experts)), 1e-4)


@pytest.mark.parametrize("recipe", ["blockwise", "rowwise", "mxfp8"])
def test_each_token_is_saved_once_in_fp8(native_device, recipe):
    experts = GroupedExperts(8, 1024, 16, recipe=recipe, device=native_device, dtype=torch.bfloat16)
    x, ids = torch.randn(64, 1024).to(experts.fc1_weight), torch.arange(8, device=native_device).repeat(64, 1)
    preactivation, routes = 2 * ids.numel() * 32, 8 * ids.numel()
    assert saved_bytes(lambda: experts.forward_tokens(x, ids)) < 1.04 * x.numel() + preactivation + routes


def test_saved_tensor_hooks_can_move_what_is_saved(native_device):
    experts, ids, inputs = make_case(native_device)
    with torch.autograd.graph.save_on_cpu():
        moved = run(experts, ids, *inputs, experts.forward_tokens)
    assert_close(moved, run(experts, ids, *inputs, experts.forward_tokens), 0)


@pytest.mark.parametrize(
    ("ids", "weights", "message"),
    [
        ([[0], [1]], None, "expert_ids must be a tensor"),
        (torch.zeros(2).int(), None, r"expert_ids must be \[2, k\]"),
        (torch.zeros(3, 1).int(), None, r"expert_ids must be \[2, k\]"),
        (torch.zeros(2, 1), None, "expert_ids must hold integers"),
        (torch.tensor([[0], [3]]), None, "between 0 and 2, but range from 0 to 3"),
        (torch.tensor([[0], [-1]]), None, "between 0 and 2, but range from -1 to 0"),
        (torch.zeros(2, 1).int(), torch.ones(2), "weights must be 2 x 1 floats"),
    ],
)
def test_bad_routing(ids, weights, message):
    with pytest.raises((ValueError, TypeError), match=message):
        GroupedExperts(2, 16, 16).forward_tokens(torch.zeros(2, 16), ids, weights)
