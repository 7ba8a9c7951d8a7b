"""Run an experts module of transformers on our ops. Its parameters stay as they are."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import use_experts_implementation

from ...activations import Activation
from ...eager import eager
from ...ops import expert_mlp, grouped_linear
from ...recipes import Recipe
from ...routed_batch import Routing
from ...weight_cache import WeightCachingModule
from .activation import activation_of, own_activation, settings_of

_KNOWN_FLAGS = {"has_gate", "has_bias", "is_transposed", "is_concatenated", "has_post_expert_norm"}
_NEWER_FLAGS = {
    name: parameter.default
    for name, parameter in inspect.signature(use_experts_implementation).parameters.items()
    if name not in {"experts_class", "experts_interface", *_KNOWN_FLAGS}
}


class Runner(WeightCachingModule):
    """What an experts module keeps between calls. It is a child of that module, with nothing in a state dict."""

    def __init__(self) -> None:
        super().__init__()
        self.down = WeightCachingModule()  # Run on its own, each projection needs a cache of its own.
        self.ran = False
        self._settings: list[object] | None = None
        self._activation: Activation | None = None

    def fused_activation(self, experts: Any, device: torch.device) -> Activation | None:
        """None if the module's own code must run between or after the projections."""
        if (settings := settings_of(experts)) != self._settings:
            if flags := [name for name, default in _NEWER_FLAGS.items() if getattr(experts, name, default) != default]:
                raise ValueError(f"moe_fp8 does not know what {', '.join(flags)} means for {type(experts).__name__}.")
            self._activation = None if _has_norm(experts) else activation_of(experts, device)
            self._settings = settings
        return self._activation


def runner_of(experts: Any) -> Runner:
    if not hasattr(experts, "moe_fp8"):
        experts.moe_fp8 = Runner()
    return experts.moe_fp8


@eager
def experts_forward(
    recipe: Recipe, experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    runner = runner_of(experts)
    runner.ran = True
    if (activation := runner.fused_activation(experts, hidden_states.device)) is None:
        return _unfused(recipe, experts, hidden_states, top_k_index, top_k_weights).to(hidden_states.dtype)
    (fc1_weight, fc1_bias), (fc2_weight, fc2_bias) = _projections(experts)
    if experts.has_gate and not experts.is_concatenated:
        fc1_weight, fc1_bias = _gate_then_up(fc1_weight), None if fc1_bias is None else _gate_then_up(fc1_bias)
    return expert_mlp(
        hidden_states,
        fc1_weight,
        fc2_weight,
        Routing(top_k_index),
        probs=top_k_weights,
        fc1_bias=fc1_bias,
        fc2_bias=fc2_bias,
        activation=activation,
        recipe=recipe,
        cache=runner.weight_cache,
    ).to(hidden_states.dtype)


def _has_norm(experts: Any) -> bool:
    return getattr(experts, "has_post_expert_norm", False)


def _projections(experts: Any) -> list[tuple[Tensor, Tensor | None]]:
    """Each weight as [experts, outputs, inputs], and its bias."""
    projections = []
    for name in ("gate_up_proj" if experts.has_gate else "up_proj", "down_proj"):
        weight, bias = getattr(experts, name), getattr(experts, f"{name}_bias") if experts.has_bias else None
        projections.append((weight.mT if experts.is_transposed else weight, bias))
    return projections


def _gate_then_up(interleaved: Tensor) -> Tensor:
    return interleaved.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2)


def _unfused(recipe: Recipe, experts: Any, tokens: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
    """The same FP8 products, one at a time."""
    (fc1_weight, fc1_bias), (fc2_weight, fc2_bias) = _projections(experts)
    runner, ids, skip = runner_of(experts), expert_ids.flatten().long(), len(fc1_weight)
    counts = ids.new_zeros(skip + 1).scatter_add_(0, ids, torch.ones_like(ids))[:skip]
    order = ids.argsort(stable=True)
    if counts.is_cpu:  # Only counts on the device may leave rows to no expert.
        order = order[: int(counts.sum())]
    rows = tokens[order // expert_ids.shape[1]]
    h = grouped_linear(rows, fc1_weight, counts, bias=fc1_bias, recipe=recipe, cache=runner.weight_cache)
    a = own_activation(experts)(h)
    y = grouped_linear(a, fc2_weight, counts, bias=fc2_bias, recipe=recipe, cache=runner.down.weight_cache)
    y = y.new_zeros(len(ids), y.shape[1]).index_copy(0, order, y)
    if _has_norm(experts):
        y = experts._apply_post_expert_norm(y, ids.clamp(max=skip - 1))
    return (y.unflatten(0, expert_ids.shape) * weights.masked_fill(expert_ids == skip, 0)[..., None]).sum(1)
