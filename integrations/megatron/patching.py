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
