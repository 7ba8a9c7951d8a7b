"""The functions that modules and adapters call."""

import functools
from collections.abc import Mapping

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


def _prepare_input(x: Tensor) -> Tensor:
    if isinstance(x, Wrapper):
        x = x.dequantize()
    check_matrix("x", x)
    if torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    return x.contiguous()


def _needs_gradient(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()


def _parameters(x: Tensor, sinks: Sinks | None, **values: PerExpert | None) -> dict[str, ExpertParameter]:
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


@eager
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
    x, recipe = _prepare_input(x), get_recipe(recipe)
    given = _parameters(x, sinks, weight=weight, bias=bias)
    experts = given["weight"].shape[0]
    _check_projection(given["weight"], given.get("bias"), experts, x.shape[1], 1)
    plan = _sorted(tokens_per_expert, x, experts)
    build = functools.partial(_projection, recipe, select_backend(recipe, x.device), x.dtype, cache)
    linear = build(given["weight"], given.get("bias"), 1, _needs_gradient(x))
    with torch.cuda.device_of(x):
        return GroupedLinear.apply(linear, _history(recipe, history), plan, x, *linear.inputs)


@eager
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
    x, recipe, activation = _prepare_input(x), get_recipe(recipe), get_activation(activation)
    given = _parameters(x, sinks, fc1_weight=fc1_weight, fc2_weight=fc2_weight, fc1_bias=fc1_bias, fc2_bias=fc2_bias)
    first, second = (given["fc1_weight"], given.get("fc1_bias")), (given["fc2_weight"], given.get("fc2_bias"))
    experts, fc1_width, _ = first[0].shape
    _check_projection(*first, experts, x.shape[1], activation.parts)
    _check_projection(*second, experts, fc1_width // activation.parts, 1)
    plan: Sorted | Routing
    if isinstance(tokens_per_expert, Routing):
        plan = tokens_per_expert.checked(x)
        probs = check_factors("weights", probs, plan.expert_ids.shape, x.device)
    else:
        plan = _sorted(tokens_per_expert, x, experts)
        probs = check_factors("probs", probs, x.shape[:1], x.device)

    build = functools.partial(_projection, recipe, select_backend(recipe, x.device), x.dtype, cache)
    fc1 = build(*first, activation.parts, _needs_gradient(x))
    fc2 = build(*second, 1, fc1.linear.needs_output_gradient or _needs_gradient(probs))
    mlp = Layers(fc1.linear, activation, fc2.linear), fc1, fc2, _history(recipe, history)
    with torch.cuda.device_of(x):
        return ExpertMLP.apply(mlp, plan, x, probs, *fc1.inputs, *fc2.inputs)
