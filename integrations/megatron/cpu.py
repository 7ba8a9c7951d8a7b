"""Let megatron-core, which assumes CUDA throughout, run on a machine without a GPU."""

import contextlib
import functools
import importlib
import logging
import types
from collections.abc import Callable
from typing import Any

import torch

from ...offload.link import LINKS, Link
from .patching import wrap

_CPU = torch.device("cpu")
_FACTORIES = ("arange", "empty", "empty_like", "full", "ones", "rand", "randn", "tensor", "zeros", "zeros_like")


def _nothing(*args: object, **kwargs: object) -> None:
    return None


class _Idle:
    """A stream or an event. On the CPU, all work is done by the time that it is issued."""

    __init__ = wait_stream = wait_event = record = wait = synchronize = _nothing

    def record_event(self, event: object = None) -> "_Idle":
        return self

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: "_Idle") -> float:
        return 0.0


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(factory)
    def create(*args: Any, pin_memory: bool = False, **kwargs: Any) -> torch.Tensor:
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = _CPU
        return factory(*args, **kwargs)

    return create


def _all_gather(
    original: Callable[..., Any], outputs: list[torch.Tensor], own: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    """gloo gathers equal shapes only, and expert tensor parallelism gathers each rank's share of the tokens."""
    if len({output.shape for output in outputs}) == 1:
        return original(outputs, own, *args, **kwargs)
    padded = own.new_zeros(len(outputs) + 1, max(map(len, outputs)), *own.shape[1:])
    padded[-1, : len(own)] = own
    original(list(padded[:-1]), padded[-1], *args, **kwargs)
    for output, received in zip(outputs, padded, strict=False):
        output.copy_(received[: len(output)])


def _reduce_scatter(output: torch.Tensor, inputs: list[torch.Tensor], group: Any = None) -> None:
    """Likewise for the way back."""
    total = torch.cat(inputs)
    torch.distributed.all_reduce(total, group=group)
    output.copy_(total.split([len(piece) for piece in inputs])[torch.distributed.get_rank(group)])


def _replace(owner: object, **attributes: object) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)


@functools.cache
def emulate_cuda() -> None:
    """Point the CUDA calls that Megatron makes at the CPU, for the whole process. Call it before importing Megatron."""
    # These look at the real torch.cuda when they are imported.
    importlib.import_module("torch._dynamo")
    importlib.import_module("torch.distributed.checkpoint")
    torch.compiler.set_stance("force_eager")  # Megatron's fusions would need a C++ compiler.

    idle, tensor_type = _Idle(), torch.Tensor.type
    _replace(
        torch.cuda,
        current_device=lambda: _CPU,
        synchronize=_nothing,
        Stream=_Idle,
        Event=_Idle,
        current_stream=lambda device=None: idle,
        stream=lambda stream: contextlib.nullcontext(),
        is_current_stream_capturing=lambda: False,
        manual_seed=torch.default_generator.manual_seed,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
    )
    _replace(torch.cuda.nvtx, range_push=_nothing, range_pop=_nothing)
    _replace(torch, **{name: _on_cpu(getattr(torch, name)) for name in _FACTORIES})

    wrap(torch.distributed, "all_gather", _all_gather)
    _replace(torch.distributed, reduce_scatter=_reduce_scatter)

    def cuda_type(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        # The optimizers recognize parameters by these names.
        result = tensor_type(tensor, *args, **kwargs)
        return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result

    _replace(torch.Tensor, cuda=lambda tensor, *args, **kwargs: tensor, record_stream=_nothing, type=cuda_type)

    from megatron.core.models.common.embeddings import rotary_pos_embedding
    from megatron.core.pipeline_parallel.fine_grained_activation_offload import ChunkOffloadHandler
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer.moe import token_dispatcher

    _replace(
        random,
        _get_cuda_rng_state=lambda *args, **kwargs: torch.get_rng_state(),
        _set_cuda_rng_state=lambda state, *args, **kwargs: torch.set_rng_state(state),
    )

    # The two generators are one here, so this warning would come with every parameter.
    logging.getLogger(random.__name__).addFilter(lambda record: "CPU RNG state changed" not in record.getMessage())
    # In 0.21 this module builds torch.device("cuda", ...) itself.
    _replace(rotary_pos_embedding, torch=types.SimpleNamespace(**vars(torch) | {"device": lambda *args: _CPU}))

    def to_host(tensor: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
        return tensor.numpy() if as_numpy and isinstance(tensor, torch.Tensor) else tensor

    _replace(token_dispatcher, maybe_move_tensor_to_cpu=to_host)

    # Offloading copies from host to host, which saves nothing but runs all of its logic.
    LINKS[_CPU] = Link(_CPU)
    if hasattr(ChunkOffloadHandler, "_can_manage_tensor_for_offload"):  # 0.21 leaves all but CUDA tensors alone.
        movable = staticmethod(lambda tensor: not isinstance(tensor, torch.nn.Parameter))
        _replace(ChunkOffloadHandler, _can_manage_tensor_for_offload=movable)
