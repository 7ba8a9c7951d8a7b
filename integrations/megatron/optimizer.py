"""Make the state of Megatron's distributed optimizer come back from a checkpoint as it was saved, or not at all."""

import contextlib
import inspect
import itertools
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.dist_checkpointing.utils import replace_prefix_for_sharding
from megatron.core.optimizer import ChainedOptimizer
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

from .experts import SequentiallyInitializedExperts
from .patching import announce, wrap

_REORDERED_KEYS = "optimizer.moe_fp8_parameter_order_v1."
_FORMAT = "param_state_sharding_type"


def mend_optimizer() -> None:
    wrap(DistributedOptimizer, "sharded_state_dict", _mark_parameter_order)
    wrap(DistributedOptimizer, "state_dict", _create_adam_state)
    wrap(DistributedOptimizer, "load_state_dict", _separate_steps)
    wrap(DistributedOptimizer, "_set_main_param_and_optimizer_states", _keep_step)
    wrap(DistributedOptimizer, "sharded_param_state_fully_reshardable", _skip_bucket_padding)
    wrap(ChainedOptimizer, "load_state_dict", _fit_chain)


def _mark_parameter_order(
    original: Callable[..., Any], optimizer: DistributedOptimizer, *args: Any, **kwargs: Any
) -> Any:
    """Some formats store optimizer state by position in a buffer, and `SequentialMLP` has another order than ours.

    Megatron would load either into the other without a word. Under keys of their own, the load fails.
    """
    state = original(optimizer, *args, **kwargs)
    format = state.get(_FORMAT)
    modules = (module for chunk in optimizer.model_chunks for module in chunk.modules())
    by_position = format is not None and format not in optimizer.checkpoint_fully_reshardable_formats
    if by_position and any(isinstance(module, SequentiallyInitializedExperts) for module in modules):
        replace_prefix_for_sharding(state["param_state"], "optimizer.distributed.", _REORDERED_KEYS)
        if inspect.signature(original).bind(optimizer, *args, **kwargs).arguments.get("is_loading"):
            announce(
                f"if {_REORDERED_KEYS}* is missing, this {format} optimizer state was saved without moe_fp8, in "
                "another parameter order. Save it with --dist-ckpt-optim-fully-reshardable, or pass --no-load-optim"
            )
    return state


def _torch_adam(optimizer: DistributedOptimizer) -> torch.optim.Optimizer | None:
    """Megatron's fallback without Transformer Engine and apex. Unlike theirs, it counts steps for each parameter."""
    return optimizer.optimizer if isinstance(optimizer.optimizer, (torch.optim.Adam, torch.optim.AdamW)) else None


def _create_adam_state(original: Callable[..., Any], optimizer: DistributedOptimizer) -> Any:
    """Megatron asserts that there is a step count, even in a new optimizer that is about to be loaded."""
    adam = _torch_adam(optimizer)
    if adam is None or adam.state:
        return original(optimizer)
    for parameter in (parameter for group in adam.param_groups for parameter in group["params"]):
        moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
        adam.state[parameter] = {"step": torch.tensor(0.0), **moments}
    with contextlib.ExitStack() as restore:
        if not adam.state:  # This rank's share of the buffers is all padding. The count that is saved is another's.
            restore.callback(setattr, adam, "state", adam.state)
            vars(adam)["state"] = {"padding": {"step": torch.tensor(0.0)}}
        return original(optimizer)


def _separate_steps(original: Callable[..., None], optimizer: DistributedOptimizer, *args: Any, **kwargs: Any) -> None:
    """Megatron gives all parameters one step tensor, which Adam would then advance once for each of them."""
    original(optimizer, *args, **kwargs)
    if adam := _torch_adam(optimizer):
        for state in adam.state.values():
            state["step"] = state["step"].clone()


def _keep_step(
    original: Callable[..., None], optimizer: DistributedOptimizer, parameter: torch.Tensor, tensors: dict[str, Any]
) -> None:
    """The step count is loaded by now. 0.16.1 looks for it again among the moments, where it is absent or stale."""
    if _torch_adam(optimizer):
        tensors = tensors | {"step": optimizer._get_main_param_and_optimizer_states(parameter)["step"]}
    original(optimizer, parameter, tensors)


def _skip_bucket_padding(
    original: Callable[..., Any], optimizer: DistributedOptimizer, *args: Any, **kwargs: Any
) -> Any:
    """0.16.1 gathers the buckets without their padding, and then cuts parameters out at offsets that include it.

    So it saves shifted values. Present each buffer as one bucket without padding, which every version cuts rightly.
    """
    with contextlib.ExitStack() as restore:
        for buffer in optimizer.buffers:
            paddings = (bucket.grad_data.numel() - bucket.numel_unpadded for bucket in buffer.buckets)
            before = [0, *itertools.accumulate(paddings)]
            restore.callback(setattr, buffer, "param_index_map", buffer.param_index_map)
            buffer.param_index_map = {
                parameter: (start - before[bucket], end - before[bucket], 0)
                for parameter, (start, end, bucket) in buffer.param_index_map.items()
            }
        return original(optimizer, *args, **kwargs)


def _fit_chain(original: Callable[..., None], chain: ChainedOptimizer, state: Any) -> None:
    """Experts have an optimizer of their own only under expert parallelism, so a chain's length depends on the layout.

    Megatron's load reshards the tensors into this chain's shape, but leaves the settings in the saved chain's.
    """
    if isinstance(state, dict):
        parts = [state, *(part for index, part in state.items() if isinstance(index, int))]
        saved = [part for part in parts if isinstance(part, dict) and part.get(_FORMAT) == "fully_reshardable"]
        if saved and not any("param_state" in part for part in saved):
            groups = [group for part in saved for group in part["optimizer"]["param_groups"]]
            # Groups are matched by their settings, this flag among them.
            groups = [group | {"is_expert_parallel": flag} for group in groups for flag in (False, True)]
            settings = saved[0] | {"optimizer": saved[0]["optimizer"] | {"param_groups": groups}}
            length = len(chain.chained_optimizers)
            state = settings | state if length == 1 else {index: settings | state[index] for index in range(length)}
    original(chain, state)
