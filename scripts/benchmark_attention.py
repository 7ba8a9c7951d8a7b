"""FP8 attention beside BF16's: error against FP32, saved bytes, and times with every cast included."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import typer
from timing import check_card, profile_ms, wall_ms, write_results
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import moe_fp8

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def with_torch(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)


def results_of(attend: Attend, inputs: list[Tensor], grad: Tensor) -> list[Tensor]:
    out = attend(*inputs)
    return [out.detach(), *torch.autograd.grad(out, inputs, grad)]


def saved_bytes(attend: Attend, inputs: list[Tensor]) -> int:
    saved: list[Tensor] = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda packed: packed):
        attend(*inputs)
    return sum(tensor.nbytes for tensor in saved)


def times(step: Callable[[], object]) -> dict[str, Any]:
    wall = wall_ms(step, 0.15)
    busy, kernels = profile_ms(step, wall, 0.02)
    return {"wall_ms": round(wall, 3), "busy_ms": round(busy, 3), "longest_kernel_ms": round(max(kernels.values()), 3)}


def main(
    out: Path = Path("runs/attention.json"), batch: int = 1, tokens: int = 4096, heads: int = 32, key_heads: int = 4
) -> None:
    torch.manual_seed(0)
    health, results, history = [check_card()], dict[str, dict[str, Any]](), moe_fp8.AmaxHistory(1)
    *inputs, grad = (
        torch.randn(batch, tokens, count, 128, device="cuda", dtype=torch.bfloat16)
        for count in (heads, key_heads, key_heads, heads)
    )
    in_fp32 = [tensor.float().requires_grad_() for tensor in inputs]
    exact = results_of(functools.partial(with_torch, SDPBackend.MATH), in_fp32, grad.float())
    inputs = [tensor.requires_grad_() for tensor in inputs]
    candidates: dict[str, Attend] = {
        "fp8": functools.partial(moe_fp8.attention, layout="bshd", causal=True, history=history),
        "bf16 cuDNN": functools.partial(with_torch, SDPBackend.CUDNN_ATTENTION),
        "bf16 flash": functools.partial(with_torch, SDPBackend.FLASH_ATTENTION),
    }
    results_of(candidates["fp8"], inputs, grad)
    history.update()
    for name, attend in candidates.items():
        pairs = zip(("o", "dq", "dk", "dv"), results_of(attend, inputs, grad), exact, strict=True)
        backward = functools.partial(torch.autograd.grad, attend(*inputs), inputs, grad, retain_graph=True)
        results[name] = {
            "errors": {key: round(((own - true).norm() / true.norm()).item(), 4) for key, own, true in pairs},
            "saved_bytes": saved_bytes(attend, inputs),
            "forward": times(functools.partial(attend, *inputs)),
            "backward": times(backward),
        }
        print(f"{name:11}", results[name], flush=True)
        write_results(out, health, batch=batch, tokens=tokens, heads=heads, key_heads=key_heads, results=results)


if __name__ == "__main__":
    typer.run(main)
