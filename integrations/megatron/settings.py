"""Read what a `TransformerConfig` says about the experts. What cannot be honoured is refused by name."""

import dataclasses
from typing import Any

import torch.nn.functional as F
from megatron.core import activations
from megatron.core.fp8_utils import is_first_last_bf16_layer
from megatron.core.fusions import fused_bias_geglu
from megatron.core.transformer import TransformerConfig, transformer_layer

from ...activations import Activation
from ...merging import check_budget
from ...recipes import RECIPES, Recipe, get_recipe
from ...saved import Kind

# In 0.21 the public class is one of several that derive from this one.
LAYER_CLASS = getattr(transformer_layer, "_TransformerLayer", transformer_layer.TransformerLayer)
# The attributes that the plugin adds to a config, and their defaults.
SWITCHES: dict[str, Any] = {
    "moe_fp8": None,
    "moe_fp8_attention": False,
    "moe_fp8_dense": False,
    "moe_fp8_dispatch": False,
    "moe_fp8_merge_gib": 0,
}

_FUNCTIONS = {
    F.silu: "silu",
    F.gelu: "gelu",
    F.relu: "relu",
    activations.squared_relu: "squared_relu",
    activations.quick_gelu: "quick_gelu",
    activations.fast_gelu: "gelu_tanh",
    fused_bias_geglu.quick_gelu: "quick_gelu",
}

# Field: the one value that is supported, and why. Some fields exist in later versions of Megatron only.
_FIXED: dict[str, tuple[object, str]] = {
    "batch_invariant_mode": (False, "it needs Megatron's own GEMMs"),
    "cpu_offloading_weights": (False, "expert weights stay on the GPU"),
    "expert_gtp_weight_remat_size": (1, "the kernels read whole local weights"),
    "fp8_wgrad": (True, "the recipe covers the weight gradient too"),
    "init_model_with_meta_device": (False, "the experts are initialized when they are built"),
    "moe_combine_bwd_dtype": ("bf16", "the experts quantize their gradients themselves"),
    "moe_dispatch_fwd_dtype": ("bf16", "the experts quantize their inputs themselves"),
    "moe_megakernel_backend": (None, "it would bypass the FP8 experts"),
    "moe_mlp_glu_interleave_size": (None, "the kernels need all gate rows before the up rows"),
    "moe_ncclep_zero_copy": (False, "the experts allocate their own outputs"),
    "moe_paged_stash": (False, "it stashes Transformer Engine's tensors only"),
    "moe_single_grouped_bias": (False, "each expert has its own parameters"),
    "moe_single_grouped_weight": (False, "each expert has its own parameters"),
    "moe_training_matches_inference": (False, "it needs Megatron's own GEMMs"),
    "moe_virtual_expert_load_balance": (False, "it needs Transformer Engine's grouped linear layers"),
    "quant_recipe": (None, "both would choose the experts' precision"),
    "use_kitchen": (False, "both would choose the experts' precision"),
}
_ONE_STEP = "the transfers and the experts are one step of autograd"
_FIXED_FOR_DISPATCH: dict[str, tuple[object, str]] = {
    "cuda_graph_impl": ("none", _ONE_STEP),
    "expert_tensor_parallel_size": (1, "its all-gather of the tokens is Megatron's, in BF16"),
    "moe_apply_probs_on_input": (False, "the tokens are quantized before they meet their probabilities"),
    "moe_token_dispatcher_type": ("alltoall", "only that dispatcher is extended"),
    "overlap_dispatch_backward_with_experts_wgrad": (False, _ONE_STEP),
    "overlap_moe_expert_parallel_comm": (False, _ONE_STEP),
}
_FIXED_FOR_LAYER_OFFLOADING: dict[str, tuple[object, str]] = {
    "cpu_offloading_activations": (True, "nothing else would move"),
    "cuda_graph_impl": ("none", "each forward's copies are planned anew"),
    "overlap_moe_expert_parallel_comm": (False, "its schedule does not run the layers through their block"),
    "recompute_granularity": (None, "Megatron does not support both"),
}
_OFFLOADED: dict[str, set[Kind]] = {
    "expert_fc1": {"input"},
    "moe_act": {"preactivation"},
    "fused_group_mlp": {"input", "preactivation"},
}


def chosen_recipe(config: TransformerConfig | None) -> Recipe | None:
    switch = getattr(config, "moe_fp8", None)
    return None if switch is None or switch is False else get_recipe(switch)


def recipe_of_layer(layer: Any) -> Recipe:
    config = layer.config
    if getattr(layer, "is_mtp_layer", False):
        in_bf16 = getattr(config, "keep_mtp_in_bf16", False)
    else:
        in_bf16 = layer.layer_number is not None and is_first_last_bf16_layer(config, layer.layer_number - 1)
    recipe = get_recipe(config.moe_fp8)
    if config.activation_func_fp8_input_store and recipe.preactivation == "bf16":
        recipe = dataclasses.replace(recipe, preactivation="fp8")
    return RECIPES["bf16"] if in_bf16 else recipe


def caches_weights(config: TransformerConfig | None) -> bool:
    """Both fields ask to trade time for memory, and the cache takes two bytes a weight."""
    return not getattr(config, "disable_parameter_transpose_cache", False) and not getattr(config, "fp8_param", False)


def conflicts_with(config: TransformerConfig, fixed: dict[str, tuple[object, str]]) -> list[str]:
    return [
        f"{field}={getattr(config, field)!r} ({reason})"
        for field, (supported, reason) in fixed.items()
        if getattr(config, field, supported) != supported
    ]


