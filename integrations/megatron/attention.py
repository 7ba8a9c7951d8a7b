"""Fused attention for Megatron's local layer spec, whose own attention materializes all scores."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn


class CausalAttention(nn.Module):
    """Fills the `core_attention` slot of a GPT that has no dropout, padding or packed sequences."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Megatron's layout is [sequence, batch, heads, head size]."""
        query, key, value = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
        return F.scaled_dot_product_attention(query, key, value, is_causal=True).permute(2, 0, 1, 3).flatten(2)
