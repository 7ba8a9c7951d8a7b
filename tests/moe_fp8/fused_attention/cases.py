"""Inputs, and the same attention in FP32."""

import importlib.util
from typing import NamedTuple

import pytest
import torch

import moe_fp8
from moe_fp8.backends import architecture
from moe_fp8.fused_attention.support import HEAD_SIZES

HAS_CUDNN = (
    torch.cuda.is_available()
    and architecture(torch.device("cuda", 0)) in HEAD_SIZES
    and importlib.util.find_spec("cudnn") is not None
)
needs_cudnn = pytest.mark.skipif(not HAS_CUDNN, reason="needs moe-fp8[attention] and a GPU that it serves")

# E4M3 rounds by 2.7%, and errors add in quadrature: five roundings reach O and dV, and seven reach dQ and dK.
BOUNDS = {"o": 0.065, "v": 0.065, "q": 0.08, "k": 0.08}


class Case(NamedTuple):
    layout: str = "bshd"
    causal: bool = True
    heads: int = 4
    key_heads: int = 2
    queries: int = 48
    keys: int = 48
    size: int = 128
    query_lengths: list[int] | None = None
    key_lengths: list[int] | None = None
    scale: float | None = None

    def inputs(self, device="cpu", dtype=torch.bfloat16):
        """Q, K, V and the output's gradient, with magnitudes far enough apart to show a mixed-up scale."""
        of_q, of_k = (self.heads, self.queries), (self.key_heads, self.keys)
        return [
            (torch.randn([{"b": 2, "h": h, "s": s, "d": self.size}[dim] for dim in self.layout]) * std).to(
                device, dtype
            )
            for (h, s), std in ((of_q, 4), (of_k, 0.25), (of_k, 30), (of_q, 1e-3))
        ]

    def fp8(self, q, k, v, **options):
        names = "layout", "causal", "query_lengths", "key_lengths", "scale"
        return moe_fp8.attention(q, k, v, **{name: getattr(self, name) for name in names}, **options)

    def scores(self, q, k):
        k = k.repeat_interleave(self.heads // self.key_heads, self.layout.index("h"))
        scores = torch.einsum(f"{self.layout},{self.layout.replace('s', 't')}->bhst", q, k)
        hidden = torch.zeros_like(scores, dtype=torch.bool)
        for row, length in enumerate(self.key_lengths or []):
            hidden[row, ..., length:] = True
        if self.causal:
            hidden |= torch.ones_like(hidden).triu(1)
        return (scores * (self.scale or self.size**-0.5)).masked_fill(hidden, -torch.inf)

    def exact(self, q, k, v):
        weights = self.scores(q, k).softmax(-1).clone()
        for row, length in enumerate(self.query_lengths or []):
            weights[row, :, length:] = 0
        v = v.repeat_interleave(self.heads // self.key_heads, self.layout.index("h"))
        return torch.einsum(f"bhst,{self.layout.replace('s', 't')}->{self.layout}", weights, v)


def run(forward, tensors, **options):
    *inputs, grad = (tensor.detach().requires_grad_() for tensor in tensors)
    o = forward(*inputs, **options)
    return dict(zip("oqkv", (o.detach(), *torch.autograd.grad(o, inputs, grad)), strict=True))


def run_exactly(case, tensors):
    return run(case.exact, [tensor.cpu().float() for tensor in tensors])
