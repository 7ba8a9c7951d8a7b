"""Join the other ranks under torchrun, or be the only one."""

import contextlib
import os
from collections.abc import Iterator

import torch
import torch.distributed as dist

from .job import JobError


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
    dist.destroy_process_group()
