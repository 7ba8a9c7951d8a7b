"""Live with PyTorch's compiler and with CUDA graphs."""

import torch

# `torch.compile` breaks its graph around the launchers, and does not trace into them. Unlike
# `torch.compiler.disable`, this does not import the compiler until the first call.
eager = torch._disable_dynamo


def capturing(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()
