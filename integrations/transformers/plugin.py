"""Register the experts with transformers, and make sure that a model that asks for them gets them."""

import functools
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from ...eager import eager
from ...recipes import RECIPES
from .experts import Runner, experts_forward, runner_of

# The `delayed` recipe's history would have no place in the model's checkpoint.
IMPLEMENTATIONS = {"moe_fp8": RECIPES["blockwise"]} | {
    f"moe_fp8_{name}": recipe for name, recipe in RECIPES.items() if not recipe.delayed
}


def install() -> None:
    for name, recipe in IMPLEMENTATIONS.items():
        ALL_EXPERTS_FUNCTIONS.register(name, functools.partial(experts_forward, recipe))
    build, switch = PreTrainedModel.post_init, PreTrainedModel.set_experts_implementation

    @functools.wraps(build)
    def post_init(model: PreTrainedModel) -> None:
        build(model)
        if _asks(model):
            _adopt(model)

    @functools.wraps(switch)
    def set_experts_implementation(model: PreTrainedModel, experts_implementation: str | dict[str, str]) -> None:
        switch(model, experts_implementation)
        given = (
            experts_implementation.values() if isinstance(experts_implementation, dict) else [experts_implementation]
        )
        if IMPLEMENTATIONS.keys() & given:
            if not any(map(_asks, _experts(model))):
                raise _unused(model)
            _adopt(model)

    PreTrainedModel.post_init, PreTrainedModel.set_experts_implementation = post_init, set_experts_implementation


def _asks(module: Any) -> bool:
    return module.config._experts_implementation in IMPLEMENTATIONS


def _experts(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if "is_concatenated" in vars(module)]


def _adopt(model: nn.Module) -> None:
    """Only the outermost model is checked, since a part of it, such as a vision tower, may have no experts."""
    for module in model.modules():
        _stop_checking(module)
    model.register_forward_hook(_check_first_call)
    for experts in _experts(model):
        runner_of(experts)  # So that `reuse_weights` finds it before the first call.


def _stop_checking(model: nn.Module) -> None:
    for key in [key for key, hook in model._forward_hooks.items() if hook is _check_first_call]:
        del model._forward_hooks[key]


def _check_first_call(model: nn.Module, *_: object) -> None:
    """transformers takes the name for any model, and a quantizer or a hub kernel may replace the experts later."""
    eager(_check_ran)(model)


def _check_ran(model: nn.Module) -> None:
    if _asks(model) and not any(isinstance(module, Runner) and module.ran for module in model.modules()):
        raise _unused(model)
    _stop_checking(model)


def _unused(model: nn.Module) -> ValueError:
    return ValueError(
        f"moe_fp8 was asked for, but no layer of this {type(model).__name__} goes through transformers' experts "
        "interface. It has no experts, has its own code for them, or a quantizer or use_kernels has replaced them."
    )
