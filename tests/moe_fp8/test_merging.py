import math

import pytest
import torch

from moe_fp8 import GradientSink, merge_weight_gradients

from ..reference import assert_close, build, count_calls, make_inputs, run

SPLITS = [[5, 0, 130], [0, 0, 7], [129, 0, 1], [0, 0, 0], [3, 0, 3], [1, 0, 0]]


def with_sinks(device, recipe="blockwise"):
    experts, _ = build(device, SPLITS[0], 48, 32, recipe=recipe)
    experts.sinks = {
        name: GradientSink(torch.full_like(value, 7).float()) for name, value in experts.named_parameters()
    }
    return experts, [(counts, *make_inputs(experts, counts)) for counts in SPLITS]


def accumulate(experts, batches, zeroed=True):
    for sink in experts.sinks.values():
        sink.zero_() if zeroed else sink.buffer.fill_(7)
    for batch in batches:
        run(experts, *batch)


def gradients(experts):
    return {name: sink.buffer.clone() for name, sink in experts.sinks.items()}


@pytest.mark.parametrize("recipe", ["blockwise", "rowwise", "mxfp8", "tensorwise", "bf16"])
@pytest.mark.parametrize("zeroed", [False, True])
def test_four_micro_batches_share_a_product(native_device, recipe, zeroed, monkeypatch):
    experts, batches = with_sinks(native_device, recipe)
    accumulate(experts, batches, zeroed)
    expected, calls = gradients(experts), count_calls(monkeypatch, experts, "gemm", "weight_gradient")
    with merge_weight_gradients(1) as merger:
        accumulate(experts, batches, zeroed)
    # Merged per-tensor operands take Hopper's other main loop, whose tensor cores round at other places.
    assert_close(
        gradients(experts), expected, 1e-4 if recipe == "tensorwise" and native_device.type == "cuda" else 1e-6
    )
    assert [len(factors) for factors, *_ in calls] == ([1] * 12 if recipe == "bf16" else [4, 4, 2, 2])
    assert merger.held_bytes == 0


def test_the_budget_holds(native_device):
    experts, batches = with_sinks(native_device)
    accumulate(experts, batches)
    expected, held = gradients(experts), []
    with merge_weight_gradients(40_000 / 2**30) as merger:
        accumulate(experts, [])
        for batch in batches:
            run(experts, *batch)
            held.append(merger.held_bytes)
    assert 0 < max(held) <= 40_000
    assert_close(gradients(experts), expected, 1e-6)


def test_zeroing_a_sink_discards_what_was_held_for_it(native_device):
    experts, batches = with_sinks(native_device)
    accumulate(experts, batches[:2])
    expected = gradients(experts)
    with merge_weight_gradients(1):
        accumulate(experts, batches[2:5])
        accumulate(experts, batches[:2])
    assert_close(gradients(experts), expected, 1e-6)
    with merge_weight_gradients(1):
        accumulate(experts, batches[:2])
        accumulate(experts, [])
    assert not any(gradient.any() for gradient in gradients(experts).values())


def test_a_flush_or_an_error_loses_nothing(native_device):
    experts, batches = with_sinks(native_device)
    accumulate(experts, batches[:2])
    expected = gradients(experts)
    with pytest.raises(KeyError), merge_weight_gradients(1) as merger:
        accumulate(experts, batches[:2])
        merger.flush(experts.sinks["fc1_weight"].buffer[2])
        assert [bool(experts.sinks[name].buffer.any()) for name in ("fc1_weight", "fc2_weight")] == [True, False]
        raise KeyError
    assert_close(gradients(experts), expected, 1e-6)


def test_gradients_without_a_sink_are_not_held(native_device):
    experts, inputs = build(native_device, SPLITS[0])
    expected = run(experts, SPLITS[0], *inputs)
    with merge_weight_gradients(1):
        assert_close(run(experts, SPLITS[0], *inputs), expected, 0)


@pytest.mark.parametrize("budget", [-1, math.nan, "1", True])
def test_a_bad_budget_is_named(budget):
    with pytest.raises(ValueError, match="number of GiB"), merge_weight_gradients(budget):
        pass
