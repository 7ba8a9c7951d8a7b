"""One tensor class for every format."""

from . import rebinding, saving  # noqa: F401  (Each registers something with PyTorch.)
from .classes import QuantizedTensor
from .quantizing import quantize

__all__ = ["QuantizedTensor", "quantize"]
