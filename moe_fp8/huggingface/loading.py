"""Load one layer's experts from block-FP8 safetensors, frozen, without ever holding them in higher precision."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..activations import Activation, get_activation
from ..experts import GroupedExperts
from ..frozen import FORMAT, frozen_shape
from ..tensor import QuantizedTensor
from ..tensor.layout import Layout
from .errors import WeightsError
from .reading import MIXTRAL, SafetensorsWeights


def _read(weights: SafetensorsWeights, name: str, shape: tuple[int, ...]) -> Tensor:
    if name not in weights:
        raise WeightsError(f"The files have no {name}.")
    if weights.shape(name) != shape:
        raise WeightsError(f"{name} is {list(weights.shape(name))}, but the other experts need {list(shape)}.")
    return weights[name]


def _stack(weights: SafetensorsWeights, modules: list[list[str]], n: int, k: int, device: torch.device) -> Tensor:
    """`modules` has the names of each expert's [n, k] parts."""
    shape = len(modules), len(modules[0]), n, k
    codes = torch.empty(shape, dtype=FORMAT.code_dtype, device=device)
    scales = torch.empty(FORMAT.scale_shape(shape), dtype=FORMAT.scale_dtype, device=device)
    for expert, parts in enumerate(modules):
        for part, module in enumerate(parts):
            if not isinstance(weight := _read(weights, f"{module}.weight", (n, k)), QuantizedTensor):
                raise WeightsError(f"{module}.weight is {weight.dtype}, not block-FP8. Load it and call freeze_to_fp8.")
            codes[expert, part], scales[expert, part] = weight.codes, weight.scales
    held = frozen_shape((shape[0], shape[1] * n, k), shape[1])
    buffers = codes.view(held), scales.view(FORMAT.scale_shape(held)), None
    return QuantizedTensor._wrap(buffers, FORMAT, weights.dtype, Layout(held))


def load_frozen_experts(
    weights: SafetensorsWeights,
    prefix: str,
    *,
    experts: Sequence[int] | None = None,
    activation: str | Activation = "swiglu",
    device: torch.device | str | None = None,
) -> GroupedExperts:
    """`prefix` is like "model.layers.3.mlp.experts". `experts` picks some, such as those of one rank."""
    prefix, activation = prefix.rstrip("."), get_activation(activation)
    device = torch.get_default_device() if device is None else torch.device(device)
    numbers = {int(found[1]) for name in weights if (found := re.match(re.escape(prefix) + r"\.(\d+)\.", name))}
    experts = range(max(numbers, default=-1) + 1) if experts is None else experts
    if not numbers or not experts:
        raise WeightsError(f"There is no expert to load: none is asked for, or no name starts with {prefix}.0.")
    first = f"{prefix}.{min(numbers)}"
    names = MIXTRAL if f"{first}.w2.weight" in weights else {role: f"{role}_proj" for role in MIXTRAL}
    if (down := f"{first}.{names['down']}.weight") not in weights:
        raise WeightsError(f"The files have no {down}.")
    if (f"{first}.{names['gate']}.weight" in weights) != activation.gated:
        raise WeightsError(f"{first} has {'no' if activation.gated else 'a'} gate, which does not suit {activation}.")
    (hidden, ffn), bias = weights.shape(down), f"{first}.{names['down']}.bias" in weights
    module = GroupedExperts(len(experts), hidden, ffn, activation=activation, bias=bias, device="meta")
    for linear, roles, n, k in (
        ("fc1", ("gate", "up")[-activation.parts :], ffn, hidden),
        ("fc2", ("down",), hidden, ffn),
    ):
        modules = [[f"{prefix}.{expert}.{names[role]}" for role in roles] for expert in experts]
        setattr(module, f"{linear}_weight", nn.Parameter(_stack(weights, modules, n, k, device), requires_grad=False))
        if bias:
            rows = [torch.cat([_read(weights, f"{part}.bias", (n,)) for part in parts]) for parts in modules]
            setattr(module, f"{linear}_bias", nn.Parameter(torch.stack(rows).to(device, weights.dtype)))
    return module
