"""cuDNN's fused FP8 attention. `twin` says what the two functions compute."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import cudnn
import torch
from torch import Tensor

from ..backends import UnsupportedDevice
from .problem import UNIT, Problem

_Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]


def _layout(tensor: Tensor) -> _Layout:
    """cuDNN wants four dimensions of scalars and lengths too."""
    if tensor.ndim == 4:
        return tuple(tensor.shape), tensor.stride(), tensor.dtype
    return (tensor.numel(), 1, 1, 1), (1, 1, 1, 1), tensor.dtype


@functools.cache
def _handle(device: torch.device, thread: int) -> int:
    """A handle holds a stream, so threads cannot share one."""
    return cudnn.create_handle()


@functools.cache
def _unit_scales(device: torch.device) -> tuple[Tensor, Tensor]:
    """cuDNN calls our scales descales, and their reciprocals scales."""
    return torch.tensor(UNIT, dtype=torch.float32).to(device), torch.tensor(1 / UNIT, dtype=torch.float32).to(device)


@functools.lru_cache(maxsize=256)
def _build(
    device: torch.device, node: str, options: tuple[Any, ...], names: tuple[str, ...], layouts: tuple[_Layout, ...]
) -> Any:
    """`layouts` are those of the named inputs, and then of the outputs. A tensor's id is its place there, from 1."""
    graph = cudnn.pygraph(
        io_data_type=cudnn.data_type.FP8_E4M3,
        intermediate_data_type=cudnn.data_type.FLOAT,
        compute_data_type=cudnn.data_type.FLOAT,
        handle=_handle(device, threading.get_ident()),
    )
    inputs = {name: graph.tensor(*layouts[index], name=name, uid=index + 1) for index, name in enumerate(names)}
    for index, output in enumerate(getattr(graph, node)(**inputs, **dict(options)), len(names)):
        shape, strides, dtype = layouts[index]
        output.set_uid(index + 1).set_output(True).set_dim(shape).set_stride(strides).set_data_type(dtype)
    try:
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        graph.check_support()
        graph.build_plans()
    except cudnn.cudnnGraphNotSupportedError as error:
        raise UnsupportedDevice(
            f"cuDNN {cudnn.backend_version_string()} has no {node} on {device} for queries of {layouts[0][0]} and keys "
            f"of {layouts[1][0]} (batch, heads, sequence, head size): {error}"
        ) from None
    return graph


def _run(node: str, problem: Problem, inputs: dict[str, Tensor], outputs: Sequence[Tensor], **options: bool) -> None:
    q, k, v, q_scale, k_scale, lengths, causal, softmax_scale = problem
    unit, per_unit = _unit_scales(q.device)
    scales = {"descale_q": q_scale, "descale_k": k_scale, "descale_v": unit, "descale_s": unit, "scale_s": per_unit}
    inputs = {"q": q, "k": k, "v": v} | scales | inputs
    if lengths is not None:
        inputs |= {"seq_len_q": lengths[0], "seq_len_kv": lengths[1].clone()}  # Aligned to 16 bytes.
    settings = {"attn_scale": softmax_scale, "use_causal_mask": causal, "use_padding_mask": lengths is not None}
    tensors = [*inputs.values(), *outputs]
    with torch.cuda.device_of(q):
        graph = _build(q.device, node, tuple((settings | options).items()), tuple(inputs), tuple(map(_layout, tensors)))
        handle = _handle(q.device, threading.get_ident())
        cudnn.set_stream(handle, torch.cuda.current_stream().cuda_stream)
        workspace = torch.empty(max(graph.get_workspace_size(), 1), dtype=torch.uint8, device=q.device)
        pointers = {uid: tensor.data_ptr() for uid, tensor in enumerate(tensors, 1)}
        graph.execute(pointers, workspace.data_ptr(), handle=handle)


def forward(problem: Problem, o: Tensor) -> Tensor:
    stats = o.new_empty((*o.shape[:3], 1), dtype=torch.float32)
    if problem.lengths is not None:  # cuDNN may skip padded rows, which backward reads.
        o.zero_()
        stats.zero_()
    unused_amaxes = stats.new_empty(2).unbind()
    scale = {"scale_o": _unit_scales(o.device)[1]}
    _run("sdpa_fp8", problem, scale, (o, stats, *unused_amaxes), generate_stats=True)
    return stats


def backward(problem: Problem, o: Tensor, stats: Tensor, grad: Tensor, scales: Tensor) -> tuple[list[Tensor], Tensor]:
    grads, amaxes = [torch.empty_like(codes) for codes in problem[:3]], torch.zeros_like(scales)
    unit = _unit_scales(o.device)[0]
    inputs = {"o": o, "dO": grad, "stats": stats, "descale_o": unit, "descale_dO": unit, "descale_dP": scales[3]}
    inputs.update(zip(("scale_dQ", "scale_dK", "scale_dV", "scale_dP"), scales.reciprocal().unbind(), strict=True))
    _run("sdpa_fp8_backward", problem, inputs, (*grads, *amaxes.unbind()), use_deterministic_algorithm=True)
    return grads, amaxes
