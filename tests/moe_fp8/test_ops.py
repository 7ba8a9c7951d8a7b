"""The functions: per-expert parameters, sinks and bad input."""

import pytest
import torch

from moe_fp8 import (
    Activation,
    AmaxHistory,
    Format,
    GradientSink,
    GroupedExperts,
    Recipe,
    expert_mlp,
    grouped_linear,
    quantize,
)

from ..reference import SMALL, TOLERANCE, UNALIGNED, assert_close, build, linear, relative_error, run


@pytest.mark.parametrize("recipe", TOLERANCE)
@pytest.mark.parametrize("stacked", [True, False])
def test_grouped_linear(device, recipe, stacked):
    shapes = (633, 160), (8, 272, 160), (8, 272), (633, 272)
    *leaves, grad = (torch.randn(shape).to(device, torch.bfloat16).requires_grad_() for shape in shapes)
    x, weight, bias = leaves
    given = [tensor if stacked else [member.clone() for member in tensor] for tensor in (weight, bias)]
    y = grouped_linear(x, given[0], UNALIGNED, bias=given[1], recipe=recipe, history=AmaxHistory(8))
    exact = linear(x.double(), weight.double(), UNALIGNED, bias.double())
    ours, expected = ([out, *torch.autograd.grad(out, leaves, grad.to(out))] for out in (y, exact))
    assert max(map(relative_error, ours, expected)) < TOLERANCE[recipe] / 2


def test_a_quantized_input_stands_for_its_values(native_device):
    experts, inputs = build(native_device, SMALL)
    ours = run(experts, SMALL, *inputs, lambda x, *rest: experts(quantize(x, "mxfp8"), *rest))
    assert_close(
        ours, run(experts, SMALL, *inputs, lambda x, *rest: experts(quantize(x, "mxfp8").dequantize(), *rest)), 0
    )


def test_per_expert_and_transposed_parameters_equal_stacked_ones(device):
    experts, inputs = build(device, SMALL)

    def forward(x, counts, probs):
        given = {name: [member.clone() for member in value] for name, value in experts.named_parameters()}
        given["fc2_weight"] = experts.fc2_weight.mT.contiguous().mT
        return expert_mlp(x, tokens_per_expert=counts, probs=probs, **given)

    assert_close(run(experts, SMALL, *inputs, forward), run(experts, SMALL, *inputs), 0)


@pytest.mark.parametrize("recipe", TOLERANCE)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sinks_add_and_overwrite(device, recipe, dtype):
    experts, inputs = build(device, SMALL, recipe=recipe)
    returned = run(experts, SMALL, *inputs)
    buffers = {name: torch.full_like(value, 7, dtype=dtype) for name, value in experts.named_parameters()}
    experts.sinks = dict(buffers)
    assert run(experts, SMALL, *inputs).keys() == {"y", "x", "probs"}
    for name, buffer in buffers.items():
        assert buffer[::2].eq(7).all()
        assert relative_error(buffer, returned[name].float() + 7) < 4e-3
        experts.sinks[name] = GradientSink(buffer)
        experts.sinks[name].zero_()
        buffer.fill_(7)  # Breaks the promise, to show that the first gradient overwrites.

    run(experts, SMALL, *inputs, lambda *args: experts(*args) + experts(*args))
    for name, buffer in buffers.items():
        assert not buffer[::2].any()
        assert relative_error(buffer, 2 * returned[name].float()) < 6e-3


@pytest.mark.parametrize(
    ("sinks", "message"),
    [
        ({"fc1_weight": torch.zeros(5, 64, 64)}, r"sink of fc1_weight must be \[5, 128, 64\]"),
        ({"fc2_weight": torch.zeros(5, 64, 64).mT}, "sink of fc2_weight must be contiguous"),
        ({"fc3_weight": torch.zeros(1)}, "sinks for .'fc3_weight'"),
    ],
)
def test_bad_sinks(sinks, message):
    experts, inputs = build("cpu", SMALL)
    experts.sinks = sinks
    with pytest.raises(ValueError, match=message):
        run(experts, SMALL, *inputs)


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ([11, -1], "negative count, -1, at index 1"),
        ([10], "each of the 2 experts"),
        ([[5, 5]], "each of the 2 experts"),
        ([5.0, 5.0], "must hold integers"),
        ([5, 4], "adds up to 9, but there are 10 rows"),
        (torch.tensor([5, 6]), "adds up to 11, but there are 10 rows"),
    ],
)
def test_bad_counts(native_device, counts, message):
    experts, (x, _, _) = build(native_device, [5, 5])
    with pytest.raises((ValueError, TypeError), match=f"tokens_per_expert .*{message}"):
        experts(x, counts)


X, WEIGHT = torch.zeros(4, 16), torch.zeros(1, 32, 16)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: GroupedExperts(2, 72, 64), "hidden_size must be a positive multiple of 16, not 72"),
        (lambda: GroupedExperts(2, 64, 40), "ffn_hidden_size must be a positive multiple of 16, not 40"),
        (lambda: GroupedExperts(0, 64, 64), "num_experts"),
        (lambda: GroupedExperts(2, 64, 64, recipe="blockwize"), "Unknown recipe 'blockwize'.*blockwise, rowwise"),
        (lambda: GroupedExperts(2, 64, 64, recipe=Recipe("blockwise")), "No GEMM serves"),
        (lambda: GroupedExperts(2, 64, 64, activation="swish"), "Unknown activation 'swish'"),
        (lambda: Activation("gelu", clamp=7.0), "gated activations only"),
        (lambda: Format("mine", (1, 48)), r"block must be one of .* not \(1, 48\)"),
        (lambda: Format("mine", (1, None), rule="e4m3"), "E4M3 scales need one of the blocks"),
        (lambda: grouped_linear(X[None], WEIGHT, [4]), r"x must be \[rows, columns\]"),
        (lambda: grouped_linear(X.double(), WEIGHT, [4]), "x must be bfloat16, float16 or float32"),
        (lambda: grouped_linear(X, quantize(WEIGHT), [4]), "A quantized weight must be in blockwise_2d"),
        (lambda: grouped_linear(X, WEIGHT.mT, [4]), r"weight must be \[1, outputs, 16\]"),
        (lambda: grouped_linear(X, WEIGHT[0], [4]), "weight must have 3 dimensions"),
        (lambda: grouped_linear(X, [WEIGHT[0], WEIGHT[0, :16]], [2, 2]), "same shape, dtype and device"),
        (lambda: grouped_linear(X, WEIGHT.to("meta"), [4]), "weight is on meta"),
        (lambda: grouped_linear(X, WEIGHT, [4], bias=X), r"bias must be \[1, 32\]"),
        (lambda: expert_mlp(X, WEIGHT[:, :16], WEIGHT, [4]), r"fc1_weight \(gate or up alone\) must be .* not 8"),
        (lambda: expert_mlp(X, WEIGHT, WEIGHT, [4], probs=X), "probs must be 4 floats"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
