"""Every kernel but the GEMMs, under the names that their twins have in `twin_passes`."""

from .quantize import activate, activate_backward, dequantize, quantize, requantize
from .schedule import make_schedule, sum_tiles, zero_tail
from .weights import quantize_weights

__all__ = [
    "activate",
    "activate_backward",
    "dequantize",
    "make_schedule",
    "quantize",
    "quantize_weights",
    "requantize",
    "sum_tiles",
    "zero_tail",
]
