"""Mend what megatron-core falls back on where an optional library is missing."""

import contextlib
import importlib

from megatron.core.transformer.moe import moe_utils


def mend_fallbacks() -> None:
    # 0.16.1's router reads this name, which only an import of Transformer Engine defines.
    vars(moe_utils).setdefault("te_general_gemm", None)
    # 0.16.1's checkpoint writers die without psutil, which serves a debug message only, and the save waits for ever.
    with contextlib.suppress(ImportError):
        writer = vars(importlib.import_module("megatron.core.dist_checkpointing.strategies.filesystem_async"))
        if not writer.get("HAVE_PSUTIL", True):
            writer["_process_memory"] = lambda: 0
