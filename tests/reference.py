"""What the product should compute, written the plain way."""

import torch
import torch.nn.functional as F

from moe_fp8 import GroupedExperts
from moe_fp8.backends import select_backend

SMALL = [0, 5, 0, 130, 0]
UNALIGNED = [1, 15, 17, 44, 127, 129, 0, 300]

# Rounding to E4M3 costs about 2.7% an operand, and each result of the MLP goes through five or six roundings.
# E5M2 costs twice that, and the per-tensor recipes round two of a result's operands to it.
TOLERANCE = {"blockwise": 0.09, "rowwise": 0.09, "tensorwise": 0.13, "delayed": 0.13, "mxfp8": 0.09, "bf16": 0.012}


def relative_error(actual, expected):
    actual, expected = actual.detach().double().cpu(), expected.detach().double().cpu()
    assert actual.shape == expected.shape
    return ((actual - expected).norm() / expected.norm().clamp(min=1e-300)).nan_to_num(nan=torch.inf).item()


def assert_identical(actual, expected):
    torch.testing.assert_close(actual.float().cpu(), expected.float().cpu(), rtol=0, atol=0, equal_nan=True)


def linear(x, weight, counts, bias=None):
    pieces = x.split(counts)
    return torch.cat([F.linear(piece, weight[e], None if bias is None else bias[e]) for e, piece in enumerate(pieces)])


def make_inputs(experts, counts):
    """Return x, probs and the output's gradient."""
    weight, rows = experts.fc1_weight, sum(counts)
    x, grad = torch.randn(2, rows, experts.hidden_size).to(weight)
    return x.clone(), torch.rand(rows).to(weight.device) + 0.1, grad.clone()


def build(device, counts, hidden=64, ffn=64, dtype=torch.bfloat16, bias=True, **options):
    experts = GroupedExperts(len(counts), hidden, ffn, bias=bias, device=device, dtype=dtype, **options)
    return experts, make_inputs(experts, counts)


def count_calls(monkeypatch, experts, module, name):
    """Return a list that collects the arguments of each call to a function of the experts' back end."""
    owner = getattr(select_backend(experts.recipe, next(experts.parameters()).device), module)
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: (calls.append(args), original(*args, **kwargs))[1])
    return calls


def run(experts, counts, x, probs, grad, forward=None):
    """One forward and backward. Returns the output and every gradient by name."""
    x = x.detach().requires_grad_()
    probs = None if probs is None else probs.detach().requires_grad_()
    experts.zero_grad()
    y = (experts if forward is None else forward)(x, counts, probs)
    y.backward(grad)
    gradients = {
        name: tensor.grad
        for name, tensor in [("x", x), ("probs", probs), *experts.named_parameters()]
        if tensor is not None
    }
    return {"y": y.detach(), **{name: gradient for name, gradient in gradients.items() if gradient is not None}}


def run_exactly(experts, counts, x, probs, grad):
    """`run` in FP64."""

    def forward(x, counts, probs):
        given = {name: parameter.double() for name, parameter in experts.named_parameters()}
        h = linear(x, given["fc1_weight"], counts, given.get("fc1_bias"))
        y = linear(experts.activation(h), given["fc2_weight"], counts, given.get("fc2_bias"))
        return y if probs is None else y * probs[:, None]

    return run(experts, counts, x.double(), probs, grad.double(), forward)


def assert_close(actual, expected, tolerance):
    assert actual.keys() == expected.keys()
    errors = {name: relative_error(actual[name], expected[name]) for name in expected}
    assert max(errors.values()) <= tolerance, errors
