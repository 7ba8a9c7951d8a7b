import pytest
import torch

from moe_fp8 import GroupedExperts, backends
from moe_fp8.health import measure_health

from ..reference import assert_close, run

COUNTS = [5, 0, 130]
OPERANDS = "input", "activation", "output_gradient", "preactivation_gradient"


def layer(device, recipe="blockwise", rows=135):
    experts = GroupedExperts(3, 32, 32, bias=True, recipe=recipe, device=device, dtype=torch.bfloat16)
    x, grad = (1 + torch.rand(2, rows, 32, device=device)).bfloat16()
    return experts, x, torch.ones(rows, device=device), grad


def measured(experts, *inputs, forward=None):
    with measure_health(experts) as health:
        run(experts, *inputs, forward)
    return health


@pytest.mark.parametrize("recipe", ["blockwise", "rowwise", "tensorwise", "mxfp8", "blockwise+fp8_preactivation"])
@pytest.mark.parametrize("routed", [False, True])
def test_every_copy_is_measured_and_no_result_changes(native_device, recipe, routed):
    experts, x, probs, grad = layer(native_device, recipe)
    inputs, forward = (COUNTS, x, probs, grad), None
    if routed:
        inputs, forward = (torch.randint(4, (135, 1)).to(x.device), x, probs[:, None], grad), experts.forward_tokens
    with measure_health(experts) as health:
        results = run(experts, *inputs, forward)
    assert_close(results, run(experts, *inputs, forward), 0)
    assert health.counts.keys() == {"weights", *OPERANDS, *(f"{operand}_columns" for operand in OPERANDS)}
    assert all(counts[0] > 0 for counts in health.counts.values())
    assert max(health.shares().values()) < 0.01


def test_underflow_is_counted_exactly(device):
    experts, x, probs, grad = layer(device, rows=140)
    x[0, 0], grad[7, :3], x[135:] = 1e7, 1e-9, torch.nan  # The last rows belong to no expert.
    with torch.no_grad():
        experts.fc2_weight[2, 0, :5] = 1e-12
    counts = torch.tensor(COUNTS, device=device)
    if counts.is_cpu:
        x, probs, grad = x[:135], probs[:135], grad[:135]
    health = measured(experts, counts, x, probs, grad)
    assert health.counts["input"].tolist() == [135 * 32, 31, 0]  # The rest of the outlier's row,
    assert health.counts["input_columns"].tolist() == [135 * 32 - 31, 4 * 32, 0]  # and then the rest of its tile.
    assert health.counts["output_gradient"].tolist() == [135 * 32, 3, 0]
    assert health.counts["weights"][1] >= 2 * 5
    assert health.shares()["input/underflow"] == 31 / (135 * 32)


def test_a_delayed_scale_that_is_too_small_saturates(native_device):
    experts, x, probs, grad = layer(native_device, "delayed")
    assert not measured(experts, COUNTS, x, probs, grad).shares()["input/saturation"]
    experts.history.update()
    x[:27] *= 4
    shares = measured(experts, COUNTS, x, probs, grad).shares()
    assert shares["input/saturation"] == 27 / 135
    assert shares["activation/saturation"] > 0 == shares["output_gradient/saturation"]


def test_layers_are_told_apart_and_nothing_stays_behind(native_device):
    (first, *inputs), (second, *_) = layer(native_device), layer(native_device)
    plain = backends.select_backend(first.recipe, native_device)
    with measure_health(torch.nn.ModuleDict({"a": first, "b": second})) as health:
        run(second, COUNTS, *inputs)
        with pytest.raises(ValueError, match="tokens_per_expert"):
            first(inputs[0], [1])
        assert backends.select_backend(first.recipe, native_device) is plain
    before = health.shares(), health.counts["b/input"].tolist()
    run(first, COUNTS, *inputs), run(second, COUNTS, *inputs)
    assert (health.shares(), health.counts["b/input"].tolist()) == before
    assert all(name.startswith("b/") for name in health.counts)


def test_a_model_without_experts_is_an_error():
    with pytest.raises(ValueError, match="none of moe-fp8's experts"), measure_health(torch.nn.Linear(1, 1)):
        pass
