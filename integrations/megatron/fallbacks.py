"""Mend what megatron-core falls back on where an optional library is missing."""

import contextlib
import copy
import functools
import importlib
import queue
from collections.abc import Callable
from typing import Any

from megatron.core.dist_checkpointing.strategies.torch import TorchDistSaveShardedStrategy
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.transformer import TransformerConfig, multi_token_prediction
from megatron.core.transformer.moe import moe_utils
from torch import nn

from .patching import wrap

try:
    from megatron.core.ops.norm.torch_norm import WrappedTorchNorm
except ImportError:
    from megatron.core.transformer.torch_norm import WrappedTorchNorm


def mend_fallbacks() -> None:
    wrap(WrappedTorchNorm, "__new__", _build_norm)
    # 0.16.1's router reads this name, which only an import of Transformer Engine defines.
    vars(moe_utils).setdefault("te_general_gemm", None)
    # 0.21's MTP layers test for classes that are mocks without Transformer Engine.
    if not HAVE_TE and hasattr(multi_token_prediction, "is_inference_column_parallel_linear"):
        multi_token_prediction.is_inference_column_parallel_linear = lambda module: False
    # 0.16.1's checkpoint writers die without psutil, which serves a debug message only, and the save waits for ever.
    with contextlib.suppress(ImportError):
        writer = vars(importlib.import_module("megatron.core.dist_checkpointing.strategies.filesystem_async"))
        if not writer.get("HAVE_PSUTIL", True):
            writer["_process_memory"] = lambda: 0
        if "_get_write_results_queue" in writer:
            wrap(TorchDistSaveShardedStrategy, "save", functools.partial(_save_without_spawning, writer))


def _save_without_spawning(writer: dict[str, Any], original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """0.16.1 spawns a process to hold a queue, which runs an unguarded script again and outlives a killed rank.

    Only an asynchronous save uses that queue from a second process.
    """
    shared_queue, writer["_get_write_results_queue"] = writer["_get_write_results_queue"], queue.Queue
    try:
        original(*args, **kwargs)
    finally:
        writer["_get_write_results_queue"] = shared_queue


def _build_norm(
    original: Callable[..., nn.Module], cls: type, config: TransformerConfig, *args: Any, **kwargs: Any
) -> nn.Module:
    """MoE with tensor parallelism needs sequence parallelism, for which Megatron refuses PyTorch's norms.

    All that they lack is the mark that has their gradients summed over the sequence's ranks.
    """
    if not config.sequence_parallel:
        return original(cls, config, *args, **kwargs)
    config = copy.copy(config)
    config.sequence_parallel = False
    norm = original(cls, config, *args, **kwargs)
    for parameter in norm.parameters():
        vars(parameter)["sequence_parallel"] = True
    return norm
