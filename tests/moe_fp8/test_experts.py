"""`GroupedExperts` against an FP64 reference, on every back end."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from moe_fp8.activations import ACTIVATIONS

from ..reference import (
    SMALL,
    TOLERANCE,
    UNALIGNED,
    assert_close,
    assert_identical,
    build,
    count_calls,
    relative_error,
    run,
    run_exactly,
)

RECIPES = list(TOLERANCE)


def assert_matches_reference(experts, counts, inputs):
    results = run(experts, counts, *inputs)
    assert_close(results, run_exactly(experts, counts, *inputs), TOLERANCE[experts.recipe.name])
    return results


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("counts", [UNALIGNED, [5743]], ids=["unaligned", "5743"])
def test_unaligned_counts(device, recipe, counts):
    experts, inputs = build(device, counts, recipe=recipe)
    results, expected = assert_matches_reference(experts, counts, inputs), run_exactly(experts, counts, *inputs)
    # The error of a small expert would vanish in the total. Its few values also scatter more.
    for name, ours in results.items():
        if name != "probs":
            sizes = counts if name in ("x", "y") else 1
            assert max(map(relative_error, ours.split(sizes), expected[name].split(sizes))) < 2 * TOLERANCE[recipe]


@pytest.mark.parametrize("recipe", RECIPES)
def test_one_row(device, recipe):
    experts, (x, _, grad) = build(device, [0, 1], 256, 256, recipe=recipe)
    assert_matches_reference(experts, [0, 1], (x, None, grad))


@pytest.mark.parametrize(("hidden", "ffn"), [(160, 192), (192, 160), (1408, 64), (64, 1856), (2880, 64), (64, 2880)])
def test_unaligned_widths(device, hidden, ffn):
    experts, inputs = build(device, [100, 30], hidden, ffn)
    assert_matches_reference(experts, [100, 30], inputs)


@pytest.mark.interpret_all_recipes
@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise", "mxfp8"])
def test_unaligned_widths_in_other_recipes(device, recipe):
    # Without a bias to sum over square tiles, `rowwise` gives each program whole rows.
    experts, inputs = build(device, [100, 30], 176, 144, recipe=recipe, bias=recipe != "rowwise")
    assert_matches_reference(experts, [100, 30], inputs)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(native_device, activation):
    experts, inputs = build(native_device, SMALL, activation=activation, recipe="bf16", dtype=torch.float32)
    assert_close(run(experts, SMALL, *inputs), run_exactly(experts, SMALL, *inputs), 1e-4)


@pytest.mark.parametrize("activation", ["geglu", "gpt_oss", "gelu", "squared_relu"])
def test_activations_in_fp8(device, activation):
    experts, inputs = build(device, SMALL, 128, 160, activation=activation, bias=False)
    assert_matches_reference(experts, SMALL, inputs)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_other_dtypes(device, recipe, dtype):
    experts, inputs = build(device, SMALL, dtype=dtype, recipe=recipe)
    assert assert_matches_reference(experts, SMALL, inputs)["y"].dtype == dtype


@pytest.mark.parametrize("recipe", RECIPES)
def test_autocast_computes_in_its_dtype(device, recipe):
    experts, inputs = build(device, SMALL, dtype=torch.float32, recipe=recipe)
    results = run(experts, SMALL, *inputs, forward=torch.autocast(device.type, torch.bfloat16)(experts.forward))
    assert (results["y"].dtype, results["fc1_weight"].dtype) == (torch.bfloat16, torch.float32)
    assert_close(results, run_exactly(experts, SMALL, *inputs), TOLERANCE[recipe])


def test_strided_inputs_and_forms_of_counts_change_nothing(device):
    experts, (x, probs, grad) = build(device, SMALL)
    plain = run(experts, SMALL, x, probs, torch.ones_like(grad))
    strided = x.T.contiguous().T, torch.stack([probs, probs], 1)[:, 0], grad.new_ones(()).expand_as(grad)
    on_device = torch.tensor(SMALL, device=device).repeat_interleave(2)[::2]
    for counts in (tuple(SMALL), torch.tensor(SMALL, dtype=torch.int32), on_device):
        assert_close(run(experts, counts, *strided), plain, 0)


@pytest.mark.interpret_all_recipes
@pytest.mark.parametrize("recipe", RECIPES)
def test_empty_experts_get_zero_gradients(device, recipe):
    experts, inputs = build(device, SMALL, recipe=recipe)
    results = assert_matches_reference(experts, SMALL, inputs)
    assert not any(results[name][::2].any() for name, _ in experts.named_parameters())


@pytest.mark.parametrize("recipe", RECIPES)
def test_no_rows_at_all(device, recipe):
    experts, inputs = build(device, [0, 0], recipe=recipe)
    fired = []
    experts.fc2_weight.register_post_accumulate_grad_hook(fired.append)
    results = run(experts, [0, 0], *inputs)
    assert results["y"].shape == results["x"].shape == (0, 64)
    assert len(fired) == 1
    assert not any(results[name].any() for name, _ in experts.named_parameters())


@pytest.mark.parametrize("recipe", RECIPES)
def test_rows_beyond_device_counts_are_ignored(device, recipe, monkeypatch):
    counts = [100, 0, 200]
    experts, inputs = build(device, counts, recipe=recipe)
    clean = run(experts, counts, *inputs)
    if device.type == "cpu":  # Let CPU counts pass for counts that the host cannot read.
        monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    padded = [torch.cat([tensor, torch.full_like(tensor[:212], torch.nan)]) for tensor in inputs]
    results = run(experts, torch.tensor(counts, device=device), *padded)
    for name in ("y", "x", "probs"):
        assert not results[name][300:].any()
        results[name] = results[name][:300]
    assert_close(results, clean, 1e-6)


@pytest.mark.parametrize("size", [0, 1e-23, 1e-37])
def test_tiny_blocks_stay_finite(device, size):
    experts, (x, probs, grad) = build(device, SMALL, bias=False)
    results = run(experts, SMALL, x * size, probs, grad * size)
    assert all(result.isfinite().all() for result in results.values())
    assert size or not any(result.any() for result in results.values())


@pytest.mark.parametrize("recipe", RECIPES)
def test_tiny_gradients_keep_their_accuracy(device, recipe):
    experts, (x, probs, grad) = build(device, SMALL, recipe=recipe)
    assert_matches_reference(experts, SMALL, (x, probs, grad * 1e-9))


@pytest.mark.parametrize(
    ("activation", "recipe"),
    [("gpt_oss", "blockwise"), ("squared_relu", "blockwise"), *(("swiglu", recipe) for recipe in RECIPES[:-1])],
)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("where", ["x", "grad"])
def test_a_non_finite_value_reaches_the_results(device, activation, recipe, poison, where):
    experts, (x, probs, grad) = build(device, SMALL, activation=activation, recipe=recipe)
    (x if where == "x" else grad)[7, 3] = poison
    results = run(experts, SMALL, x, probs, grad)
    for name in ("y" if where == "x" else "x", "fc1_weight", "fc2_weight"):
        assert not results[name].isfinite().all(), name


@pytest.mark.parametrize("recipe", ["blockwise", "rowwise", "mxfp8"])
def test_a_token_does_not_depend_on_its_batch(device, recipe):
    experts, (x, probs, _) = build(device, [200], recipe=recipe)
    x[50:] *= 1000
    assert_identical(experts(x, [200], probs)[:50], experts(x[:50], [50], probs[:50]))


def saved_bytes(forward):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.nbytes), lambda _: None):
        forward()
    return sum(sizes)


@pytest.mark.parametrize("frozen", [("fc1",), ("fc2",), ("fc1", "fc2")], ids="+".join)
def test_frozen_projections(device, frozen, monkeypatch):
    experts, (x, probs, grad) = build(device, SMALL)
    trainable = run(experts, SMALL, x, probs, grad)
    x.requires_grad_()
    held = saved_bytes(lambda: experts(x, SMALL, probs))
    for name, parameter in experts.named_parameters():
        parameter.requires_grad_(not name.startswith(frozen))
    calls = count_calls(monkeypatch, experts, "gemm", "weight_gradient")
    results = run(experts, SMALL, x, probs, grad)
    assert_close(results, {name: value for name, value in trainable.items() if not name.startswith(frozen)}, 0)
    assert len(calls) == 2 - len(frozen)
    assert held - saved_bytes(lambda: experts(x, SMALL, probs)) >= x.numel() * ("fc1" in frozen)


@pytest.mark.parametrize("name", ["fc1_weight", "fc1_bias", "fc2_weight", "fc2_bias", "probs"])
@pytest.mark.parametrize("recipe", ["blockwise", "delayed", "bf16"])
def test_one_gradient_alone(device, recipe, name):
    experts, (x, probs, grad) = build(device, SMALL, recipe=recipe)
    expected = run(experts, SMALL, x, probs, grad)[name]
    experts.requires_grad_(False)
    wanted = (probs if name == "probs" else getattr(experts, name)).requires_grad_()
    assert relative_error(torch.autograd.grad(experts(x, SMALL, probs), wanted, grad)[0], expected) < 1e-3


def test_backward_holds_the_input_in_fp8_and_the_pre_activation(native_device):
    experts, (x, probs, _) = build(native_device, [256, 256], 256, 128)
    assert saved_bytes(lambda: experts(x, [256, 256], probs)) < 1.02 * 512 * (256 + 2 * 256)
    with torch.no_grad():
        assert saved_bytes(lambda: experts(x, [256, 256], probs)) == 0


@pytest.mark.parametrize("reentrant", [False, True])
def test_recompute_is_bit_equal(native_device, reentrant):
    experts, inputs = build(native_device, SMALL)
    recomputed = run(experts, SMALL, *inputs, lambda *args: checkpoint(experts, *args, use_reentrant=reentrant))
    assert_close(recomputed, run(experts, SMALL, *inputs), 0)


def test_saved_tensor_hooks_can_move_what_is_saved(native_device):
    experts, inputs = build(native_device, SMALL)
    with torch.autograd.graph.save_on_cpu():
        moved = run(experts, SMALL, *inputs)
    assert_close(moved, run(experts, SMALL, *inputs), 0)


def test_a_compiled_model_gives_the_same_results(native_device):
    experts, inputs = build(native_device, SMALL)
    with torch.compiler.set_stance("default"):
        compiled = run(experts, SMALL, *inputs, torch.compile(experts, backend="aot_eager"))
    assert_close(compiled, run(experts, SMALL, *inputs), 0)