def refuse(switch: str, conflicts: list[str]) -> None:
    if conflicts:
        raise ValueError(f"{switch} cannot be combined with {'; '.join(conflicts)}.")


def _graph_field(config: TransformerConfig) -> str:
    return "cuda_graph_modules" if hasattr(config, "cuda_graph_modules") else "cuda_graph_scope"


def graphed_parts(config: TransformerConfig) -> list[str]:
    """The parts of a layer that are named for Megatron's CUDA graphs."""
    parts = getattr(config, _graph_field(config)) if config.cuda_graph_impl != "none" else None
    return [getattr(part, "name", part) for part in parts or ()]


def _graph_conflicts(config: TransformerConfig) -> list[str]:
    """The experts must stay outside Megatron's graphs, whose replays would skip what the host does for them."""
    impl, parts = config.cuda_graph_impl, graphed_parts(config)
    outside = {"mamba", "moe_router", "moe_preprocess"}
    # For either of these, `local` captures the whole of a layer, unless MoE layers are layers of their own.
    if impl == "transformer_engine" or config.is_hybrid_model:
        outside |= {"attn", "mlp"}
    fixed: dict[str, tuple[object, str]] = {}
    if impl == "local" and "moe_router" in parts:
        fixed["overlap_moe_expert_parallel_comm"] = False, "those graphs allow no hook on the experts"
    if offloaded_kinds(config):
        fixed["fine_grained_activation_offloading"] = False, "the experts' tensors cannot be offloaded beside graphs"
    conflicts = conflicts_with(config, fixed)
    if impl not in ("local", "transformer_engine") or not parts or not outside.issuperset(parts):
        advice = "Use transformer_engine with attn, mlp, moe_router or moe_preprocess"
        conflicts.append(f"{_graph_field(config)}={parts} (it would capture the experts. {advice})")
    if getattr(getattr(config, "inference_cuda_graph_scope", None), "name", None) == "block":
        conflicts.append("inference_cuda_graph_scope='block' (it would capture the experts)")
    return [f"cuda_graph_impl={impl!r} with {conflict}" for conflict in conflicts]


def refuse_unsupported(config: TransformerConfig) -> None:
    conflicts = conflicts_with(config, _FIXED)
    if config.transformer_impl == "inference_optimized":
        conflicts.append("transformer_impl='inference_optimized' (it has its own experts)")
    if config.cuda_graph_impl != "none":
        conflicts += _graph_conflicts(config)
    if config.moe_apply_probs_on_input and config.moe_router_topk != 1:
        conflicts.append("moe_apply_probs_on_input with moe_router_topk above 1 (Megatron defines it for 1 only)")
    refuse("moe_fp8", conflicts)
    granularity = config.recompute_granularity
    if offloaded_kinds(config) and (granularity == "full" or (granularity and "moe" in config.recompute_modules)):
        recompute = "recompute_granularity='full'" if granularity == "full" else "'moe' in recompute_modules"
        refuse(f"offload_modules={config.offload_modules}", [f"{recompute} (the experts would save nothing to move)"])


def offloaded_kinds(config: TransformerConfig) -> set[Kind]:
    """What fine-grained offloading takes of the experts' saved tensors."""
    modules = config.offload_modules if config.fine_grained_activation_offloading else ()
    return {kind for module in modules for kind in _OFFLOADED.get(module, ())}


def check_layer_offloading(config: TransformerConfig) -> None:
    refuse("cpu_offloading", conflicts_with(config, _FIXED_FOR_LAYER_OFFLOADING))


def check_fp8_dispatch(config: TransformerConfig) -> None:
    if not isinstance(config.moe_fp8_dispatch, bool):
        raise ValueError(f"moe_fp8_dispatch must be True or False, not {config.moe_fp8_dispatch!r}.")
    if not config.moe_fp8_dispatch:
        return
    if (recipe := chosen_recipe(config)) is None or not recipe.per_token:
        names = ", ".join(name for name, recipe in RECIPES.items() if recipe.per_token)
        raise ValueError(
            f"moe_fp8_dispatch needs a moe_fp8 with scales for each token ({names}), not {config.moe_fp8!r}."
        )
    refuse("moe_fp8_dispatch", conflicts_with(config, _FIXED_FOR_DISPATCH))


def check_merging(config: TransformerConfig) -> None:
    check_budget("moe_fp8_merge_gib", config.moe_fp8_merge_gib)
    if config.moe_fp8_merge_gib and ((recipe := chosen_recipe(config)) is None or recipe.rows is None):
        raise ValueError(f"moe_fp8_merge_gib needs an FP8 recipe as moe_fp8, not {config.moe_fp8!r}.")


def activation_of(config: TransformerConfig) -> Activation:
    if config.activation_func not in _FUNCTIONS:
        known = ", ".join(sorted({function.__name__ for function in _FUNCTIONS}))
        raise ValueError(f"moe_fp8 has no kernel for activation_func={config.activation_func!r}. It has: {known}.")
    function = _FUNCTIONS[config.activation_func]
    if function == "gelu" and config.use_te_activation_func:
        function = "gelu_tanh"  # Transformer Engine's GELU is the approximation.
    soft_clamp = getattr(config, "activation_func_tanh_clamp_scale", None)
    if not config.gated_linear_unit:
        return Activation(function, soft_clamp=soft_clamp)
    up_soft_clamp = getattr(config, "activation_func_tanh_clamp_scale_linear", None)
    return Activation(
        function, True, config.glu_linear_offset, config.activation_func_clamp_value, soft_clamp, up_soft_clamp
    )
