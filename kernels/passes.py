"""Every kernel but the GEMMs, under the names that their twins have in `twin_passes`."""

from .quantize import activate, activate_backward, dequantize, gather, quantize, requantize
from .routing import combine, sort_pairs
from .schedule import make_schedule, sum_dots, sum_tiles, zero_tail
from .weights import quantize_weights

__all__ = [
    "activate",
    "activate_backward",
    "combine",
    "dequantize",
    "gather",
    "make_schedule",
    "quantize",
    "quantize_weights",
    "requantize",
    "sort_pairs",
    "sum_dots",
    "sum_tiles",
    "zero_tail",
]
