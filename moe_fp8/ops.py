"""The functions that modules and adapters call."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .activations import Activation, get_activation
from .autograd import ExpertMLP, GroupedLinear
from .backends import Backend, select_backend
from .batch import Sorted
from .checks import Counts, check_counts, check_factors, check_matrix, check_width
from .eager import eager
from .frozen import check_recipe, frozen_shape
from .history import AmaxHistory
from .kernels.members import PerExpert, upload
from .linear import Linear
from .parameters import ExpertParameter
from .projection import Projection
from .recipes import Recipe, get_recipe
from .routed_batch import Routing
from .sinks import GradientSink
from .steps import Layers
from .tensor.classes import Wrapper
from .weight_cache import WeightCache

Sinks = Mapping[str, GradientSink | PerExpert]
Select = Callable[[Recipe, torch.device], Backend]
Bound = tuple[Any, tuple[Any, ...], tuple[Tensor, ...], Linear]
"""The autograd function, its first argument, its last ones, and the linear map that reads the input."""


class Call(NamedTuple):
    """All that the caller gives but the rows. Without an activation, it is a call of `grouped_linear`."""

    parameters: Mapping[str, PerExpert | None]  # In the order of their gradients.
    activation: Activation | None
    recipe: str | Recipe
    sinks: Sinks | None
    cache: WeightCache | None
    history: AmaxHistory | None


def prepare_input(x: Tensor) -> Tensor:
    if isinstance(x, Wrapper):
        x = x.dequantize()
    check_matrix("x", x)
    if torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    return x.contiguous()


def _needs_gradient(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()


def _parameters(x: Tensor, sinks: Sinks | None, values: Mapping[str, PerExpert | None]) -> dict[str, ExpertParameter]:
    sinks = sinks or {}
    parameters = {
        name: ExpertParameter(name, value, 3 if name.endswith("weight") else 2, x.device, sinks.get(name))
        for name, value in values.items()
        if value is not None
    }
    if unknown := sinks.keys() - parameters.keys():
        raise ValueError(f"There are sinks for {sorted(unknown)}, but the parameters are {list(parameters)}.")
    return parameters


def _check_projection(weight: ExpertParameter, bias: ExpertParameter | None, experts: int, k: int, parts: int) -> None:
    n = weight.shape[1]
    if weight.shape != (experts, n, k):
        raise ValueError(f"{weight.name} must be [{experts}, outputs, {k}] to fit its input, not {list(weight.shape)}.")
    check_width(f"The input width of {weight.name}", k)
    check_width(f"The output width of {weight.name}" + (" (gate or up alone)" if parts == 2 else ""), n / parts)
    if bias is not None and bias.shape != (experts, n):
        raise ValueError(f"{bias.name} must be {[experts, n]}, not {list(bias.shape)}.")
    if (
        weight.scales is not None
        and weight.parts != parts
        and (weight.parts > 1 or len(frozen_shape((n, k), parts)) > 2)
    ):
        raise ValueError(
            f"{weight.name} must be quantized as {list(frozen_shape(weight.shape, parts))}, so that blocks restart "
            "between gate and up, and nowhere else."
        )


def _sorted(tokens_per_expert: Counts, x: Tensor, experts: int) -> Sorted:
    counts = check_counts("tokens_per_expert", tokens_per_expert, x.shape[0], x.device, experts)
    return Sorted(upload(counts, x.device), not counts.is_cpu)


def _history(recipe: Recipe, history: AmaxHistory | None) -> AmaxHistory | None:
    if recipe.delayed and history is None:
        raise ValueError(
            f"The {recipe.name!r} recipe needs history=, an AmaxHistory that this layer keeps across steps."
        )
    return history if recipe.delayed else None


_linear = functools.lru_cache(maxsize=1024)(Linear)


def _projection(
    recipe: Recipe,
    backend: Backend,
    dtype: torch.dtype,
    cache: WeightCache | None,
    weight: ExpertParameter,
    bias: ExpertParameter | None,
    parts: int,
    needs_input_gradient: bool,
) -> Projection:
    if weight.scales is not None:
        check_recipe(recipe)
    gradients = needs_input_gradient, bool(weight.inputs), bool(bias and bias.inputs)
    return Projection(_linear(recipe, backend, dtype, weight.shape, parts, *gradients), weight, bias, cache)


def bind(call: Call, x: Tensor, needs_probs_gradient: bool, select: Select | None = None) -> Bound:
    """Check the parameters, and join them to their back end. The rows of `x` play no part."""
    values, activation, recipe, sinks, cache, history = call
    recipe, given = get_recipe(recipe), _parameters(x, sinks, values)
    build = functools.partial(_projection, recipe, (select or select_backend)(recipe, x.device), x.dtype, cache)
    if activation is None:
        experts = given["weight"].shape[0]
        _check_projection(given["weight"], given.get("bias"), experts, x.shape[1], 1)
        linear = build(given["weight"], given.get("bias"), 1, _needs_gradient(x))
        return GroupedLinear, (linear, _history(recipe, history)), linear.inputs, linear.linear
    first, second = (given["fc1_weight"], given.get("fc1_bias")), (given["fc2_weight"], given.get("fc2_bias"))
    experts, fc1_width, _ = first[0].shape
    _check_projection(*first, experts, x.shape[1], activation.parts)
    _check_projection(*second, experts, fc1_width // activation.parts, 1)
    fc1 = build(*first, activation.parts, _needs_gradient(x))
    fc2 = build(*second, 1, fc1.linear.needs_output_gradient or needs_probs_gradient)
    mlp = Layers(fc1.linear, activation, fc2.linear), fc1, fc2, _history(recipe, history)
    return ExpertMLP, mlp, fc1.inputs + fc2.inputs, fc1.linear


def plan_rows(
    x: Tensor, tokens_per_expert: Counts | Routing, probs: Tensor | None, experts: int
) -> tuple[Sorted | Routing, Tensor | None]:
    if isinstance(tokens_per_expert, Routing):
        routing = tokens_per_expert.checked(x)
        return routing, check_factors("weights", probs, routing.expert_ids.shape, x.device)
    return _sorted(tokens_per_expert, x, experts), check_factors("probs", probs, x.shape[:1], x.device)


def _run(call: Call, x: Tensor, tokens_per_expert: Counts | Routing, probs: Tensor | None) -> Tensor:
    x = prepare_input(x)
    function, layer, inputs, first = bind(call, x, _needs_gradient(probs))
    plan, probs = plan_rows(x, tokens_per_expert, probs, first.shape[0])
    with torch.cuda.device_of(x):
        return function.apply(layer, plan, x, probs, *inputs)


run_eagerly = eager(_run)


def _enter(call: Call, x: Tensor, tokens_per_expert: Counts | Routing, probs: Tensor | None) -> Tensor:
    if torch.compiler.is_dynamo_compiling():
        from .compiled import trace  # It imports the compiler.

        return trace(call, x, tokens_per_expert, probs)
    # The guard against the compiler would import it, which takes seconds.
    run = run_eagerly if "torch._dynamo" in sys.modules else _run
    return run(call, x, tokens_per_expert, probs)


def grouped_linear(
    x: Tensor,
    weight: PerExpert,
    tokens_per_expert: Counts,
    *,
    bias: PerExpert | None = None,
    recipe: str | Recipe = "blockwise",
    sinks: Sinks | None = None,
    cache: WeightCache | None = None,
    history: AmaxHistory | None = None,
) -> Tensor:
    """Apply each expert's [n, k] weight and its bias to its run of the rows of `x`.

    `sinks` maps "weight" or "bias" to a buffer that its gradient is added into.
    `cache`, and the `history` that only the `delayed` recipe reads, belong to this weight alone.
    """
    call = Call({"weight": weight, "bias": bias}, None, recipe, sinks, cache, history)
    return _enter(call, x, tokens_per_expert, None)


def expert_mlp(
    x: Tensor,
    fc1_weight: PerExpert,
    fc2_weight: PerExpert,
    tokens_per_expert: Counts | Routing,
    *,
    probs: Tensor | None = None,
    fc1_bias: PerExpert | None = None,
    fc2_bias: PerExpert | None = None,
    activation: str | Activation = "swiglu",
    recipe: str | Recipe = "blockwise",
    sinks: Sinks | None = None,
    cache: WeightCache | None = None,
    history: AmaxHistory | None = None,
) -> Tensor:
    """Return `probs * fc2(activation(fc1(x)))`, each expert working on its run of the rows of `x`.

    Given a `Routing`, `x` holds unsorted tokens, `probs` is [tokens, k], and each token's results are added up.

    `sinks` maps a parameter's name to a buffer that its gradient is added into.
    `cache`, and the `history` that only the `delayed` recipe reads, belong to this layer alone.
    """
    parameters = {"fc1_weight": fc1_weight, "fc1_bias": fc1_bias, "fc2_weight": fc2_weight, "fc2_bias": fc2_bias}
    call = Call(parameters, get_activation(activation), recipe, sinks, cache, history)
    return _enter(call, x, tokens_per_expert, probs)
