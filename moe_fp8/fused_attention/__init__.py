"""Attention in FP8, on cuDNN's fused kernels."""

from .function import attention

__all__ = ["attention"]
