"""Find the `Activation` that an experts module computes, by running its code. Names and flags do not say."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ...activations import FUNCTIONS, Activation

_PROJECTIONS = {f"{name}_proj{kind}" for name in ("gate_up", "up", "down") for kind in ("", "_bias")}


def own_activation(experts: Any) -> Callable[[Tensor], Tensor]:
    return experts._apply_gate if experts.has_gate else experts.act_fn


def _children(experts: nn.Module) -> list[nn.Module]:
    """All but ours, and those through which adapters such as LoRA change the weights."""
    children = (child for name, child in experts.named_children() if name not in ("moe_fp8", "parametrizations"))
    return [module for child in children for module in child.modules()]


def settings_of(experts: nn.Module) -> list[object]:
    """What the activation may depend on: the code and the plain attributes of the module and its children."""
    children = _children(experts)
    attributes = (value for module in (experts, *children) for value in vars(module).values())
    plain = [value for value in attributes if isinstance(value, (int, float, str)) or callable(value)]
    return [getattr(type(experts), "_apply_gate", None), *map(type, children), *plain]


def activation_of(experts: Any, device: torch.device) -> Activation | None:
    """The activation with the same values and slopes on a wide grid, if there is one."""
    own = {*experts._parameters, *experts._buffers} - _PROJECTIONS
    if own or any(child._parameters or child._buffers for child in _children(experts)):
        return None  # It may learn.
    # The caller may be in any of these modes, and activation checkpointing counts the tensors that are saved.
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
    ):
        width = experts.down_proj.shape[1 if experts.is_transposed else 2]
        h = _grid(width, experts.has_gate)
        interleaved = experts.has_gate and not experts.is_concatenated

        def theirs(h: Tensor) -> Tensor:
            h = h.unflatten(1, (2, -1)).mT.flatten(1) if interleaved else h
            return own_activation(experts)(h.to(device)).float().cpu()

        # Where an activation vanishes, its formula cancels, and the other factor multiplies what is left.
        slack = 1e-5 * (1 + h[:, -width:].abs())
        value, slopes = _value_and_slopes(theirs, h)
        for candidate in _candidates(experts.has_gate, settings_of(experts)):
            if _close(candidate(h), value, slack) and _close(_value_and_slopes(candidate, h)[1], slopes, slack):
                return candidate
    return None


def _grid(width: int, gated: bool) -> Tensor:
    """Rows of the module's width with every pair of gate and up. No value is round, so none lies on a clamp."""
    spread = torch.linspace(-3, 3, 48, dtype=torch.float32, device="cpu").sinh()  # Up to 10.
    far = torch.logspace(1.1, 5.1, 8, dtype=torch.float32, device="cpu")
    values = torch.cat([spread, far, -far])
    parts = torch.cartesian_prod(values, values).T if gated else values[None]
    points = parts.shape[1]
    places = torch.arange(math.ceil(points / width) * width, device="cpu").view(-1, width) % points
    return torch.cat([part[places] for part in parts], 1)


def _value_and_slopes(function: Callable[[Tensor], Tensor], h: Tensor) -> tuple[Tensor, Tensor]:
    """Slopes are [parts, rows, width]."""
    h = h.detach().requires_grad_()
    value = function(h.clone())  # It may work in place.
    (slopes,) = torch.autograd.grad(value.sum(), h)
    return value.detach(), torch.stack(slopes.split(value.shape[1], 1))


def _close(found: Tensor, expected: Tensor, slack: Tensor) -> bool:
    return found.shape == expected.shape and bool(((found - expected).abs() <= 1e-4 * found.abs() + slack).all())


def _candidates(gated: bool, settings: list[object]) -> Iterator[Activation]:
    """Any number that the module holds may be a bound. The commonest activations come first."""
    numbers = {float(value) for value in settings if isinstance(value, (int, float)) and not isinstance(value, bool)}
    bounds = [None, *sorted(number for number in numbers if 0 < number < math.inf)]
    if not gated:
        yield from (Activation(function, soft_clamp=bound) for bound in bounds for function in FUNCTIONS)
        return
    for clamp, offset, function in itertools.product(bounds, (0.0, 1.0), FUNCTIONS):
        yield Activation(function, True, offset, clamp)
    for gate_bound, up_bound in itertools.product(bounds, bounds):
        yield Activation("silu", True, soft_clamp=gate_bound, up_soft_clamp=up_bound)
