"""Tell the experts about Megatron's DDP, and have their gradients complete before it reduces them."""

from collections.abc import Callable
from typing import Any

from megatron.core.distributed import DistributedDataParallel
from megatron.core.distributed.param_and_grad_buffer import _ParamAndGradBucketGroup

from ... import merging
from .linear import ExpertLinear
from .patching import wrap


def follow_ddp() -> None:
    wrap(DistributedDataParallel, "__init__", _build_ddp)
    wrap(_ParamAndGradBucketGroup, "start_grad_sync", _reduce)


def _build_ddp(original: Callable[..., None], ddp: DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
    original(ddp, *args, **kwargs)
    for module in ddp.modules():
        if isinstance(module, ExpertLinear):
            module.join(ddp)


def _reduce(original: Callable[..., None], group: Any, *args: Any, **kwargs: Any) -> None:
    if merging.active is not None:
        for bucket in group.buckets:
            merging.active.flush(bucket.grad_data)
    original(group, *args, **kwargs)
