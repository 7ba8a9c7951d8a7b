"""Hook into megatron-core, which has no entry point for plugins."""

import collections
import contextlib
import copy
import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.distributed.data_parallel_base import _BaseDataParallel
from megatron.core.models.gpt import GPTModel
from megatron.core.pipeline_parallel import schedules
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.utils import unwrap_model
from torch import nn

from ...backends import select_backend
from ...merging import merge_weight_gradients
from ...weight_cache import reuse_weights
from .data_parallel import follow_ddp
from .dense import install as install_dense
from .dispatchers import replace_dispatcher
from .experts import MegatronExperts, SequentiallyInitializedExperts
from .fallbacks import mend_fallbacks
from .fp8_attention import install as install_attention
from .kernel_cache import separate_nodes
from .names import accept_other_names, mend_names
from .offloading import attach_offloading, install_offloading
from .optimizer import mend_optimizer
from .patching import announce, refuse_late_switch, wrap
from .quantized_shards import accept_quantized_shards
from .settings import SWITCHES, caches_weights, check_fp8_dispatch, check_merging, chosen_recipe, recipe_of_layer

_STOCK_EXPERTS = ("SequentialMLP", "GroupedMLP", "TEGroupedMLP")
_SCHEDULES = ("no_pipelining", "pipelining_with_interleaving", "pipelining_without_interleaving")

_checked_models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
took_effect = False  # Whether any layer was converted, or any model is a pipeline stage with none to convert.


def install(**defaults: Any) -> None:
    """Patch Megatron, once. `defaults` are values for `SWITCHES`, in every config that sets none itself."""
    if not hasattr(TransformerConfig, "moe_fp8"):
        defaults = SWITCHES | defaults
        wrap(MoELayer, "__init__", _build_layer)
        wrap(MoELayer, "set_layer_number", _set_layer_number)
        wrap(GPTModel, "__init__", _build_model)
        for schedule in _SCHEDULES:
            wrap(schedules, f"forward_backward_{schedule}", _run_schedule)
        for wrapper in _BaseDataParallel.__subclasses__():
            if "FullySharded" in wrapper.__name__:
                wrap(wrapper, "__init__", _refuse_fsdp)
        follow_ddp()
        mend_optimizer()
        mend_names()
        accept_quantized_shards()
        mend_fallbacks()
        separate_nodes()
        install_offloading()
        install_dense()
        install_attention()
    for name, value in defaults.items():
        setattr(TransformerConfig, name, value)


def _build_layer(original: Callable[..., None], layer: MoELayer, *args: Any, **kwargs: Any) -> None:
    """Every layer spec, local or Transformer Engine's, ends up here."""
    global took_effect
    call = inspect.signature(original).bind(layer, *args, **kwargs)
    check_fp8_dispatch(call.arguments["config"])
    check_merging(call.arguments["config"])
    if chosen_recipe(call.arguments["config"]) is None:
        original(*call.args, **call.kwargs)
        refuse_late_switch(layer.experts, functools.partial(_refuse_unconverted, layer.config))
        accept_other_names(layer.experts)
        return
    submodules = call.arguments["submodules"] = copy.copy(call.arguments["submodules"])
    # A ModuleSpec in 0.16.1, and a partial later.
    stock = getattr(submodules.experts, "module", None) or getattr(submodules.experts, "func", submodules.experts)
    if getattr(stock, "__name__", None) not in _STOCK_EXPERTS:
        raise ValueError(
            f"moe_fp8 replaces {', '.join(_STOCK_EXPERTS)}, but the layer spec has custom experts: {stock}."
        )
    submodules.experts = MegatronExperts if stock.__name__ == "TEGroupedMLP" else SequentiallyInitializedExperts
    original(*call.args, **call.kwargs)
    layer.experts.recipe = recipe_of_layer(layer)
    accept_other_names(layer.experts)
    replace_dispatcher(layer)
    attach_offloading(layer.experts)
    if layer.config.overlap_moe_expert_parallel_comm:
        layer.experts.register_forward_pre_hook(_keep_input)
    took_effect = True


