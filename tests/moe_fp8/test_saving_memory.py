"""The pre-activation options, and weights that are held in FP8."""

import copy
import dataclasses
import functools

import pytest
import torch

from moe_fp8 import GroupedExperts, expert_mlp, quantize, reuse_weights
from moe_fp8.backends import EMULATED
from moe_fp8.recipes import RECIPES, get_recipe
from moe_fp8.routed_batch import Routing

from ..reference import SMALL, TOLERANCE, assert_close, build, run, run_exactly
from .test_experts import saved_bytes


def with_preactivation(experts, kept):
    other = copy.deepcopy(experts)
    other.recipe = get_recipe(f"{experts.recipe.name}+{kept}_preactivation")
    return other


@pytest.mark.parametrize("recipe", TOLERANCE)
@pytest.mark.parametrize("routed", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
def test_a_recomputed_preactivation_changes_no_bit(native_device, recipe, routed, frozen):
    experts, (x, probs, grad) = build(native_device, SMALL, recipe=recipe)
    experts.fc1_weight.requires_grad_(not frozen)
    plan = Routing(torch.randint(6, (len(x), 2), device=x.device)) if routed else SMALL
    inputs = plan, x, torch.stack([probs, 1 - probs], 1) if routed else probs, grad
    assert_close(run(with_preactivation(experts, "recomputed"), *inputs), run(experts, *inputs), 0)


@pytest.mark.parametrize("recipe", TOLERANCE)
@pytest.mark.parametrize(("activation", "ffn"), [("swiglu", 160), pytest.param("gelu", 256, marks=pytest.mark.gpu)])
def test_an_fp8_preactivation_changes_only_backward(native_device, recipe, activation, ffn):
    experts, inputs = build(native_device, SMALL, 32, ffn, recipe=recipe, activation=activation)
    results, plain = run(with_preactivation(experts, "fp8"), SMALL, *inputs), run(experts, SMALL, *inputs)
    assert torch.equal(results["y"], plain["y"])
    assert not torch.equal(results["x"], plain["x"])
    assert_close(results, run_exactly(experts, SMALL, *inputs), max(TOLERANCE[recipe], TOLERANCE["blockwise"]))


@pytest.mark.parametrize("fc1_trained", [True, False])
def test_the_kernels_keep_the_preactivation_as_the_twins_do(kernel_device, fc1_trained):
    experts, (x, probs, grad) = build(kernel_device, [3, 130], 16, 144, recipe="blockwise+fp8_preactivation")
    experts.requires_grad_(fc1_trained).fc2_weight.requires_grad_()
    x.requires_grad_(fc1_trained)

    def step(experts, device):
        y = experts(x.to(device), [3, 130], probs.to(device))
        y.backward(grad.to(device))
        return {name: value.grad for name, value in experts.named_parameters() if value.requires_grad}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("moe_fp8.ops.select_backend", lambda *_: EMULATED)
        expected = step(copy.deepcopy(experts).cpu(), "cpu")
    assert_close(step(experts, kernel_device), expected, 0.01)


def test_bytes_held_for_each_option(native_device):
    experts, (x, probs, _) = build(native_device, [256, 256], 256, 128)
    x.requires_grad_()
    variants = experts, with_preactivation(experts, "fp8"), with_preactivation(experts, "recomputed")
    held = [saved_bytes(functools.partial(variant, x, [256, 256], probs)) for variant in variants]
    assert [size - held[2] for size in held[:2]] == [512 * 256 * 2, 512 * (256 + 2 * 4)]


def test_recipe_options_by_name_or_field():
    assert get_recipe("RowWise+FP8_preactivation") == get_recipe(
        dataclasses.replace(RECIPES["rowwise"], preactivation="fp8")
    )
    with pytest.raises(ValueError, match=r"Unknown recipe 'blockwise\+fp8'.*\+fp8_preactivation"):
        get_recipe("blockwise+fp8")
    with pytest.raises(ValueError, match="preactivation must be one of"):
        dataclasses.replace(RECIPES["rowwise"], preactivation="fp4")


@pytest.mark.parametrize(("activation", "ffn"), [("swiglu", 128), ("swiglu", 48), ("gelu", 144)])
def test_freezing_changes_neither_the_output_nor_the_gradients(device, activation, ffn):
    experts, inputs = build(device, [0, 9], 144, ffn, activation=activation)
    experts.fc1_weight.requires_grad = experts.fc2_weight.requires_grad = False
    expected = run(experts, [0, 9], *inputs)
    with reuse_weights(experts.freeze_to_fp8().freeze_to_fp8()):
        assert_close(run(experts, [0, 9], *inputs), expected, 0)
        assert not experts.weight_cache.entries


@pytest.mark.parametrize("ffn", [256, 208])
def test_frozen_weights_take_a_byte_each_and_survive_moves_and_state_dicts(native_device, ffn, tmp_path):
    experts, inputs = build(native_device, [4, 9], 208, ffn)
    expected = run(experts.freeze_to_fp8(), [4, 9], *inputs)
    weights = experts.fc1_weight, experts.fc2_weight
    assert sum(w.codes.untyped_storage().nbytes() + w.scales.nbytes for w in weights) <= 1.001 * 2 * 3 * 208 * ffn
    torch.save(experts.cpu().float().state_dict(), tmp_path / "frozen.pt")
    other, _ = build(native_device, [4, 9], 208, ffn)
    other.freeze_to_fp8().load_state_dict(torch.load(tmp_path / "frozen.pt"))
    assert_close(run(other, [4, 9], *inputs), expected, 0)


def test_each_expert_may_have_its_own_frozen_tensor(native_device):
    experts, inputs = build(native_device, [4, 9, 0], 144, 48, bias=False)
    expected = run(experts.freeze_to_fp8(), [4, 9, 0], *inputs)
    weights = [[member.clone() for member in weight] for weight in (experts.fc1_weight, experts.fc2_weight)]
    results = run(experts, [4, 9, 0], *inputs, lambda x, counts, probs: expert_mlp(x, *weights, counts, probs=probs))
    assert_close(results, expected, 0)


def test_frozen_weights_that_would_give_wrong_results_are_refused():
    x, fc1, fc2 = torch.zeros(1, 32), torch.zeros(1, 96, 32), torch.zeros(1, 32, 48)
    with pytest.raises(ValueError, match=r"must be quantized as \[1, 2, 48, 32\]"):
        expert_mlp(x, quantize(fc1, "blockwise_2d"), fc2, [1])
    with pytest.raises(TypeError, match="requires a gradient"):
        expert_mlp(x, fc1, quantize(fc2, "blockwise_2d").requires_grad_(), [1])
    with pytest.raises(ValueError, match="need the 'blockwise' recipe"):
        GroupedExperts(1, 32, 48, recipe="rowwise").freeze_to_fp8()
