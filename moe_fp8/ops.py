"""The functions that modules and adapters call."""

import functools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from .activations import Activation, get_activation
from .autograd import ExpertMLP, GroupedLinear
from .backends import select_backend
from .checks import Counts, check_counts, check_factors, check_matrix, check_width
from .eager import eager
from .history import AmaxHistory
from .kernels.members import PerExpert
from .projection import ExpertParameter, Projection
from .recipes import Recipe, get_recipe
from .routed_batch import Routing
from .sinks import GradientSink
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


def _projection_builder(
    x: Tensor, recipe: Recipe, cache: WeightCache | None, history: AmaxHistory | None
) -> Callable[[ExpertParameter, ExpertParameter | None, int, bool], Projection]:
    """Fill in the fields that a call's projections share."""
    if recipe.delayed and history is None:
        raise ValueError(
            f"The {recipe.name!r} recipe needs history=, an AmaxHistory that this layer keeps across steps."
        )
    backend = select_backend(recipe, x.device)
    return functools.partial(Projection, recipe, backend, x.dtype, cache, history if recipe.delayed else None)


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
    counts = check_counts("tokens_per_expert", tokens_per_expert, x.shape[0], x.device, experts)
    linear = _projection_builder(x, recipe, cache, history)(given["weight"], given.get("bias"), 1, _needs_gradient(x))
    with torch.cuda.device_of(x):
        return GroupedLinear.apply(linear, counts, x, *linear.tensors)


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
    plan: Tensor | Routing
    if isinstance(tokens_per_expert, Routing):
        plan = tokens_per_expert.checked(x)
        probs = check_factors("weights", probs, plan.expert_ids.shape, x.device)
    else:
        plan = check_counts("tokens_per_expert", tokens_per_expert, x.shape[0], x.device, experts)
        probs = check_factors("probs", probs, x.shape[:1], x.device)

    build = _projection_builder(x, recipe, cache, history)
    fc1 = build(*first, activation.parts, _needs_gradient(x))
    fc2 = build(*second, 1, fc1.needs_output_gradient or _needs_gradient(probs))
    with torch.cuda.device_of(x):
        return ExpertMLP.apply((fc1, activation, fc2), plan, x, probs, *fc1.tensors, *fc2.tensors)
