"""What every patch of Megatron needs."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch


def wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a function by `wrapper`, which is given the original as its first argument."""
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))


def announce(message: str) -> None:
    if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
        print(f"moe-fp8: {message}", file=sys.stderr, flush=True)


def refuse_late_switch(module: Any, check: Callable[[Any, object], None]) -> None:
    """Run `check` before each call of a module that was built with a switch off."""
    if module.config.cuda_graph_impl != "local":  # Those graphs refuse a module with hooks.
        module.register_forward_pre_hook(check)
