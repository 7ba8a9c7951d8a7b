"""Keep `torch.compile` from tracing into the launchers: it breaks the graph around them instead."""

import torch

# Unlike `torch.compiler.disable`, this does not import the compiler until the first call.
eager = torch._disable_dynamo
