import contextlib
import copy

import pytest
import torch

from moe_fp8 import reuse_weights

from ..reference import SMALL, assert_close, build, count_calls, run


def test_weights_are_quantized_once_inside_and_on_every_use_outside(native_device, monkeypatch):
    experts, inputs = build(native_device, SMALL)
    calls = count_calls(monkeypatch, experts, "passes", "quantize_weights")
    uncached = run(experts, SMALL, *inputs)
    assert len(calls) == 4
    calls.clear()
    with reuse_weights(torch.nn.Sequential(experts)):
        for _ in range(3):
            with reuse_weights(experts):
                assert_close(run(experts, SMALL, *inputs), uncached, 0)
    assert len(calls) == 2
    assert not experts.weight_cache.entries


def test_evaluation_makes_no_transposed_weights(native_device, monkeypatch):
    experts, (x, probs, grad) = build(native_device, SMALL)
    expected = run(experts, SMALL, x, probs, grad)
    calls = count_calls(monkeypatch, experts, "passes", "quantize_weights")
    with reuse_weights(experts):
        with torch.no_grad():
            experts(x, SMALL, probs)
        assert [transposed for *_, transposed in calls] == [None, None]
        assert_close(run(experts, SMALL, x, probs, grad), expected, 0)


@pytest.mark.parametrize("recipe", ["blockwise", "bf16"])
@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("route", ["data", "flat buffer", "load_state_dict"])
def test_changed_weights_take_effect(native_device, recipe, cached, route):
    (experts, inputs), (changed, _) = (build(native_device, SMALL, recipe=recipe) for _ in range(2))
    flat = torch.nn.utils.parameters_to_vector(experts.parameters()).detach()
    torch.nn.utils.vector_to_parameters(flat, experts.parameters())

    def step():
        with reuse_weights(experts) if cached else contextlib.nullcontext():
            return run(experts, SMALL, *inputs)

    step()
    if route == "data":
        for old, new in zip(experts.parameters(), changed.parameters(), strict=True):
            old.data.copy_(new)
    elif route == "flat buffer":
        flat.copy_(torch.nn.utils.parameters_to_vector(changed.parameters()).detach())
    else:
        experts.load_state_dict(changed.state_dict())
    assert_close(step(), run(changed, SMALL, *inputs), 0)


def test_loading_inside_the_block_drops_the_cache(native_device):
    (experts, inputs), (changed, _) = (build(native_device, SMALL) for _ in range(2))
    with reuse_weights(experts):
        run(experts, SMALL, *inputs)
        experts.load_state_dict(changed.state_dict())
        assert_close(run(experts, SMALL, *inputs), run(changed, SMALL, *inputs), 0)


def test_backward_may_run_after_the_block(native_device):
    experts, inputs = build(native_device, SMALL)
    assert_close(run(experts, SMALL, *inputs, reuse_weights(experts)(experts)), run(experts, SMALL, *inputs), 0)


def test_neither_an_error_nor_a_copy_leaves_a_cache_open(native_device):
    experts, inputs = build(native_device, SMALL)
    with pytest.raises(KeyError), reuse_weights(experts):
        run(experts, SMALL, *inputs)
        duplicate = copy.deepcopy(experts)
        raise KeyError
    for module in (experts, duplicate):
        assert not module.weight_cache.active
        assert not module.weight_cache.entries