def _set_layer_number(original: Callable[..., None], layer: MoELayer, layer_number: int) -> None:
    original(layer, layer_number)
    if isinstance(layer.experts, MegatronExperts):
        layer.experts.recipe = recipe_of_layer(layer)


def _keep_input(experts: MegatronExperts, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """The overlapped schedule frees the dispatched tokens after forward, trusting that backward reads a copy.

    There is none if the recipe does not quantize them and the dispatcher does not sort them.
    """
    sorted_anew = experts.num_local_experts > 1 and experts.config.moe_token_dispatcher_type != "flex"
    return inputs if sorted_anew or experts.recipe.rows is not None else (inputs[0].clone(), *inputs[1:])


def _refuse_unconverted(config: TransformerConfig, *_: object) -> None:
    if chosen_recipe(config) is not None:
        raise RuntimeError("moe_fp8 was set after this MoE layer was built. Set it before building the model.")


def _refuse_fsdp(original: Callable[..., None], wrapper: nn.Module, *args: Any, **kwargs: Any) -> None:
    model = inspect.signature(original).bind(wrapper, *args, **kwargs).arguments["module"]
    if any(isinstance(module, MegatronExperts) for module in model.modules()):
        raise ValueError(
            f"moe_fp8 cannot be combined with {type(wrapper).__name__} (--use-megatron-fsdp, --use-torch-fsdp2): the "
            "kernels read whole local weights. Use the distributed optimizer."
        )
    original(wrapper, *args, **kwargs)


def _build_model(original: Callable[..., None], model: GPTModel, *args: Any, **kwargs: Any) -> None:
    original(model, *args, **kwargs)
    _check_model(model)


def _check_model(model: nn.Module) -> None:
    """Make sure that the switch took effect, and say how, once a model."""
    global took_effect
    config: Any = getattr(model, "config", None)
    if model in _checked_models or chosen_recipe(config) is None:
        return
    layers = [module for module in model.modules() if isinstance(module, MoELayer)]
    if any(not isinstance(layer.experts, MegatronExperts) for layer in layers):
        raise RuntimeError("moe_fp8 is set, but some MoE layers were built before that, or from another config.")
    frequency = config.moe_layer_freq
    elsewhere = (
        config.pipeline_model_parallel_size > 1
        and config.num_moe_experts
        and (isinstance(frequency, int) or any(frequency))
    )
    if not layers and not elsewhere:
        raise RuntimeError("moe_fp8 is set, but the model has no MoE layer to convert. Is num_moe_experts set?")
    _checked_models.add(model)
    took_effect = True
    device = torch.device(torch.cuda.current_device())
    recipes = collections.Counter(layer.experts.recipe for layer in layers)
    uses = [
        f"{count} MoE layer{' uses' if count == 1 else 's use'} {recipe.name} on {select_backend(recipe, device).name}"
        for recipe, count in recipes.items()
    ]
    announce("; ".join(uses) or "this pipeline stage has no MoE layers")
    if config.moe_fp8_dispatch and layers:
        alone = config.expert_model_parallel_size == 1
        announce("moe_fp8_dispatch has nothing to send without expert parallelism" if alone else "tokens travel in FP8")
    if config.fp8_param:
        announce(f"fp8_param does not cover the experts: they stay in {config.params_dtype}, with no weight cache")


def _run_schedule(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Weights may change between two runs of a schedule even without an optimizer step, but not within one."""
    chunks = kwargs["model"] if isinstance(kwargs["model"], list) else [kwargs["model"]]
    models = unwrap_model(chunks)
    for model in models:
        _check_model(model)
    cached = [model for model in models if caches_weights(getattr(model, "config", None))]
    merge_gib = getattr(getattr(models[0], "config", None), "moe_fp8_merge_gib", 0)
    with reuse_weights(*cached), merge_weight_gradients(merge_gib) if merge_gib else contextlib.nullcontext():
        return original(*args, **kwargs)
