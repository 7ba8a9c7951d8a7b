"""Join the other ranks under torchrun, or be the only one."""

import contextlib
import gc
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from .job import JobError

T = TypeVar("T")


def rank_and_size() -> tuple[int, int]:
    return (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])) if dist.is_torchelastic_launched() else (0, 1)


@contextlib.contextmanager
def process_group() -> Iterator[None]:
    device = None
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        if device.index >= torch.cuda.device_count():
            raise JobError(f"Local rank {device.index} has no GPU: this machine shows {torch.cuda.device_count()}.")
        torch.cuda.set_device(device)
    backend = "nccl" if device else "gloo"
    if dist.is_torchelastic_launched():
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield
    # Not after an error: a rank that fails alone would wait here for the others.
    dist.barrier()
    dist.destroy_process_group()
    # A group's threads end when it is freed. One that still holds a tensor when Python exits aborts the process.
    gc.collect()


def from_every_rank(value: T) -> list[T]:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def on_first_rank(action: Callable[[], T]) -> T:
    """All ranks get its result, or its `JobError`."""
    outcome: list[Any] = [None]
    if dist.get_rank() == 0:
        try:
            outcome[0] = action()
        except JobError as error:
            outcome[0] = error
    dist.broadcast_object_list(outcome, src=0)
    if isinstance(outcome[0], JobError):
        raise outcome[0]
    return outcome[0]
