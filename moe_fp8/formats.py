"""The table of number formats. One tensor class and one set of kernels read it."""

from .kernels.format import E2M1, E4M3, E5M2, TILE, Format
from .presets import look_up

__all__ = ["FORMATS", "Format", "get_format"]

FORMATS = {
    format.name: format
    for format in (
        Format("blockwise", (1, TILE), E4M3, "power_of_two"),
        Format("blockwise_2d", (TILE, TILE), E4M3, "power_of_two"),
        Format("per_row", (1, None), E4M3, "power_of_two"),
        Format("per_tensor", (None, None), E4M3, "exact"),
        Format("per_tensor_e5m2", (None, None), E5M2, "exact"),
        Format("mxfp8", (1, 32), E4M3, "e8m0"),
        Format("mxfp8_e5m2", (1, 32), E5M2, "e8m0"),
        Format("nvfp4", (1, 16), E2M1, "e4m3"),
    )
}


def get_format(format: str | Format) -> Format:
    return look_up(format, FORMATS, Format)
