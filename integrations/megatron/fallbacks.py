"""Mend what megatron-core falls back on where an optional library is missing."""

import contextlib
import copy
import importlib
from collections.abc import Callable
from typing import Any

from megatron.core.transformer import TransformerConfig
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
    # 0.16.1's checkpoint writers die without psutil, which serves a debug message only, and the save waits for ever.
    with contextlib.suppress(ImportError):
        writer = vars(importlib.import_module("megatron.core.dist_checkpointing.strategies.filesystem_async"))
        if not writer.get("HAVE_PSUTIL", True):
            writer["_process_memory"] = lambda: 0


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
