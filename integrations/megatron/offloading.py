"""Megatron's two switches for offloading activations, with and without Transformer Engine."""

import contextlib
import functools
import importlib
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core.extensions import transformer_engine
from megatron.core.pipeline_parallel import fine_grained_activation_offload as fine_grained
from megatron.core.transformer import TransformerConfig, transformer_block
from torch import Tensor, nn

from ...offload.forward import Forward
from ...offload.hooks import MIN_BYTES, Offloader, keep_in_place
from ...offload.pool import default_cap
from ...saved import kind_of
from .patching import wrap
from .settings import check_layer_offloading, chosen_recipe, offloaded_kinds


class _NoContext(contextlib.nullcontext[None]):
    inside_context = False  # If it were set, Megatron's linear layers would insist on Transformer Engine.


def _no_context(*settings: Any) -> tuple[_NoContext, None]:
    return _NoContext(), None


def install_offloading() -> None:
    if transformer_block.get_cpu_offload_context is None:
        transformer_block.get_cpu_offload_context = _no_context
    wrap(transformer_block.TransformerBlock, "__init__", _build_block)
    if transformer_engine.cpu_offload is None:  # Fine-grained offloading only sets a flag on it.
        transformer_engine.cpu_offload = types.SimpleNamespace()


def _uses_te_layers(config: TransformerConfig) -> bool:
    """Its layers change what they save only under its own offloading, so they keep that."""
    return transformer_engine.HAVE_TE and config.transformer_impl != "local"


class _LayerOffloader(Offloader):
    """One forward of a block, whose first `cpu_offloading_num_layers` move. The block enters it for each layer."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(False, MIN_BYTES, default_cap())
        self._moving = config.cpu_offloading_num_layers
        # The GPU ends up with this many layers anyway, so the copies may fall that far behind at no cost in memory.
        self._lag = max(2, config.num_layers - self._moving)
        self._copied_at: list[dict[Forward, float]] = []

    def after_save(self, forward: Forward) -> None:
        """Compute waits between layers instead."""

    def __enter__(self) -> None:
        layer = len(self._copied_at)
        self.move = layer < self._moving
        if layer >= self._lag:
            for forward, time in self._copied_at[layer - self._lag].items():
                forward.release_until(time)

    def __exit__(self, *exception: object) -> None:
        self.move = False
        self._copied_at.append({forward: forward.link_free_at for forward in self.forwards.values()})


def _build_block(original: Callable[..., None], block: Any, *args: Any, **kwargs: Any) -> None:
    config = kwargs.get("config") or args[0]
    ours = config.cpu_offloading and not _uses_te_layers(config)
    if ours or (config.cpu_offloading and chosen_recipe(config) is not None):
        check_layer_offloading(config)
    # Transformer Engine's context would end up in the config, which local layers copy.
    stock = transformer_block.get_cpu_offload_context
    transformer_block.get_cpu_offload_context = _no_context if ours else stock
    try:
        original(block, *args, **kwargs)
    finally:
        transformer_block.get_cpu_offload_context = stock
    if ours:
        block.forward = functools.partial(_forward_block, block)


def _forward_block(block: Any, *args: Any, **kwargs: Any) -> Any:
    offloader = block.offload_context = _LayerOffloader(block.config)
    block.offload_report = offloader.report
    try:
        with offloader.hooked():
            return type(block).forward(block, *args, **kwargs)
    finally:
        block.offload_context = _NoContext()


def attach_offloading(experts: Any) -> None:
    config = experts.config
    if offloaded_kinds(config):
        experts.forward = functools.partial(_forward_as_group, experts)
    elif config.cpu_offloading and _uses_te_layers(config):
        experts.forward = functools.partial(_forward_marked, experts)


def _forward_marked(experts: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """With NVTE_CPU_OFFLOAD_V1=1, Transformer Engine moves marked tensors only."""
    if (hooks := torch._C._autograd._top_saved_tensors_default_hooks(False)) is None:
        return type(experts).forward(experts, *args, **kwargs)
    pack, unpack = hooks

    def mark(tensor: Tensor) -> Any:
        if kind_of(tensor):
            vars(tensor)["activation_offloading"] = True
        return pack(tensor)

    with torch.autograd.graph.saved_tensors_hooks(mark, unpack):
        return type(experts).forward(experts, *args, **kwargs)


@contextlib.contextmanager
def _saving_to_group(config: TransformerConfig) -> Iterator[None]:
    """Give Megatron the chosen kinds only: it would move all that is saved in its group."""
    manager, kinds = fine_grained.PipelineOffloadManager.get_instance(), offloaded_kinds(config)
    chunk = manager.cur_forward_chunk()

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        if chunk is None or not chunk.do_offload or kind_of(tensor) not in kinds:
            return keep_in_place(tensor)
        tag = chunk.tensor_push(tensor)

        def unpack() -> Tensor:
            # Megatron fetches a group that it has not prefetched without waiting for its copy to the host.
            group, stream = chunk.offload_groups[tag[0] - 1], torch.cuda.current_stream()
            group.wait_offload_event(stream)
            group.wait_reload_event(stream)
            return chunk.tensor_pop(tag)

        return unpack

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack()):
        yield


def _forward_as_group(experts: Any, x: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    """The experts are one step of autograd, and so one group."""
    config, forward = experts.config, type(experts).forward
    commit = getattr(fine_grained, "fine_grained_offloading_group_offload", None)
    if commit is None:
        if not torch.is_grad_enabled():  # 0.16.1 does not rewind its groups after an evaluation.
            return forward(experts, x, *args, **kwargs)
        commit = fine_grained.fine_grained_offloading_group_commit
    name = "expert_fc1" if "input" in offloaded_kinds(config) else "moe_act"
    x = fine_grained.fine_grained_offloading_group_start(x, name)
    with _saving_to_group(config):
        output = forward(experts, x, *args, **kwargs)
    return commit(output, name, delay_offload=getattr(config, "delay_offload_until_cuda_graph", False))


def accept_fine_grained_flag() -> None:
    """Megatron's command line insists on Transformer Engine for it. Scripts may have imported the check by name."""
    try:
        original = importlib.import_module("megatron.training.arguments").validate_args
    except ImportError:  # The script parses its own arguments.
        return

    @functools.wraps(original)
    def validate_args(args: Any, *more: Any, **kwargs: Any) -> Any:
        if args.transformer_impl != "local" or not args.fine_grained_activation_offloading:
            return original(args, *more, **kwargs)
        args.fine_grained_activation_offloading = False
        try:
            return original(args, *more, **kwargs)
        finally:
            args.fine_grained_activation_offloading = True

    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.training") and vars(module).get("validate_args") is original:
            vars(module)["validate_args"] = validate_args
